"""Decides whether a pass is compiled. `prepared` then meets the engine contract."""

import dataclasses
from collections.abc import Sequence

from tffrun.engines.compiled import cost_model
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
        try:
            if program.obstacle:
                raise Unsupported(program.obstacle)
            sizes = tuple(sorted(program.batch_sizes.union(self.outlook.batch_sizes)))
            outlook = dataclasses.replace(self.outlook, batch_sizes=sizes)
            if choice is Choice.AUTO:
                nbytes = program.model_bytes(shared)
                cost_model.check(program.survey, outlook, nbytes, on_cpu=home.is_host)

            from tffrun.engines.compiled import prepared  # It loads JAX.

            shard = prepared.ShardConfig(
                self.count, first, outlook, choice, self.devices, self.cache, cancel
            )
            tensorflow = TensorFlowEngine(self.cache, self.residents, Options())
            plain = tensorflow.prepare(pass_, shared, home, cancel)
            found = prepared.Prepared(shard, program, caller, pass_, shared, plain)
            if (
                choice is Choice.AUTO
                and not home.is_host
                and (saving := found.saving())
            ):
                cost_model.check_saving(program.survey, outlook, saving)
        except Unsupported as error:
            if choice is Choice.COMPILED:
                raise Refused(str(error)) from None
            return Declined(str(error), warn=is_noted)
        return found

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
