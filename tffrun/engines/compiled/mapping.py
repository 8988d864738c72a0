"""Makes one JAX function for a group of clients out of a module for one client.

A group has a *lane* for each client, and may leave the last ones idle. A client's own
value is a row of an array with `width` rows. On a CPU the lanes take turns, since each
core has a group of its own. On a GPU they are vectorised.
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
Function = Callable[..., tuple[Arrays, jax.Array]]
"""Gives its results, and whether they are sound."""

_FLAG = Array("bool", ())


@dataclasses.dataclass(frozen=True)
class Lanes:
    """How a group's clients are laid out. It is all that a function depends on."""

    width: int
    is_vectorised: bool
    on_cpu: bool


def shared(module: Computation, lanes: Lanes) -> Function:
    """For arguments that all clients share."""
    return lambda arguments: translation.run(module, arguments, Setting(lanes.on_cpu))


def each(module: Computation, lanes: Lanes, is_own: Sequence[bool]) -> Function:
    """The function takes how many lanes are in use, and the arguments."""

    def function(count: jax.Array, arguments: Arrays) -> Any:
        return _across(
            lanes, shared(module, lanes), count, arguments, is_own, module.results
        )

    return function


def fold(module: Computation, lanes: Lanes, sources: Sequence[int | str]) -> Function:
    """Folds the lanes in, in order, so that sums do not depend on the grouping.

    The function takes how many lanes are in use, the totals, and the other arguments.
    Each of `sources` is a position among the totals, or else stands for the next of
    those arguments, and says whether that is `own` or `shared`.
    """

    def function(count: jax.Array, totals: Arrays, others: Arrays) -> Any:
        def add(lane: jax.Array, carried: Any) -> Any:
            totals, was_sound = carried
            given = iter(others)
            arguments = [
                _lane(next(given), lane, source == "own")
                if isinstance(source, str)
                else totals[source]
                for source in sources
            ]
            totals, sound = shared(module, lanes)(arguments)
            return totals, was_sound & sound

        return _count(lanes, count, add, (tuple(totals), np.True_))

    return function


def steps(
    module: Computation,
    lanes: Lanes,
    is_own: Sequence[bool],
    size: int,
    is_padded: bool,
) -> Function:
    """Takes each client through a run of batches of up to `size` rows.

    The function takes the state, what is fixed, the tables of constants, an array of
    rows for each component, and a schedule. That has three rows: where each lane's
    steps begin, where each step's rows begin, and how many they are. `is_own` is for
    what is fixed.
    """

    def function(
        state: Arrays, fixed: Arrays, tables: Arrays, data: Arrays, schedule: jax.Array
    ) -> Any:
        bounds, offsets, counts = schedule

        def client(arguments: Arrays) -> Any:
            first, last, *values = arguments
            start, own_fixed = values[: len(state)], values[len(state) :]

            def step(number: jax.Array, carried: Any) -> Any:
                offset, rows = (_lane(row, number) for row in (offsets, counts))
                batch = [lax.dynamic_slice_in_dim(x, offset, size) for x in data]
                padding = None
                if is_padded:
                    constants = [_lane(table, rows) for table in tables]
                    padding = Padding(size, rows.astype(np.int32), constants)
                    batch = [_blanked(x, rows) for x in batch]
                else:
                    batch = [x[0] for x in batch]
                arguments = [*carried[0], *batch, *own_fixed]
                setting = Setting(lanes.on_cpu, padding)
                following, sound = translation.run(module, arguments, setting)
                return following, carried[1] & sound

            return lax.fori_loop(first, last, step, (tuple(start), np.True_))

        arguments = [bounds[: lanes.width], bounds[1 : lanes.width + 1], *state, *fixed]
        owned = [*[True] * (2 + len(state)), *is_own]
        return _across(lanes, client, bounds[-1], arguments, owned, state)

    return function


def spread(lanes: Lanes, is_own: Sequence[bool]) -> Function:
    """Gives each lane a copy of its own, which `steps` may then overwrite."""

    def function(arrays: Arrays) -> Any:
        copies = [
            jnp.copy(x) if own else lax.broadcast(x, [lanes.width])
            for x, own in zip(arrays, is_own, strict=True)
        ]
        return copies, np.True_

    return function


def _blanked(batch: jax.Array, rows: jax.Array) -> jax.Array:
    """The rows after a short batch are another's, so the step does not see them."""
    is_real = lax.broadcasted_iota(rows.dtype, batch.shape, 0) < rows
    return jnp.where(is_real, batch, np.zeros((), batch.dtype))


def _lane(array: jax.Array, lane: Any, is_own: bool = True) -> jax.Array:
    return lax.dynamic_index_in_dim(array, lane, keepdims=False) if is_own else array


def _count(lanes: Lanes, count: jax.Array, body: Callable[..., Any], start: Any) -> Any:
    first = np.uint32(0)
    return (
        body(first, start)
        if lanes.width == 1
        else lax.fori_loop(first, count, body, start)
    )


def _across(
    lanes: Lanes,
    client: Function,
    count: jax.Array,
    arguments: Arrays,
    is_own: Sequence[bool],
    results: Sequence[Any],
) -> Any:
    """Runs `client` in each lane.

    `results` are their types, or the arrays among `arguments` that they replace.
    """
    if lanes.is_vectorised:
        axes = [0 if own else None for own in is_own]
        return jax.vmap(client, (axes,), axis_size=lanes.width)(list(arguments))

    def turn(lane: jax.Array, so_far: Any) -> Any:
        # Reading from what it writes lets XLA update the state in place.
        latest = {id(old): new for old, new in zip(results, so_far[0], strict=True)}
        pairs = zip(arguments, is_own, strict=True)
        outputs = client([_lane(latest.get(id(x), x), lane, own) for x, own in pairs])
        return jax.tree.map(
            lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, lane, 0),
            so_far,
            outputs,
        )

    def blank(kind: Any) -> jax.Array:
        if isinstance(kind, Array):
            return jnp.ones((lanes.width, *kind.dims), kind.dtype)
        return kind

    return _count(lanes, count, turn, (tuple(map(blank, results)), blank(_FLAG)))
