"""The TFF program on TFF's own runtime, with either of its training loops."""

from collections.abc import Iterator

import tensorflow_federated as tff

from benchmarks.speed import tff_program
from benchmarks.speed.job import Job, Measurement

_LOOPS = {
    "stock": tff_program.Loop.DATASET_REDUCE,
    "stock_iterator": tff_program.Loop.DATASET_ITERATOR,
}


def measure(job: Job) -> Iterator[Measurement]:
    # The bundled copy of TFF has no runtime of its own: it would start tffrun-worker.
    if "_tffrun_bundled" in tff.__file__:
        raise SystemExit(
            "Stock TFF's runtime is not installed. Run: "
            "pip install --no-deps tensorflow-federated==0.87.0"
        )
    tff.backends.native.set_sync_local_cpp_execution_context()
    return tff_program.measure(job, _LOOPS[job.entry])
