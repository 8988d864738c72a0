"""What a chief and its tuners say beside KerasTuner's own service.

A tuner keeps one call to `ATTEND` open. It sends its name, and gets an empty message
when the chief has noted it. The call ends well when the search does. Either side
takes its breaking to mean that the other is lost.
"""

SERVICE, METHOD = "tffrun.Chief", "Attend"
ATTEND = f"/{SERVICE}/{METHOD}"

# KerasTuner's trial message has no field for why it failed.
REASON_HEADER = "tffrun-reason-bin"

HEARTBEAT_TIMEOUT = 20.0


def options(heartbeat_timeout: float) -> list[tuple[str, int]]:
    """gRPC's settings for both sides, so that a frozen peer breaks the call too."""
    half = round(heartbeat_timeout * 500)
    return [
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.so_reuseport", 0),
    ]
