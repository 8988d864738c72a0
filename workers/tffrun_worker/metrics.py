"""A worker's figures, for Prometheus."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tffrun_worker import calls
from tffrun_worker.worker import Worker


def serve(worker: Worker, host: str, port: int) -> None:
    """Serves `/metrics` on a thread. They are counts only, and need no token."""
    prometheus_client.REGISTRY.register(_Collector(worker))
    calls.check_can_bind(host, port)
    prometheus_client.start_http_server(port, host or "0.0.0.0")


class _Collector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        yield CounterMetricFamily(
            "tffrun_finished_clients", "Clients run to the end.", worker.slots.finished
        )
        for name, about, value in [
            ("slots", "Clients that can run at once.", worker.slots.count),
            ("running_clients", "Clients running now.", worker.slots.running),
            ("running_shards", "Shards in progress.", worker.running_shards),
            ("held_bytes", "Bytes that calls hold.", worker.held_bytes),
            ("cache_bytes", "Bytes kept between rounds.", worker.cache.nbytes),
            ("cache_budget_bytes", "The most that is kept.", worker.cache.budget),
        ]:
            yield GaugeMetricFamily(f"tffrun_{name}", about, value)
