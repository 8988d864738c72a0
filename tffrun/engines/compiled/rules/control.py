"""Calls, loops and branches, and the markers of `graphs/staging/markers.py`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from tffrun.engines.compiled import philox
from tffrun.engines.compiled.translation import Site, Traced, rule

# Compiled code cannot be cancelled. So a loop that goes on is left to TensorFlow.
MAX_TURNS = 2**16


@rule("call")
def _call(site: Site, *operands: Traced) -> Traced:
    result, sound = site.run(0, operands)
    site.require(sound)
    return result


@rule("while")
def _while(site: Site, start: Traced) -> Traced:
    def goes_on(carried: Traced) -> jax.Array:
        state, turns, _ = carried
        return site.run(1, [state])[0] & (turns < MAX_TURNS)

    def turn(carried: Traced) -> Traced:
        state, turns, was_sound = carried
        following, sound = site.run(0, [state])
        return following, turns + 1, was_sound & sound & site.run(1, [state])[1]

    end, turns, sound = lax.while_loop(goes_on, turn, (start, np.int32(0), np.True_))
    site.require(sound & site.run(1, [end])[1] & (turns < MAX_TURNS))
    return end


@rule("conditional")
def _conditional(site: Site, choice: jax.Array, *operands: Traced) -> Traced:
    branches = [
        functools.partial(site.run, which, [operand])
        for which, operand in enumerate(operands)
    ]
    if choice.dtype == np.bool_:
        result, sound = lax.cond(choice, *branches)
    else:  # Any index that is out of range takes the last.
        result, sound = lax.switch(choice.astype(np.uint32), branches)
    site.require(sound)
    return result


@dataclasses.dataclass(frozen=True)
class _Source:
    """A draw that has no shape yet."""

    distribution: str
    operands: Sequence[jax.Array]


@rule("custom-call", "custom_call_target", "feature_group_count", "batch_group_count")
def _marker(
    site: Site, *operands: jax.Array, custom_call_target: str, **_: int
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
