import psutil


def available_memory() -> int:
    return psutil.virtual_memory().available
