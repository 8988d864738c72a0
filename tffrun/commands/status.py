"""Shows each worker's devices, versions, load, cache and engine, or why it is silent.

Usage: tffrun-status [--workers=a:8000,b:8000] [--json]
       tffrun-status --listen=HOST:PORT --wait_for=N

It exits with 1 if any worker does not answer.
"""

import contextlib
import dataclasses
import json

from absl import flags

from tffrun.commands import cluster_flags, entry
from tffrun.driver import status
from tffrun.launch import discovery, listen
from tffrun.transport.credentials import Credentials


def main() -> None:
    values = flags.FlagValues()
    cluster_flags.define_access(values)
    flags.DEFINE_bool("json", False, "Print JSON, not a table.", flag_values=values)
    flags.DEFINE_float(
        "timeout", 5, "Seconds to wait for an answer.", 0, flag_values=values
    )
    entry.run(lambda _: _run(values), values, __doc__)


def _run(values: flags.FlagValues) -> int:
    own, timeout = Credentials.of(*cluster_flags.access(values)), values.timeout
    with contextlib.ExitStack() as owned:
        if cluster_flags.listens(values):
            expected = listen.expecting(values.wait_for, values.sites, own)
            workers = listen.gather(
                values.listen, expected, own, timeout, timeout, owned
            )()
        else:
            workers = discovery.find(values.workers, own)
        statuses = status.ask(workers, values.timeout)
    if values.json:
        print(json.dumps([dataclasses.asdict(one) for one in statuses], indent=2))
    else:
        print(status.as_text(statuses))
    return int(any(one.error for one in statuses))
