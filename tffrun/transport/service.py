"""The names and settings of the gRPC service."""

VERSION = "1"
VERSION_HEADER = "tffrun-protocol"

DESCRIBE = "/tffrun.Worker/Describe"
RUN = "/tffrun.Worker/Run"

HEARTBEAT_SECONDS = 0.5
