"""Builds `mock_cuda.c` for a TensorFlow, and reads what it counted."""

import dataclasses
import re
import struct
import subprocess
from pathlib import Path

from tests.workers import Worker

MEGABYTE = 2**20
OUT_OF_MEMORY, DRIVER_MISMATCH = 2, 803  # CUDA's error codes.

# The sonames of CUDA 11, then of CUDA 12.
_LIBRARIES = {
    "cuda": ["1"],
    "cudart": ["11.0", "12"],
    "cublas": ["11", "12"],
    "cublasLt": ["11", "12"],
    "cudnn": ["8", "9"],
    "cufft": ["10", "11"],
    "curand": ["10"],
    "cusolver": ["11"],
    "cusparse": ["11", "12"],
    "nvidia-ml": ["1"],
}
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
        headers = tensorflow / "include/third_party/gpus/cuda/include"
        # -Bsymbolic, as TensorFlow exports the same names, to forward them here.
        flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{headers}", "-o", "mock.so"]
        sources = [Path(__file__).with_suffix(".c"), "stubs.c"]
        subprocess.run(["gcc", *flags, *sources], cwd=folder, check=True)
        for name, versions in _LIBRARIES.items():
            for version in versions:
                (folder / f"lib{name}.so.{version}").symlink_to("mock.so")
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
            "MOCK_CUDA_INIT": str(init_error),
            "MOCK_CUDA_CONTEXT": str(context_error),
            "TF_CUDNN_USE_FRONTEND": "0",
            "TF_CUDNN_USE_AUTOTUNE": "0",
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
