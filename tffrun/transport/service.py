"""The names and settings of the gRPC services."""

DESCRIBE = "/tffrun.Worker/Describe"
RUN = "/tffrun.Worker/Run"
ASK = "/tffrun.Worker/Ask"
DELIVER = "/tffrun.Worker/Deliver"
METHODS = (DESCRIBE, RUN, ASK, DELIVER)
REFUSING = b""  # The chunk that announces a refusal of one of those.

DRIVER = "tffrun.Driver"
JOIN = f"/{DRIVER}/Join"
ANSWER = f"/{DRIVER}/Answer"

DOOR = "tffrun.Door"
KNOCK = f"/{DOOR}/Knock"

HEARTBEAT_SECONDS = 0.5
