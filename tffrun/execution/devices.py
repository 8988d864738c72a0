"""The devices that graphs run on."""

import dataclasses

from tffrun.graphs.ir import nodes


@dataclasses.dataclass(frozen=True)
class Device:
    """A TensorFlow device, and how many clients it runs at once.

    Attributes:
        memory: The bytes that TensorFlow may allocate on it, if it is a GPU.
        card: Its number among the GPUs that CUDA shows, if it is one.
    """

    type: str = "CPU"
    index: int = 0
    slots: int = 1
    memory: int | None = None
    card: int | None = None

    @property
    def name(self) -> str:
        return f"/device:{self.type}:{self.index}"

    @property
    def is_host(self) -> bool:
        return self.name == nodes.HOST

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


HOST = Device()
