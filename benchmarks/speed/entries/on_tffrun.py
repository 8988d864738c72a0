"""The same TFF program, with TFF's default loop, on one local tffrun worker."""

from collections.abc import Iterator

import tffrun
from benchmarks.speed import tff_program
from benchmarks.speed.job import Job, Measurement


def measure(job: Job) -> Iterator[Measurement]:
    with tffrun.local(device=job.device, xla=job.xla):
        yield from tff_program.measure(job)
