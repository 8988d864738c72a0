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
        exclusion: If only one thread at a time may use it.
    """

    type: str = "CPU"
    index: int = 0
    slots: int = 1
    memory: int | None = None
    card: int | None = None
    exclusion: Exclusion | None = None

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Goes around all that launches kernels, and does nothing on most devices."""
        return self.exclusion or contextlib.nullcontext()

    @property
    def name(self) -> str:
        return f"/device:{self.type}:{self.index}"

    @property
    def is_host(self) -> bool:
        return self.name == nodes.HOST

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


HOST = Device()
