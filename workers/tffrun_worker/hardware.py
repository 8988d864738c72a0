"""Chooses a worker's devices, and sets TensorFlow up for them before it starts."""

import ctypes
import dataclasses
import logging
import os
import platform
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tffrun import errors
from tffrun.engines import host
from tffrun.launch import startup

if TYPE_CHECKING:
    from tffrun.execution.devices import Device

# TensorFlow runs a GPU's kernels on one stream, one after another. A second client
# does its host's work meanwhile, and each further one takes more of the GPU's memory.
SLOTS_PER_GPU = 2
_CUDA_ERROR_NO_DEVICE = 100

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """What the flags ask for.

    Attributes:
        kind: `auto`, `cpu`, `gpu` or `xla_cpu`.
        gpu: The one GPU to use, counted among those that are visible.
        share: This worker's number, and how many share the host.
        slots: Clients to run at once on each device, or None to choose.
        threads: CPU threads that one op may use.
    """

    kind: str
    gpu: int | None = None
    share: tuple[int, int] = (0, 1)
    slots: int | None = None
    threads: int = 1


def environment(request: Request, current: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to set before TensorFlow is imported."""
    if request.kind in ("cpu", "xla_cpu"):
        changes = {"CUDA_VISIBLE_DEVICES": "-1"}
        if request.kind == "xla_cpu":
            flags = current.get("TF_XLA_FLAGS", "")
            changes["TF_XLA_FLAGS"] = f"{flags} --tf_xla_enable_xla_devices".strip()
        return changes
    if request.gpu is None:
        return {}
    if (listed := current.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": str(request.gpu)}
    visible = [
        name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")
    ]
    if request.gpu >= len(visible):
        raise errors.Error(
            f"--device=gpu:{request.gpu} counts within "
            f"CUDA_VISIBLE_DEVICES={listed!r}, which has {len(visible)}."
        )
    return {"CUDA_VISIBLE_DEVICES": visible[request.gpu]}


def kernel_settings() -> dict[str, str]:
    """Returns the defaults of the variables that choose TensorFlow's CPU kernels."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return {}
    # TensorFlow turns oneDNN on for some Intel processors only, though it helps on
    # AMD's too. Its own allocator for oneDNN never gives memory back.
    return {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}


def claim(request: Request) -> list["Device"]:
    """Imports TensorFlow, and returns the devices to run clients on."""
    os.environ.update(environment(request, os.environ))
    os.environ.update(kernel_settings() | dict(os.environ))
    _keep_freed_memory()
    with startup.without_noise():
        startup.import_tensorflow(with_keras=False)
        import tensorflow as tf

        from tffrun.execution import eager, exclusion
        from tffrun.execution.devices import Device
        from tffrun.graphs.pipeline import THREADS_PER_GRAPH

        gpus = tf.config.list_physical_devices("GPU")

    index, siblings = request.share
    if gpus:
        cards = range(len(gpus)) if siblings == 1 else [index % len(gpus)]
        gpus = [gpus[card] for card in cards]
        tf.config.set_visible_devices(gpus, "GPU")  # Importing tffrun hid them.
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            # For the products that XLA writes itself, under `jit_compile=True`.
            tf.config.experimental.enable_tensor_float_32_execution(False)
        slots = request.slots or SLOTS_PER_GPU
        devices = [Device("GPU", n, slots, card=card) for n, card in enumerate(cards)]
    elif request.kind == "gpu":
        raise errors.Error(f"There is no usable GPU. {why_no_gpu()}")
    else:
        if request.kind == "auto" and (has_nvidia_card() or _cuda_error()):
            _log.warning("Running on the CPU, beside an idle GPU. %s", why_no_gpu())
        slots = request.slots or max(1, host.cores() // (siblings * request.threads))
        devices = [Device("XLA_CPU" if request.kind == "xla_cpu" else "CPU", 0, slots)]

    slots = sum(device.slots for device in devices)
    eager.set_threads(THREADS_PER_GRAPH * (slots + 1), request.threads)
    os.environ["PJRT_NPROC"] = str(slots * request.threads)  # JAX's threads on a CPU.
    with startup.without_noise():
        _start_tensorflow(has_gpus=bool(gpus))
        limits = _memory_limits() if gpus else {}
    return [
        dataclasses.replace(
            each,
            memory=limits.get(each.name),
            exclusion=None if each.card is None else exclusion.for_card(each.card),
        )
        for each in devices
    ]


def _start_tensorflow(*, has_gpus: bool) -> None:
    import tensorflow as tf

    try:
        tf.config.list_logical_devices()
    except (RuntimeError, tf.errors.OpError) as error:
        if not has_gpus:
            raise
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise errors.Error(
            f"TensorFlow cannot start on a GPU: {reason}. See with nvidia-smi whether "
            "another process holds it, or choose another with --device."
        ) from None


def _memory_limits() -> dict[str, int]:
    """Returns what TensorFlow's allocators may take, by the name of their device."""
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context

    # With other settings, this would open every GPU and take all its memory.
    found = device_lib.list_local_devices(context.context().config)
    return {each.name: each.memory_limit for each in found if each.device_type == "GPU"}


def _keep_freed_memory() -> None:
    """Stops glibc from returning each step's tensors, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 64 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)


def has_nvidia_card() -> bool:
    """Looks for NVIDIA's vendor id on a display controller, or else for its tool."""
    for card in Path("/sys/bus/pci/devices").glob("*"):
        vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith("0x10de") and kind.startswith("0x03"):
            return True
    return _has_driver()


def _has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def _cuda_error() -> str | None:
    """Returns why NVIDIA's driver does not start, which TensorFlow only logs.

    It is None if the driver starts, is not installed, or merely finds no card.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if (code := cuda.cuInit(0)) in (0, _CUDA_ERROR_NO_DEVICE):
        return None
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    cuda.cuGetErrorName(code, ctypes.byref(name))
    cuda.cuGetErrorString(code, ctypes.byref(text))
    if not (name.value and text.value):
        return f"error {code}"
    return f"{name.value.decode()} ({text.value.decode()})"


def _cuda_version() -> str | None:
    """Returns the version of CUDA that TensorFlow was built for, if it says."""
    import tensorflow as tf

    if version := tf.sysconfig.get_build_info().get("cuda_version"):
        return str(version)
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
    text = header.read_text() if header.exists() else ""
    found = re.search(r'#define TF_CUDA_VERSION "(.+)"', text)
    return found[1] if found else None


def why_no_gpu() -> str:
    import tensorflow as tf

    if error := _cuda_error():
        return (
            f"NVIDIA's driver does not start: cuInit gives {error}. Check that "
            "nvidia-smi works. After an upgrade of the driver, restart the host."
        )
    if not has_nvidia_card():
        return "No NVIDIA card is visible here. In a container, pass --gpus=all."
    if not tf.test.is_built_with_cuda():
        return f"This TensorFlow {tf.__version__} was built without CUDA."
    if not _has_driver():
        return "NVIDIA's driver is not installed: nvidia-smi is missing."
    hidden = ""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        hidden = f"CUDA_VISIBLE_DEVICES={listed!r} may name no card. Otherwise, "
    cuda = f"CUDA {version}" if (version := _cuda_version()) else "CUDA"
    return (
        f"{hidden}TensorFlow {tf.__version__} cannot load {cuda}. Install tffrun with "
        "its `cuda` extra, and check that nvidia-smi works."
    )
