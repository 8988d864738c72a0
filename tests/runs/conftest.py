from tests.trainer import federate, format_1, on_visits, prepare, visits  # noqa: F401
