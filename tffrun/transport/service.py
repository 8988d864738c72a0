"""The names and settings of the gRPC services."""

DESCRIBE = "/tffrun.Worker/Describe"
RUN = "/tffrun.Worker/Run"
ASK = "/tffrun.Worker/Ask"
DELIVER = "/tffrun.Worker/Deliver"
SUM = "/tffrun.Worker/Sum"
METHODS = (DESCRIBE, RUN, ASK, DELIVER, SUM)
REFUSING = b""  # The chunk that announces a refusal of one of those.
FORGOTTEN = "forgotten"  # The answer to a `Sum` whose totals a site no longer has.

DRIVER = "tffrun.Driver"
JOIN = f"/{DRIVER}/Join"
ANSWER = f"/{DRIVER}/Answer"

DOOR = "tffrun.Door"
KNOCK = f"/{DOOR}/Knock"

HEARTBEAT_SECONDS = 0.5
