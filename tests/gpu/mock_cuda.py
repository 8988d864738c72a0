"""Builds the mock of CUDA and cuDNN, and reads what it counted."""

import dataclasses
import re
import struct
import subprocess
from pathlib import Path

from tests import models
from tests.workers import Worker

MEGABYTE = 2**20
OUT_OF_MEMORY, DRIVER_MISMATCH = 2, 803  # CUDA's error codes.

_LIBRARIES = [
    "libcuda.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcurand.so.10",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libnvidia-ml.so.1",
]
_FUNCTION = re.compile(r" T ((?:__cuda|cu|cuda|cublas|cudnn|nvml)[A-Z]\w+)")


@dataclasses.dataclass(frozen=True)
class Counts:
    """What one process has done on one GPU. Subtract two to see what came between."""

    contexts: int = 0
    allocated: int = 0  # Bytes that it holds now. TensorFlow gives none back.
    uploads: int = 0
    uploaded: int = 0  # Bytes.
    downloads: int = 0
    downloaded: int = 0  # Bytes.
    peer_copies: int = 0
    kernels: int = 0  # TensorFlow's own, and not those of cuBLAS or cuDNN.
    streams: int = 0  # Those that have run a kernel.
    products: int = 0  # Of matrices, by cuBLAS.
    convolutions: int = 0  # Forward ones, by cuDNN.
    input_gradients: int = 0  # Of convolutions.
    filter_gradients: int = 0

    def __sub__(self, earlier):
        pairs = zip(*map(dataclasses.astuple, (self, earlier)), strict=True)
        return Counts(*(now - then for now, then in pairs))


@dataclasses.dataclass(frozen=True)
class MockCuda:
    """A built mock. A process that starts with its `environment` believes in GPUs."""

    folder: Path

    @classmethod
    def build(cls, tensorflow: Path, folder: Path):
        """Builds it in `folder`, for the TensorFlow package at `tensorflow`."""
        binary = tensorflow / "libtensorflow_framework.so.2"
        symbols = subprocess.check_output(["nm", "--dynamic", binary], text=True)
        names = sorted(set(_FUNCTION.findall(symbols)))
        stubs = [f'int {n}() __attribute__((weak, alias("succeed")));' for n in names]
        stubs.insert(0, "static int succeed() { return 0; }")
        (folder / "stubs.c").write_text("\n".join(stubs))
        headers = tensorflow / "include/third_party/gpus"
        includes = [f"-I{headers}/cuda/include", f"-I{headers}/cudnn/include"]
        # -Bsymbolic, as TensorFlow exports the same names, to forward them here.
        flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", *includes, "-o", "mock.so"]
        sources = [*Path(__file__).parent.glob("mock_*.c"), "stubs.c"]
        subprocess.run(["gcc", *flags, *sources], cwd=folder, check=True)
        for library in _LIBRARIES:
            (folder / library).symlink_to("mock.so")
        (folder / "counts").mkdir()
        return cls(folder)

    def environment(self, gpus=1, megabytes=16_000, init_error=0, context_error=0):
        """Returns the variables to add. The errors are those that CUDA then gives."""
        return {
            "LD_LIBRARY_PATH": str(self.folder),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
            "MOCK_CUDA_COUNTS": str(self.folder / "counts"),
            "MOCK_CUDA_GPUS": str(gpus),
            "MOCK_CUDA_MEGABYTES": str(megabytes),
            "MOCK_CUDA_MAJOR": "7",  # Of its compute capability.
            "MOCK_CUDA_INIT": str(init_error),
            "MOCK_CUDA_CONTEXT": str(context_error),
            # TensorFlow has a kernel check the memory around a convolution's operands.
            "TF_DISABLE_RZ_CHECK": "1",
        }

    def counts(self, pid, gpu=0):
        """Returns the counts so far of a process that has loaded the mock."""
        row = struct.Struct(f"{len(dataclasses.fields(Counts))}q")
        table = (self.folder / "counts" / str(pid)).read_bytes()
        return Counts(*row.unpack_from(table, gpu * row.size))


@dataclasses.dataclass(frozen=True)
class GpuWorker:
    """A worker on the mock."""

    worker: Worker
    mock: MockCuda

    @property
    def address(self):
        return self.worker.address

    def log(self):
        return self.worker.log()

    def counts(self, gpu=0):
        assert self.worker.ready_line
        return self.mock.counts(self.worker.process.pid, gpu)

    def measure(self, function, *arguments):
        """Calls `function`, and returns what that added to each GPU's counts."""
        gpus = range(self.worker.ready_line.count("GPU:"))
        before = [self.counts(gpu) for gpu in gpus]
        function(*arguments)
        return [self.counts(gpu) - before[gpu] for gpu in gpus]

    def measure_steps(self, process, steps):
        """Returns what `steps` more steps of a client add to a round, on a lone GPU."""
        state = process.initialize()

        def measure_round(batches):
            clients = models.clients([4 * batches], batch_size=4)
            (counts,) = self.measure(process.next, state, clients)
            return counts

        measure_round(2)  # The first round also loads graphs and tunes convolutions.
        return measure_round(2 + steps) - measure_round(2)
