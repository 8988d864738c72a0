"""How many clients to give one call."""

import dataclasses

from tffrun.engines.compiled import roofline
from tffrun.engines.compiled.compiler import lacks_memory
from tffrun.engines.compiled.mapping import Lanes
from tffrun.engines.compiled.rehearsal import ClientKernels, Memory, Rehearsal
from tffrun.execution.cards import Speed

# On a CPU a group only saves calls, which matters for small models alone.
_CPU_BYTES, _CPU_WIDTH = 2**21, 64
_MANY_CLIENTS = 32  # For each slot.

MAX_WIDTH = 1024
_WIDTH_IF_UNKNOWN = 32  # For when the first clients take no step.
_NEAR_ENOUGH = 1.1  # To a client's time in the widest group.
# Of a GPU's memory. The rest is for gaps between buffers, and for trying out kernels.
_USABLE = 0.8
_SHARED_COPIES = 3  # The broadcast, and the totals before and after a fold.


def on_cpu(model_bytes: int, clients: int, slots: int) -> tuple[int, Lanes]:
    """Returns the size of a group, and its lanes, which depend on the model alone.

    So every client goes through the same code, and gives the same bits in any group.
    """
    width = _floor_power(min(_CPU_WIDTH, _CPU_BYTES // (model_bytes + 1)))
    # Slots should finish together, and the work of many clients evens out by itself.
    groups = slots * (2 if clients >= _MANY_CLIENTS * slots else 4)
    size = max(1, min(width, clients // groups))
    return size, Lanes(width, is_vectorised=False, on_cpu=True)


@dataclasses.dataclass(frozen=True)
class Gpus:
    """A worker's.

    Attributes:
        slots: How many groups work at once on each. As many more may wait their turn
            to be folded in.
        memory: The bytes that JAX may take of each.
    """

    count: int
    slots: int
    memory: int
    speed: Speed


@dataclasses.dataclass(frozen=True)
class GroupSize:
    """The groups of this size that are under way on a GPU hold `budgeted_bytes`."""

    clients: int
    budgeted_bytes: int


def on_gpus(
    rehearsal: Rehearsal, gpus: Gpus, clients: int, shared_bytes: int
) -> GroupSize:
    """Returns a size that is as wide as pays, or else as wide as fits."""
    each, kernels = _divided(clients, gpus.count), rehearsal.kernels()
    widest = useful_width(kernels, gpus.speed) if kernels else _WIDTH_IF_UNKNOWN
    width, room = min(widest, _ceiling_power(each)), _USABLE * gpus.memory
    while True:
        try:
            needed = _held(rehearsal.memory(width), _divided(each, width), gpus)
        except (RuntimeError, ValueError) as error:
            if not lacks_memory(error):  # XLA tries kernels out while it compiles.
                raise
            needed = gpus.memory
        needed += _SHARED_COPIES * shared_bytes
        if needed <= room or width == 1:
            return GroupSize(min(width, each), needed)
        width = _floor_power(min(width // 2, int(width * room / needed)))


def useful_width(client: ClientKernels, speed: Speed) -> int:
    """Returns the width beyond which a GPU is no faster, as its kernels are full.

    More lanes would only take more memory, and idle while the longest client ends.
    """
    kernels = client.step or client.rest

    def seconds_a_client(width: int) -> float:
        return roofline.seconds(kernels, width, speed) / width

    width = MAX_WIDTH
    while width > 1 and (
        seconds_a_client(width // 2) < _NEAR_ENOUGH * seconds_a_client(MAX_WIDTH)
    ):
        width //= 2
    return width


def vectorised_lanes(clients: int, *, on_cpu: bool) -> Lanes:
    """Each width is compiled anew, so there are few."""
    return Lanes(_ceiling_power(clients), is_vectorised=True, on_cpu=on_cpu)


def _held(memory: Memory, groups: int, gpus: Gpus) -> int:
    working = min(groups, gpus.slots)
    # The first GPU also takes another's results, to fold them in.
    waiting = min(groups - working, gpus.slots) + (gpus.count > 1)
    return working * memory.working + waiting * memory.waiting


def _divided(number: int, parts: int) -> int:
    """Rounds up."""
    return -(-number // parts)


def _floor_power(number: int) -> int:
    return 1 << max(1, number).bit_length() - 1


def _ceiling_power(number: int) -> int:
    return 1 << (number - 1).bit_length()
