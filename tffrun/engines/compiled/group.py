"""Takes a group of clients through a script, with a few calls for them all."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from tffrun.engines.compiled import batches, folding, mapping
from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.compiler import Compiler, Job
from tffrun.engines.compiled.hlo import Array, Computation, Unsupported, is_number
from tffrun.engines.compiled.launcher import Launcher
from tffrun.engines.compiled.mapping import Lanes
from tffrun.engines.compiled.steps import Step, keeping
from tffrun.plan.blob import Blob
from tffrun.plan.stages import Call, Loop, Repeat, Script

_UNSOUND = (
    "Compiled code met a case that only TensorFlow can judge: an assertion failed, an "
    "index was out of range, a NaN or an infinity reached an op such as max pooling, "
    "or a loop took over 65,536 turns."
)


class Own(NamedTuple):
    """An array with a row for each lane."""

    rows: Any


Held: TypeAlias = Any
"""An array that the lanes share, an `Own`, or a list of each client's on the host."""


class Unsound(Exception):
    """Only TensorFlow can say what the clients in these lanes give."""

    def __init__(self, lanes: Sequence[int], reason: str) -> None:
        self.lanes, self.reason = lanes, reason


class Uneven(Exception):
    """The clients differ in a way that keeps them from sharing a call."""


class Host(Protocol):
    """Does, for the client in one lane, what is not compiled."""

    def call(self, lane: int, stage: Call, operands: Sequence[Any]) -> Sequence[Any]:
        """Returns arrays, and anything else in a form that only the host reads."""

    def read(self, lane: int, loop: Loop, dataset: Any) -> Iterator[Run]: ...

    def check(self) -> None:
        """Raises if the work is cancelled."""


@dataclasses.dataclass(frozen=True)
class Group:
    """`count` clients on one device. One thread uses it, within `wide_types`.

    Attributes:
        must_pad: Whether to refuse a step that cannot be padded, rather than
            compile it for each size of batch.
    """

    compiler: Compiler
    host: Host
    launcher: Launcher
    lanes: Lanes
    count: int
    must_pad: bool = False

    def run(self, script: Script, arguments: Sequence[Held]) -> list[Held]:
        """Raises `Unsound`, `Uneven` or `Unsupported` if it cannot give the results."""
        values = dict(zip(script.parameters, arguments, strict=True))
        for stage in script.stages:
            self.host.check()
            if isinstance(stage, Call):
                outputs = self._call(stage, [values[name] for name in stage.inputs])
            else:
                state = [values[name] for name in stage.state]
                fixed = [values[name] for name in stage.fixed]
                if isinstance(stage, Loop):
                    outputs = self._loop(stage, values[stage.dataset], state, fixed)
                else:
                    outputs = self.repeat(stage, state, fixed)
            values.update(zip(stage.outputs, outputs, strict=True))
        self._settle()
        return [values[name] for name in script.results]

    def fold(
        self, graph: Blob, totals: Sequence[Any], operands: Sequence[Held | int]
    ) -> Sequence[Any]:
        """An integer among `operands` is a position among the `totals`."""
        given = [self._on_device(x) for x in operands if not isinstance(x, int)]
        totals = list(map(self._on_device, totals))
        sources = tuple(
            x if isinstance(x, int) else folding.OWN if _is_own(x) else folding.SHARED
            for x in operands
        )
        others = iter(map(_type, given))
        kinds = tuple(map(_type, totals))
        types = tuple(
            kinds[x] if isinstance(x, int) else next(others) for x in operands
        )

        def module() -> Computation:
            return keeping(self.compiler.module(graph, types), kinds)

        function = functools.partial(folding.fold, sources=sources)
        job = Job(function, self.lanes, graph, types, module)
        arrays = list(map(_array, given))
        results = self.launcher.launch(job, np.uint32(self.count), totals, arrays)
        self._settle()
        return results

    def each_clients(self, value: Held) -> Sequence[Any]:
        """Brings a value to the host."""
        if isinstance(value, list):
            return value
        if isinstance(value, Own):
            rows = np.asarray(value.rows)
            return [rows[lane, ...] for lane in range(self.count)]
        return [
            np.asarray(value) if isinstance(value, jax.Array) else value
        ] * self.count

    def _call(self, stage: Call, operands: Sequence[Held]) -> Sequence[Held]:
        if not stage.obstacle:
            try:
                return self._call_compiled(stage.graph, operands)
            except Unsupported:
                pass  # It costs a call for each client, which is little beside a loop.
        self._settle()
        columns = list(map(self.each_clients, operands))
        rows = [
            self.host.call(lane, stage, [column[lane] for column in columns])
            for lane in range(self.count)
        ]
        return [list(column) for column in zip(*rows, strict=True)]

    def _call_compiled(self, graph: Blob, operands: Sequence[Held]) -> Sequence[Held]:
        operands = list(map(self._on_device, operands))
        types, is_own = tuple(map(_type, operands)), tuple(map(_is_own, operands))
        module = functools.partial(self.compiler.module, graph, types)
        arrays = list(map(_array, operands))
        if not any(is_own):
            lanes = dataclasses.replace(self.lanes, width=1)
            job = Job(functools.partial(mapping.shared), lanes, graph, types, module)
            return self.launcher.launch(job, arrays)
        function = functools.partial(mapping.each, is_own=is_own)
        job = Job(function, self.lanes, graph, types, module)
        return list(map(Own, self.launcher.launch(job, np.uint32(self.count), arrays)))

    def repeat(
        self, stage: Repeat, state: Sequence[Held], fixed: Sequence[Held]
    ) -> Sequence[Held]:
        while True:
            (answer,) = self.run(stage.test, [*state, *fixed])
            if len(answers := set(map(bool, self.each_clients(answer)))) > 1:
                raise Uneven
            if not answers.pop():
                return state
            state = self.run(stage.body, [*state, *fixed])

    def _loop(
        self, loop: Loop, dataset: Held, state: Sequence[Held], fixed: Sequence[Held]
    ) -> Sequence[Held]:
        state, fixed = (list(map(self._on_device, each)) for each in (state, fixed))
        types = tuple(map(_type, state)), tuple(map(_type, fixed))
        step = Step(self.compiler, loop.step, *types, self.must_pad)
        sources = [
            itertools.chain.from_iterable(
                map(step.fit, self.host.read(lane, loop, each))
            )
            for lane, each in enumerate(self.each_clients(dataset))
        ]
        waiting = _next_runs(dict(enumerate(sources)))
        spread = functools.partial(mapping.spread, is_own=tuple(map(_is_own, state)))
        identity = functools.partial(Computation.identity, step.state)
        job = Job(spread, self.lanes, None, step.state, identity)
        rows = self.launcher.launch(job, list(map(_array, state)))
        while waiting:
            first = waiting[min(waiting)]
            alike = {lane: r for lane, r in waiting.items() if r.kind == first.kind}
            runs = list(map(alike.get, range(self.count)))
            try:
                rows = self._steps(step, first, runs, rows, fixed)
            except Unsupported as error:
                raise Unsupported(str(error), list(alike)) from None
            waiting = {lane: run for lane, run in waiting.items() if lane not in alike}
            waiting |= _next_runs({lane: sources[lane] for lane in alike})
        return list(map(Own, rows))

    def _steps(
        self,
        step: Step,
        like: Run,
        runs: Sequence[Run | None],
        rows: Sequence[Any],
        fixed: Sequence[Held],
    ) -> Sequence[Any]:
        lanes, launcher = self.lanes, self.launcher
        pattern = step.pattern(like) if like.is_padded else None
        function = functools.partial(
            mapping.step_at_once if lanes.is_vectorised else mapping.steps_in_turn,
            is_own=tuple(map(_is_own, fixed)),
            padded_to=like.size if pattern else None,
        )

        def module() -> Computation:
            return pattern.module if pattern else step.module(like.types)

        job = Job(
            function, lanes, step.graph, step.arguments(like.types), module, donated=0
        )
        constant = list(map(_array, fixed)), pattern.tables if pattern else []
        if not lanes.is_vectorised:
            for data, schedule in batches.chunks_in_turn(runs, lanes.width):
                self.host.check()
                rows = launcher.launch(job, list(rows), *constant, data, schedule)
                self._settle()
            return rows

        constant = launcher.put(constant)
        for chunk in batches.chunks_at_once(runs, lanes.width):
            self.host.check()
            for batch, counts in launcher.put(chunk):
                rows = launcher.launch(job, list(rows), *constant, batch, counts)
            # The device runs this chunk while the next is packed and copied.
            self._settle(leave=len(chunk))
        return rows

    def _settle(self, leave: int = 0) -> None:
        """Waits for the calls so far, but for the last few, and sees that they held."""
        for sound in self.launcher.wait(leave):
            if not sound.all():
                sound = np.broadcast_to(sound, self.lanes.width)[: self.count]
                if not sound.all():
                    raise Unsound(np.flatnonzero(~sound).tolist(), _UNSOUND)

    def _on_device(self, value: Held) -> Held:
        if isinstance(value, Own):
            return value
        each = value if isinstance(value, list) else [value]
        if not all(
            isinstance(x, np.ndarray | jax.Array) and is_number(x.dtype) for x in each
        ):
            raise Unsupported("It takes a value that is not an array of numbers.")
        if not isinstance(value, list):
            return value
        if len({x.shape for x in value}) > 1:
            raise Uneven
        idle = [value[0]] * (self.lanes.width - self.count)
        return Own(np.stack([*value, *idle]))


def _next_runs(sources: Mapping[int, Iterator[Run]]) -> dict[int, Run]:
    """Returns that of each lane which has one. A refusal names all that it concerns."""
    found, refused = {}, {}
    for lane, source in sources.items():
        try:
            if run := next(source, None):
                found[lane] = run
        except Unsupported as error:
            refused[lane] = str(error)
    if refused:
        raise Unsupported(refused[min(refused)], list(refused))
    return found


def _is_own(value: Held) -> bool:
    return isinstance(value, Own | list)


def _array(value: Held) -> Any:
    return value.rows if isinstance(value, Own) else value


def _type(value: Held) -> Array:
    if isinstance(value, Own):
        return Array(_name(value.rows.dtype), value.rows.shape[1:])
    return Array(_name(value.dtype), value.shape)


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out anew each time.
