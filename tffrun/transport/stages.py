"""What clients are asked to do, free of TFF's language."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blob, Blobs, Malformed

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Routine:
    """A closed graph, and for each argument its position among the values at hand."""

    graph: Blob
    inputs: tuple[int, ...]

    def select(self, at_hand: Sequence[_T]) -> list[_T]:
        try:
            return [at_hand[position] for position in self.inputs]
        except IndexError:
            raise Malformed("A graph asks for a value that is not there.") from None


@dataclasses.dataclass(frozen=True)
class Options:
    """How graphs may be sped up."""

    rewrites: bool = True
    xla: bool = False


@dataclasses.dataclass(frozen=True)
class Stage:
    """One pass over the clients. `pb.Shard` says what each routine has at hand."""

    work: Routine
    num_results: int
    zero: Routine | None = None
    fold: Routine | None = None


def encode(stage: Stage, options: Options, blobs: Blobs) -> pb.Shard:
    """Returns a shard of `stage` that has no values yet."""

    def routine(part: Routine | None) -> pb.Routine | None:
        if part is None:
            return None
        return pb.Routine(graph=blobs.refer(part.graph), inputs=part.inputs)

    return pb.Shard(
        work=routine(stage.work),
        zero=routine(stage.zero),
        fold=routine(stage.fold),
        num_results=stage.num_results,
        rewrites=options.rewrites,
        xla=options.xla,
    )


def decode(shard: pb.Shard, blobs: Blobs) -> tuple[Stage, Options]:
    routines = [
        Routine(blobs.resolve(part.graph), tuple(part.inputs))
        for part in routines_of(shard)
    ]
    stage = Stage(routines[0], shard.num_results, *routines[1:])
    return stage, Options(shard.rewrites, shard.xla)


def routines_of(shard: pb.Shard) -> list[pb.Routine]:
    if not shard.HasField("work") or shard.HasField("zero") != shard.HasField("fold"):
        raise Malformed("A shard lacks one of its graphs.")
    return [shard.work, *([shard.zero, shard.fold] if shard.HasField("fold") else [])]
