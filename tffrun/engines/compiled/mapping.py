"""Makes one JAX function for a group of clients out of a module for one client.

A group has a *lane* for each client, and may leave the last ones idle. A client's own
value is a row of an array with `width` rows. On a CPU the lanes take turns, since each
core has a group of its own. On a GPU they are vectorised.

Each public function here takes a `Body` and arrays, and has the rest as keywords. It
gives its results, and whether they are sound.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled import rules, translation  # noqa: F401
from tffrun.engines.compiled.hlo import Array, Computation
from tffrun.engines.compiled.translation import Padding, Setting

Arrays = Sequence[jax.Array]
Outcome = tuple[Arrays, jax.Array]

_FLAG = Array("bool", ())


@dataclasses.dataclass(frozen=True)
class Lanes:
    """How a group's clients are laid out."""

    width: int
    is_vectorised: bool
    on_cpu: bool


@dataclasses.dataclass(frozen=True)
class Body:
    """What one client runs. `hidden_zero` is as in `translation.Setting`."""

    module: Computation
    lanes: Lanes
    hidden_zero: jax.Array

    def __call__(self, arguments: Arrays, padding: Padding | None = None) -> Outcome:
        lanes = self.lanes
        setting = Setting(lanes.on_cpu, lanes.is_vectorised, self.hidden_zero, padding)
        return translation.run(self.module, arguments, setting)


def shared(body: Body, arguments: Arrays) -> Outcome:
    """Runs once, on arguments that all clients share."""
    return body(arguments)


def each(
    body: Body, count: jax.Array, arguments: Arrays, *, is_own: Sequence[bool]
) -> Outcome:
    """Runs in each of the first `count` lanes."""
    if body.lanes.is_vectorised:
        return at_once(body.lanes, body, arguments, is_own)
    return _in_turn(body.lanes, body, count, arguments, is_own, body.module.results)


def spread(body: Body, arrays: Arrays, *, is_own: Sequence[bool]) -> Outcome:
    """Gives each lane a copy of its own, which a step may then overwrite."""
    copies = [
        jnp.copy(x) if own else lax.broadcast(x, [body.lanes.width])
        for x, own in zip(arrays, is_own, strict=True)
    ]
    return copies, jnp.ones((), bool)


def step_at_once(
    body: Body,
    state: Arrays,
    fixed: Arrays,
    tables: Arrays,
    batch: Arrays,
    rows: jax.Array,
    *,
    is_own: Sequence[bool],
    padded_to: int | None,
) -> Outcome:
    """Takes one step in all lanes. A lane whose batch has no `rows` keeps its state.

    The loop over steps is the host's, which only has to enqueue them. Within compiled
    code, a GPU would report back after each step whether there is another.

    `is_own` is for what is `fixed`, and `tables` are a `padding.Pattern`'s.
    """

    def client(arguments: Any) -> Outcome:
        state, batch, rows, fixed = arguments
        batch = [_blanked(x, rows) for x in batch]
        following, sound = _step(body, state, fixed, tables, batch, rows, padded_to)
        pairs = zip(state, following, strict=True)
        return [jnp.where(rows == 0, *pair) for pair in pairs], sound | (rows == 0)

    arguments = [state, batch, rows, list(fixed)]
    return at_once(body.lanes, client, arguments, [True, True, True, list(is_own)])


def steps_in_turn(
    body: Body,
    state: Arrays,
    fixed: Arrays,
    tables: Arrays,
    data: Arrays,
    schedule: jax.Array,
    *,
    is_own: Sequence[bool],
    padded_to: int | None,
) -> Outcome:
    """Takes one client after another through all its steps in a chunk.

    `data` has an array of rows for each component. `schedule` has three rows: where
    each lane's steps begin, where each step's rows begin, and how many they are.
    """
    width, (bounds, offsets, counts) = body.lanes.width, schedule

    def client(arguments: Arrays) -> Outcome:
        first, last, *values = arguments
        start, own_fixed = values[: len(state)], values[len(state) :]

        def step(number: jax.Array, carried: Outcome) -> Outcome:
            offset, rows = row(offsets, number), row(counts, number)
            batch = [lax.dynamic_slice_in_dim(x, offset, padded_to or 1) for x in data]
            if padded_to:
                batch = [_blanked(x, rows) for x in batch]
            following, sound = _step(
                body, carried[0], own_fixed, tables, batch, rows, padded_to
            )
            return following, carried[1] & sound

        return lax.fori_loop(first, last, step, (tuple(start), np.True_))

    arguments = [bounds[:width], bounds[1 : width + 1], *state, *fixed]
    owned = [*[True] * (2 + len(state)), *is_own]
    return _in_turn(body.lanes, client, bounds[-1], arguments, owned, state)


def _step(
    body: Body,
    state: Arrays,
    fixed: Arrays,
    tables: Arrays,
    batch: Arrays,
    rows: jax.Array,
    padded_to: int | None,
) -> Outcome:
    """A batch that is not padded comes as one row."""
    if padded_to is None:
        return body([*state, *(x[0] for x in batch), *fixed])
    constants = [row(table, rows) for table in tables]
    padding = Padding(padded_to, rows.astype(np.int32), constants)
    return body([*state, *batch, *fixed], padding)


def _blanked(batch: jax.Array, rows: jax.Array) -> jax.Array:
    """The rows after a short batch may hold anything, so the step does not see them."""
    is_real = lax.broadcasted_iota(rows.dtype, batch.shape, 0) < rows
    return jnp.where(is_real, batch, np.zeros((), batch.dtype))


def row(array: jax.Array, number: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(array, number, keepdims=False)


def at_once(
    lanes: Lanes, client: Callable[[Any], Outcome], arguments: Any, is_own: Any
) -> Outcome:
    """Runs `client` in all lanes, vectorised."""
    axes = jax.tree.map(lambda own: 0 if own else None, list(is_own))
    return jax.vmap(client, (axes,), axis_size=lanes.width)(list(arguments))


def up_to(lanes: Lanes, count: jax.Array, turn: Callable[..., Any], start: Any) -> Any:
    """Calls `turn(lane, so_far)` for each of the first `count` lanes, in order."""
    first = np.uint32(0)
    if lanes.width == 1:
        return turn(first, start)
    return lax.fori_loop(first, count, turn, start)


def _in_turn(
    lanes: Lanes,
    client: Callable[[Arrays], Outcome],
    count: jax.Array,
    arguments: Arrays,
    is_own: Sequence[bool],
    results: Sequence[Any],
) -> Outcome:
    """Runs `client` in one lane after another.

    `results` are their types, or the arrays among `arguments` that they replace.
    """

    def turn(lane: jax.Array, so_far: Any) -> Any:
        # Reading from what it writes lets XLA update the state in place.
        latest = {id(old): new for old, new in zip(results, so_far[0], strict=True)}
        outputs = client(
            [
                row(latest.get(id(x), x), lane) if own else x
                for x, own in zip(arguments, is_own, strict=True)
            ]
        )
        return jax.tree.map(
            lambda rows, one: lax.dynamic_update_index_in_dim(rows, one, lane, 0),
            so_far,
            outputs,
        )

    def blank(kind: Any) -> jax.Array:
        if isinstance(kind, Array):
            return jnp.ones((lanes.width, *kind.dims), kind.dtype)
        return kind

    return up_to(lanes, count, turn, (tuple(map(blank, results)), blank(_FLAG)))
