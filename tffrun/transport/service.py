"""The names and settings of the gRPC services."""

DESCRIBE = "/tffrun.Worker/Describe"
RUN = "/tffrun.Worker/Run"
ASK = "/tffrun.Worker/Ask"
METHODS = (DESCRIBE, RUN, ASK)
REFUSING = b""  # The chunk that announces a refusal of one of those.

DRIVER = "tffrun.Driver"
JOIN = f"/{DRIVER}/Join"
ANSWER = f"/{DRIVER}/Answer"

HEARTBEAT_SECONDS = 0.5
