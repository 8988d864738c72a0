"""Runs an HLO module in JAX, so that it can be looped, mapped and compiled.

It is a short interpreter and a rule for each opcode. What has no rule, or has an
option that its rule does not name, is refused.

XLA never raises: it clamps an index, and makes up a quotient. So a run also tells
whether it was *sound*, which is that nothing of the kind happened. If it was not, only
TensorFlow knows the answer.

XLA also simplifies arithmetic as if floats were real numbers, where TensorFlow rounds
after each op. It turns `x / 41` into `x * (1 / 41)`, `log(exp(x))` into `x`, a product
with a mask into a choice that drops NaN, and `a * b - c` into one fused operation. Each
such rewrite needs a constant or two ops in a row, so a rule shows XLA neither: see
`Site.sealed`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tffrun.engines.compiled.hlo import Array, Computation, Instruction, is_float

Traced = Any
"""An array, or a tuple of values."""


@dataclasses.dataclass(frozen=True)
class Padding:
    """Of a batch of `size` rows, only the first `rows` are real.

    `constants` are those that depend on `rows`, as `padding` numbers them.
    """

    size: int
    rows: jax.Array
    constants: Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a translation depends on, besides the module.

    Attributes:
        on_cpu: Chooses among translations that give the same.
        is_vectorised: Whether to avoid what has a device report back to the host.
        hidden_zero: 0.0, as an argument of the program, so that XLA cannot know it.
            Without it, XLA is free to simplify arithmetic.
        is_live: Whether the result counts. An idle lane runs too, and so does a branch
            that is not taken, on values for which a loop might never end.
    """

    on_cpu: bool
    is_vectorised: bool
    hidden_zero: jax.Array | None
    padding: Padding | None = None
    is_live: Any = True

    @property
    def is_strict(self) -> bool:
        return self.hidden_zero is not None


class Site:
    """What a rule sees of the instruction that it translates."""

    def __init__(
        self,
        instruction: Instruction,
        scope: Computation,
        setting: Setting,
        conditions: list[jax.Array],
    ) -> None:
        self.instruction, self.setting = instruction, setting
        self.operands = [scope.instructions[at] for at in instruction.operands]
        self.types: list[Any] = [operand.type for operand in self.operands]
        self._conditions = conditions

    @property
    def result(self) -> Array:
        return self.instruction.array

    def run(
        self,
        which: int,
        arguments: Sequence[Traced],
        *,
        may_simplify: bool = False,
        counts_if: jax.Array | None = None,
    ) -> tuple[Traced, jax.Array]:
        """Runs one of the computations that the instruction calls."""
        setting = self.setting
        if may_simplify:
            setting = dataclasses.replace(setting, hidden_zero=None)
        if counts_if is not None:
            setting = dataclasses.replace(setting, is_live=setting.is_live & counts_if)
        return run(self.instruction.called[which], arguments, setting)

    def sealed(self, x: Traced) -> Traced:
        """Returns `x`. If it is of floats, XLA cannot see what it is or what made it.

        Subtracting 0.0 changes no float. After a product it is free: the two fuse.
        """
        if self.setting.hidden_zero is None or not is_float(x.dtype):
            return x
        return lax.sub(x, self.setting.hidden_zero.astype(x.dtype))

    def length(self, kind: Array, axis: int) -> Any:
        """Returns how much of an axis is real."""
        if axis not in kind.padded:
            return np.int32(kind.dims[axis])
        padding = self.setting.padding
        assert padding
        return padding.rows * np.int32(kind.dims[axis] // padding.size)

    def mask(
        self, array: jax.Array, kind: Array, axes: Iterable[int], fill: Any
    ) -> jax.Array:
        """Replaces the padding along these axes. A product would let a NaN through."""
        for axis in sorted(set(axes) & set(kind.padded)):
            places = lax.broadcasted_iota(np.int32, array.shape, axis)
            filling = np.asarray(fill, array.dtype)
            array = jnp.where(places < self.length(kind, axis), array, filling)
        return array

    def require(self, condition: jax.Array, kind: Array | None = None) -> None:
        """The run is sound only if this holds, wherever `kind` is not padding."""
        if kind:
            condition = self.mask(condition, kind, kind.padded, True)
        self._conditions.append(jnp.all(condition))


_RULES: dict[str, tuple[Callable[..., Traced], frozenset[str]]] = {}
_F = TypeVar("_F", bound=Callable[..., Traced])


def rule(opcode: str, *options: str) -> Callable[[_F], _F]:
    """Registers a function of a `Site`, the operands, and these options if set."""

    def register(function: _F) -> _F:
        _RULES[opcode] = function, frozenset(options)
        return function

    return register


def run(
    computation: Computation, arguments: Sequence[Traced], setting: Setting
) -> tuple[Traced, jax.Array]:
    """Returns the result, and whether it is sound."""
    values: list[Traced] = []
    conditions: list[jax.Array] = []
    for instruction in computation.instructions:
        options: Mapping[str, Any] = instruction.options
        if instruction.opcode == "parameter":
            values.append(arguments[options.get("parameter_number", 0)])
            continue
        if instruction.opcode not in _RULES:
            raise instruction.refused("has no translation")
        translate, known = _RULES[instruction.opcode]
        if unknown := options.keys() - known:
            raise instruction.refused(f"has the option {min(unknown)}")
        site = Site(instruction, computation, setting, conditions)
        operands = (values[at] for at in instruction.operands)
        values.append(translate(site, *operands, **options))
    sound = functools.reduce(lax.bitwise_and, conditions) if conditions else np.True_
    return values[computation.root], sound
