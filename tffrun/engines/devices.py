"""The devices that graphs run on."""

import dataclasses

from tffrun.graphs.ir import nodes

# A graph that runs op after op blocks one of TensorFlow's threads, and one more for
# each branch that it is in. A graph that nests deeper than this allows is scheduled.
THREADS_PER_SLOT = 4


@dataclasses.dataclass(frozen=True)
class Device:
    """A TensorFlow device, and how many clients it runs at once."""

    type: str = "CPU"
    index: int = 0
    slots: int = 1

    @property
    def name(self) -> str:
        return f"/device:{self.type}:{self.index}"

    @property
    def is_host(self) -> bool:
        return self.name == nodes.HOST

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


HOST = Device()
