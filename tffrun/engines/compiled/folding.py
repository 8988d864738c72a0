"""Adds a group's clients to the totals, in compiled code."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled import mapping
from tffrun.engines.compiled.hlo import Computation
from tffrun.engines.compiled.mapping import Arrays, Body, Outcome
from tffrun.engines.compiled.rules import elementwise, reductions

OWN, SHARED = "own", "shared"
_MAY_BE_IDLE = frozenset({"reshape", "convert", "copy"})

Sources = Sequence[int | str]
"""For each argument of a fold: its position among the totals, or `OWN` or `SHARED`."""


def fold(
    body: Body, count: jax.Array, totals: Arrays, others: Arrays, *, sources: Sources
) -> Outcome:
    """Folds in the first `count` lanes. `others` are the arguments but for the totals.

    Lanes that take turns are folded in order, so that a sum has the same bits in any
    grouping. Vectorised ones are summed at once, if the fold is a sum.
    """
    is_own = [source == OWN for source in sources if isinstance(source, str)]

    def add(totals: Arrays, others: Arrays) -> Outcome:
        rest = iter(others)
        return body([next(rest) if isinstance(s, str) else totals[s] for s in sources])

    def turn(lane: jax.Array, carried: Outcome) -> Outcome:
        following, sound = add(carried[0], mapping.in_lane(others, is_own, lane))
        return following, carried[1] & sound

    def turn_if_used(lane: jax.Array, carried: Outcome) -> Outcome:
        choose = functools.partial(jnp.where, lane < count)
        return jax.tree.map(choose, turn(lane, carried), carried)

    lanes, start = body.lanes, (tuple(totals), np.True_)
    if not lanes.is_vectorised:
        return mapping.up_to(lanes, count, turn, start)
    if (opcodes := combiners(body.module, sources)) is None:
        # With a fixed number of turns, the GPU need not report back after each.
        return lax.fori_loop(0, lanes.width, turn_if_used, start)

    blanks = [
        jnp.full_like(total, reductions.neutral(opcode, total.dtype))
        for total, opcode in zip(totals, opcodes, strict=True)
    ]
    parts, sound = mapping.at_once(
        lanes, functools.partial(add, blanks), others, is_own
    )
    is_used, following = jnp.arange(lanes.width) < count, []
    for total, part, blank, opcode in zip(totals, parts, blanks, opcodes, strict=True):
        used = jnp.where(lax.broadcast_in_dim(is_used, part.shape, [0]), part, blank)
        group = reductions.reduced(used, opcode, [0])
        following.append(elementwise.PLAIN[opcode](total, group))
    return following, jnp.all(sound | ~is_used)


def combiners(module: Computation, sources: Sources) -> list[str] | None:
    """Returns the opcode, such as `add`, with which a client joins each total.

    It is None unless each new total is `opcode(total, part)`, and nothing else reads a
    total, old or new. Only then can the clients' parts be combined in any order.
    """
    instructions, results = module.instructions, _origins(module, [module.root])
    reads = collections.Counter(results)
    for at, each in enumerate(instructions):
        if _origins(module, [at]) == [at]:
            reads.update(_origins(module, each.operands))
    totals = {
        at: sources[each.options.get("parameter_number", 0)]
        for at, each in enumerate(instructions)
        if each.opcode == "parameter"
    }
    totals_reads = collections.Counter(map(totals.get, reads.elements()))

    opcodes = []
    for number, result in enumerate(results):
        joining = instructions[result]
        if (
            reductions.neutral(joining.opcode, np.dtype(joining.array.dtype)) is None
            or number not in map(totals.get, _origins(module, joining.operands))
            or (totals_reads[number], reads[result]) != (1, 1)
        ):
            return None
        opcodes.append(joining.opcode)
    return opcodes


def _origins(module: Computation, positions: Sequence[int]) -> list[int]:
    """Looks through tuples, and through the instructions that change nothing."""
    found = []
    for at in positions:
        each = module.instructions[at]
        operands = [module.instructions[operand] for operand in each.operands]
        is_idle = each.opcode in _MAY_BE_IDLE and operands[0].type == each.type
        if is_idle or each.opcode == "tuple":
            found += _origins(module, each.operands)
        elif each.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
            element = operands[0].operands[each.options.get("tuple_index", 0)]
            found += _origins(module, [element])
        else:
            found.append(at)
    return found
