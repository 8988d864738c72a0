"""The devices that graphs run on."""

import contextlib
import dataclasses

from tffrun.execution.exclusion import Exclusion
from tffrun.graphs.ir import nodes


@dataclasses.dataclass(frozen=True)
class Device:
    """A TensorFlow device, and how many clients it runs at once.

    Attributes:
        memory: The bytes that TensorFlow may allocate on it, if it is a GPU.
        card: Its number among the GPUs that CUDA shows, if it is one.
        exclusion: If TensorFlow and JAX must not use it at once.
    """

    type: str = "CPU"
    index: int = 0
    slots: int = 1
    memory: int | None = None
    card: int | None = None
    exclusion: Exclusion | None = None

    def used_by(self, library: str) -> contextlib.AbstractContextManager[None]:
        """Goes around anything that launches kernels on it. It must not be nested."""
        if self.exclusion:
            return self.exclusion.used_by(library)
        return contextlib.nullcontext()

    @property
    def name(self) -> str:
        return f"/device:{self.type}:{self.index}"

    @property
    def is_host(self) -> bool:
        return self.name == nodes.HOST

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


HOST = Device()
