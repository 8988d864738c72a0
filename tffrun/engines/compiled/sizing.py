"""How many clients to give one call."""

from tffrun.engines.compiled.mapping import Lanes

# On a CPU a group only saves calls, which matters for small models alone.
_CPU_BYTES, _CPU_WIDTH = 2**21, 64
_MANY_CLIENTS = 32  # For each slot.

MAX_WIDTH = 1024
# Of the model, for each lane of a GPU. Two groups work at once, with weights, slopes,
# updates and activations, and two more may wait to be folded in.
_COPIES = 16
_STAND_IN_BYTES = 2**28


def on_cpu(model_bytes: int, clients: int, slots: int) -> tuple[int, Lanes]:
    """Returns the size of a group, and its lanes, which depend on the model alone.

    So every client goes through the same code, and gives the same bits in any group.
    """
    width = _floor_power(min(_CPU_WIDTH, _CPU_BYTES // (model_bytes + 1)))
    # Slots should finish together, and the work of many clients evens out by itself.
    groups = slots * (2 if clients >= _MANY_CLIENTS * slots else 4)
    size = max(1, min(width, clients // groups))
    return size, Lanes(width, is_vectorised=False, on_cpu=True)


def vectorised(model_bytes: int, clients: int, devices: int, free: int | None) -> int:
    """Returns the size of the fewest equal groups that fit, at least one a device."""
    room = _STAND_IN_BYTES if free is None else free
    most = _floor_power(min(MAX_WIDTH, room // (_COPIES * model_bytes + 1)))
    groups = devices * -(-clients // (devices * most))
    return -(-clients // groups)


def vectorised_lanes(clients: int, *, on_cpu: bool) -> Lanes:
    """Each width is compiled anew, so there are few."""
    return Lanes(1 << (clients - 1).bit_length(), is_vectorised=True, on_cpu=on_cpu)


def _floor_power(number: int) -> int:
    return 1 << max(1, number).bit_length() - 1
