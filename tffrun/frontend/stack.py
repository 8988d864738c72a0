"""Puts a driver's executor stack together."""

import collections
from collections.abc import Sequence

from tffrun.engine.cache import Cache
from tffrun.engine.runner import Runner
from tffrun.frontend.executor import ExecutorFactory
from tffrun.frontend.runtime import Runtime
from tffrun.planning.planner import Planner
from tffrun.scheduling.links import Link
from tffrun.scheduling.scheduler import Scheduler
from tffrun.settings import Settings
from tffrun.timing import Timing
from tffrun.wire.stages import Options


def build(
    links: Sequence[Link], settings: Settings, timings: collections.deque[Timing]
) -> ExecutorFactory:
    options = Options(settings.rewrites, settings.xla)
    runtime = Runtime(
        Planner(simulate_secure_sums=settings.simulate_secure_sums),
        Runner(Cache(budget=0)),
        Scheduler(links, options, settings.timeout, settings.heartbeat_timeout),
    )
    return ExecutorFactory(runtime, settings.default_num_clients, timings.append)
