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
from tffrun.engines.compiled.hlo import Computation
from tffrun.engines.compiled.translation import Padding, Setting

Arrays = Sequence[jax.Array]
Outcome = tuple[Arrays, jax.Array]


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

    def __call__(
        self, arguments: Arrays, padding: Padding | None = None, is_live: Any = True
    ) -> Outcome:
        lanes, zero = self.lanes, self.hidden_zero
        setting = Setting(lanes.on_cpu, lanes.is_vectorised, zero, padding, is_live)
        return translation.run(self.module, arguments, setting)


def shared(body: Body, arguments: Arrays) -> Outcome:
    """Runs once, on arguments that all clients share."""
    return body(arguments)


def each(
    body: Body, count: jax.Array, arguments: Arrays, *, is_own: Sequence[bool]
) -> Outcome:
    """Runs in each of the first `count` lanes."""
    if body.lanes.is_vectorised:
        is_used = jnp.arange(body.lanes.width) < count
        return at_once(
            body.lanes,
            lambda given: body(given[1:], is_live=given[0]),
            [is_used, *arguments],
            [True, *is_own],
        )

    def turn(lane: jax.Array, so_far: Outcome) -> Outcome:
        return _with_lane(so_far, lane, body(in_lane(arguments, is_own, lane)))

    width = body.lanes.width
    blanks = tuple(jnp.ones((width, *x.dims), x.dtype) for x in body.module.results)
    return up_to(body.lanes, count, turn, (blanks, jnp.ones(width, bool)))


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

    `data` has an array of rows for each component. `schedule` has four rows: the lanes
    that have steps, with their number last; where the steps of each of them begin;
    where each step's rows begin; and how many they are.
    """
    lanes, bounds, offsets, counts = schedule

    def turn(number: jax.Array, so_far: Outcome) -> Outcome:
        lane = row(lanes, number)
        own_fixed = in_lane(fixed, is_own, lane)

        def step(at: jax.Array, carried: Outcome) -> Outcome:
            offset, rows = row(offsets, at), row(counts, at)
            batch = [lax.dynamic_slice_in_dim(x, offset, padded_to or 1) for x in data]
            if padded_to:
                batch = [_blanked(x, rows) for x in batch]
            following, sound = _step(
                body, carried[0], own_fixed, tables, batch, rows, padded_to
            )
            return following, carried[1] & sound

        start = tuple(row(x, lane) for x in so_far[0]), np.True_
        end = lax.fori_loop(row(bounds, number), row(bounds, number + 1), step, start)
        return _with_lane(so_far, lane, end)

    all_sound = jnp.ones(body.lanes.width, bool)
    return up_to(body.lanes, lanes[-1], turn, (tuple(state), all_sound))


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
        return body([*state, *(x[0] for x in batch), *fixed], is_live=rows > 0)
    constants = [row(table, rows) for table in tables]
    padding = Padding(padded_to, rows.astype(np.int32), constants)
    return body([*state, *batch, *fixed], padding, is_live=rows > 0)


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


def in_lane(arrays: Arrays, is_own: Sequence[bool], lane: jax.Array) -> Arrays:
    """Returns one client's view of a group's arrays."""
    return [row(x, lane) if own else x for x, own in zip(arrays, is_own, strict=True)]


def _with_lane(group: Outcome, lane: jax.Array, client: Outcome) -> Outcome:
    return jax.tree.map(
        lambda rows, one: lax.dynamic_update_index_in_dim(rows, one, lane, 0),
        group,
        client,
    )
