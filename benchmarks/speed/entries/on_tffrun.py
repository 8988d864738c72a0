"""The same TFF program, with TFF's default loop, on one local tffrun worker."""

from collections.abc import Iterator

import tffrun
from benchmarks.speed import tff_program
from benchmarks.speed.job import Job, Measurement


def measure(job: Job) -> Iterator[Measurement]:
    engine = "tensorflow" if job.entry == "tffrun_tensorflow" else "auto"
    with tffrun.local(device=job.device, engine=engine) as cluster:
        yield from tff_program.measure(job, wrap=cluster.client_data)
