"""The names and settings of the gRPC services."""

VERSION = "1"  # A driver and a worker must have the same, so it never changes.
REVISION = 6  # Counts what was added to the protocol. A worker reports its own.
VERSION_HEADER = "tffrun-protocol"

DESCRIBE = "/tffrun.Worker/Describe"
RUN = "/tffrun.Worker/Run"
ASK = "/tffrun.Worker/Ask"
METHODS = (DESCRIBE, RUN, ASK)

DRIVER = "tffrun.Driver"
JOIN = f"/{DRIVER}/Join"
ANSWER = f"/{DRIVER}/Answer"

HEARTBEAT_SECONDS = 0.5
