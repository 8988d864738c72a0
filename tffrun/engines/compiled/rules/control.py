"""Calls, loops and branches, and the markers of `graphs/staging/markers.py`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled import philox
from tffrun.engines.compiled.translation import Site, Traced, rule

# Compiled code cannot be cancelled. So a loop that goes on is left to TensorFlow.
MAX_TURNS = 2**16


@rule("call")
def _call(site: Site, *operands: Traced) -> Traced:
    # TensorFlow has XLA compile such a module too, with all its simplifications.
    is_xlas = site.instruction.origin == "XlaCallModule"
    result, sound = site.run(0, operands, may_simplify=is_xlas)
    site.require(sound)
    return result


@rule("while", "turns", "most_turns")
def _while(
    site: Site, start: Traced, turns: int | None = None, most_turns: int | None = None
) -> Traced:
    """The options are those of `trip_counts`."""

    def turn(_: Traced, carried: Traced, is_due: Traced = None) -> Traced:
        state, was_sound = carried
        following, sound = site.run(0, [state], counts_if=is_due)
        return following, was_sound & sound & site.run(1, [state])[1]

    def turn_if_due(number: Traced, carried: Traced) -> Traced:
        is_due = site.run(1, [carried[0]])[0]
        choose = functools.partial(lax.select, is_due)
        return jax.tree.map(choose, turn(number, carried, is_due), carried)

    def has_more(counted: Traced) -> jax.Array:
        number, (state, _) = counted
        return site.run(1, [state])[0] & (number < MAX_TURNS) & site.setting.is_live

    def counted_turn(counted: Traced) -> Traced:
        # A lane that has ended goes on with the others, and its results are dropped.
        number, carried = counted
        return number + 1, turn(number, carried, has_more(counted))

    first = start, np.True_
    if turns is not None:
        end, sound = lax.fori_loop(0, turns, turn, first)
    elif most_turns is not None and site.setting.is_vectorised:
        end, sound = lax.fori_loop(0, most_turns, turn_if_due, first)
    else:
        _, (end, sound) = lax.while_loop(has_more, counted_turn, (np.int32(0), first))
    goes_on, is_test_sound = site.run(1, [end])
    site.require(sound & is_test_sound & ~goes_on)
    return end


@rule("conditional")
def _conditional(site: Site, choice: jax.Array, *operands: Traced) -> Traced:
    branches = [
        functools.partial(site.run, which, [operand])
        for which, operand in enumerate(operands)
    ]
    # True takes the first, and any index that is out of range takes the last.
    which = (~choice if choice.dtype == np.bool_ else choice).astype(np.uint32)
    which = jnp.minimum(which, len(branches) - 1).astype(np.int32)
    if site.setting.is_vectorised:  # A GPU would ask the host which branch to launch.
        choose = functools.partial(lax.select_n, which)
        outcomes = (run(counts_if=which == n) for n, run in enumerate(branches))
        result, sound = jax.tree.map(choose, *outcomes)
    else:
        result, sound = lax.switch(which, branches)
    site.require(sound)
    return result


@dataclasses.dataclass(frozen=True)
class _Source:
    """A draw that has no shape yet."""

    distribution: str
    operands: Sequence[jax.Array]


@rule(
    "custom-call",
    "custom_call_target",
    "feature_group_count",
    "batch_group_count",
    "precision_config",
)
def _marker(
    site: Site, *operands: jax.Array, custom_call_target: str, **_: object
) -> Traced:
    match custom_call_target:
        case "check":
            for condition, kind in zip(operands, site.types, strict=True):
                site.require(condition, kind)
            return np.True_
        case "scramble":
            return philox.scramble(operands[0], site.setting.on_cpu)
        case "integers":
            site.require(operands[2] < operands[3])
            return _Source(custom_call_target, operands)
        case "uniform" | "normal" | "bits":
            return _Source(custom_call_target, operands)
    raise site.instruction.refused(f"calls {custom_call_target}")


@rule("rng-bit-generator")
def _draw(site: Site, source: _Source) -> Traced:
    state, bits = site.instruction.arrays
    drawn = philox.draw(
        source.distribution, source.operands, bits.dims, bits.dtype, site.setting.on_cpu
    )
    return np.zeros(state.dims, state.dtype), drawn
