"""The form of a pass on the wire."""

import dataclasses

from tffrun.errors import Malformed
from tffrun.plan.passes import Choice, Options, Outlook, Pass, Routine
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs


def encode(pass_: Pass, options: Options, blobs: Blobs) -> pb.Shard:
    """Returns a shard of the pass that has no values yet."""

    def routine(part: Routine | None) -> pb.Routine | None:
        if part is None:
            return None
        return pb.Routine(graph=blobs.refer(part.graph), inputs=part.inputs)

    return pb.Shard(
        work=routine(pass_.work),
        zero=routine(pass_.zero),
        fold=routine(pass_.fold),
        num_results=pass_.num_results,
        kept=pass_.kept,
        rewrites=options.rewrites,
        engine=options.engine.name,
        outlook=dataclasses.asdict(options.outlook),
    )


def decode(shard: pb.Shard, blobs: Blobs) -> tuple[Pass, Options]:
    routines = [
        Routine(blobs.resolve(part.graph), tuple(part.inputs))
        for part in routines_of(shard)
    ]
    zero, fold = routines[1:] or (None, None)
    pass_ = Pass(routines[0], shard.num_results, zero, fold, tuple(shard.kept))
    if shard.engine not in list(Choice):
        raise Malformed("A shard asks for an unknown engine.")
    ahead = shard.outlook
    outlook = Outlook(ahead.clients, ahead.steps, tuple(ahead.batch_sizes))
    return pass_, Options(shard.rewrites, Choice(shard.engine), outlook)


def routines_of(shard: pb.Shard) -> list[pb.Routine]:
    if not shard.HasField("work") or shard.HasField("zero") != shard.HasField("fold"):
        raise Malformed("A shard lacks one of its graphs.")
    return [shard.work, *([shard.zero, shard.fold] if shard.HasField("fold") else [])]
