"""The TFF program on TFF's own runtime, with either of its training loops."""

from collections.abc import Iterator

import tensorflow_federated as tff

from benchmarks import stock
from benchmarks.speed import tff_program
from benchmarks.speed.job import Job, Measurement

_LOOPS = {
    "stock": tff_program.Loop.DATASET_REDUCE,
    "stock_iterator": tff_program.Loop.DATASET_ITERATOR,
}


def measure(job: Job) -> Iterator[Measurement]:
    tff.framework.set_default_context(stock.create_context())
    return tff_program.measure(job, _LOOPS[job.entry])
