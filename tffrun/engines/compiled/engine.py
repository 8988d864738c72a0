"""Decides whether a pass is compiled. `prepared` then meets the engine contract."""

import dataclasses
from collections.abc import Sequence

from tffrun.engines.compiled import payoff
from tffrun.engines.compiled.hlo import Unsupported
from tffrun.engines.compiled.program import Program
from tffrun.engines.compiled.store import Store
from tffrun.engines.contract import COMPILED, Declined, PreparedPass, Refused
from tffrun.engines.tensorflow.engine import TensorFlowEngine
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.residents import Residents
from tffrun.graphs.effects import Effect
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Choice, Options, Outlook, Pass

# Compiled code takes a few megabytes, and nothing says how many.
_BYTES_FOR_A_PROGRAM, _GRAPH_FACTOR = 2**22, 8


@dataclasses.dataclass(frozen=True)
class CompiledEngine:
    """For one shard of `count` clients."""

    cache: Cache
    residents: Residents
    store: Store
    devices: Sequence[Device]
    choice: Choice
    outlook: Outlook
    count: int

    name = COMPILED

    def prepare(
        self,
        pass_: Pass,
        shared: Shared,
        home: Device,
        cancel: Cancellation,
        first: Sequence[Client],
    ) -> PreparedPass | Declined:
        caller = Caller(self.cache, cancel, Options(), self.residents)
        work = caller.executable(pass_.work.graph, HOST, keyed=True).draft
        choice = self.choice
        if Effect.READS not in work.effects.when_called and choice is not Choice.AUTO:
            choice = Choice.IF_POSSIBLE  # Only a pass over datasets is insisted on.
            is_noted = False
        else:
            is_noted = choice is Choice.IF_POSSIBLE
        program = self._program(pass_, caller)
        obstacle, is_auto = program.obstacle, choice is Choice.AUTO
        outlook = self.outlook
        if not obstacle:
            sizes = tuple(sorted(program.batch_sizes.union(outlook.batch_sizes)))
            outlook = dataclasses.replace(outlook, batch_sizes=sizes)
        if is_auto and not obstacle:
            obstacle = payoff.objection_on_any_device(program.survey)
        if is_auto and not obstacle and home.is_host:
            nbytes = program.model_bytes(shared)
            obstacle = payoff.objection_on_a_cpu(program.survey, outlook, nbytes)
        if not obstacle:
            from tffrun.engines.compiled import prepared  # It loads JAX.

            shard = prepared.ShardConfig(
                self.count, first, outlook, choice, self.devices, self.cache, cancel
            )
            tensorflow = TensorFlowEngine(self.cache, self.residents, Options())
            plain = tensorflow.prepare(pass_, shared, home, cancel)
            try:
                found = prepared.Prepared(shard, program, caller, pass_, shared, plain)
            except Unsupported as error:
                obstacle = str(error)
            else:
                if is_auto and not home.is_host:
                    saving = found.saving()
                    obstacle = payoff.objection_on_a_gpu(
                        program.survey, outlook, saving
                    )
                if not obstacle:
                    return found
        if choice is Choice.COMPILED:
            raise Refused(obstacle)
        return Declined(obstacle, warn=is_noted)

    def _program(self, pass_: Pass, caller: Caller) -> Program:
        key = Program, pass_.identity
        if (kept := self.cache.get(key)) is not None:
            return kept
        work, fold = (
            caller.executable(routine.graph, HOST, keyed=True).draft
            if routine
            else None
            for routine in (pass_.work, pass_.fold)
        )
        assert work
        nbytes = _BYTES_FOR_A_PROGRAM + _GRAPH_FACTOR * len(pass_.work.graph)
        return self.cache.setdefault(key, Program(work, fold, self.store), nbytes)
