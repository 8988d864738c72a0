"""Opcodes that slide a window: convolutions, pooling and its gradient."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from tffrun.engines.compiled.rules.elementwise import PLAIN
from tffrun.engines.compiled.rules.reductions import combiner, neutral
from tffrun.engines.compiled.translation import Step, rule


class Window(NamedTuple):
    """Each field has an entry for each axis."""

    sizes: list[int]
    strides: list[int]
    padding: list[tuple[int, int]]
    spread: list[int]  # Of the operand's elements.
    dilation: list[int]  # Of the window's.
    reversed: list[bool]

    @classmethod
    def of(cls, option: Any) -> "Window":
        def each(name: str) -> list[Any]:
            return [axis.get(name, 0) for axis in option["dimensions"]] if option else []

        return cls(
            each("size"),
            each("stride"),
            list(zip(each("padding_low"), each("padding_high"), strict=True)),
            each("base_dilation"),
            each("window_dilation"),
            each("window_reversal"),
        )


def axes_of(given: Any) -> lax.ConvDimensionNumbers:
    """Returns a convolution's axes in JAX's order: two named ones, then the spatial."""
    return lax.ConvDimensionNumbers(
        *(
            (
                *(given.get(f"{array}_{name}_dimension", 0) for name in names),
                *given.get(f"{array}_spatial_dimensions", ()),
            )
            for array, names in [
                ("input", ["batch", "feature"]),
                ("kernel", ["output_feature", "input_feature"]),
                ("output", ["batch", "feature"]),
            ]
        )
    )


@rule(
    "convolution",
    "window",
    "convolution_dimension_numbers",
    "feature_group_count",
    "batch_group_count",
)
def _convolution(
    step: Step,
    x: jax.Array,
    kernel: jax.Array,
    convolution_dimension_numbers: Any,
    window: Any = None,
    **groups: int,
) -> jax.Array:
    axes, shape = axes_of(convolution_dimension_numbers), Window.of(window)
    # A filter's gradient sums over the batch, which then stands as the features.
    x = step.mask(x, step.types[0], [axes.lhs_spec[1]], 0)
    kernel = step.mask(kernel, step.types[1], [axes.rhs_spec[1]], 0)
    pairs = zip(axes.rhs_spec[2:], shape.reversed, strict=True)
    kernel = lax.rev(kernel, [axis for axis, is_reversed in pairs if is_reversed])
    return lax.conv_general_dilated(
        x, kernel, shape.strides, shape.padding, shape.spread, shape.dilation, axes, **groups
    )


@rule("reduce-window", "window")
def _pool(step: Step, x: jax.Array, start: jax.Array, window: Any = None) -> jax.Array:
    opcode, shape = combiner(step.instruction.called[0]), Window.of(window)
    nothing = neutral(opcode, x.dtype)
    # It fills the edges with `start`. The most negative float stands for less than all.
    if nothing is None or not isinstance(start, np.ndarray):
        raise step.instruction.refused("combines in a way of its own")
    return lax.reduce_window(x, start, PLAIN[opcode or ""], *shape[:5])


@rule("select-and-scatter", "window")
def _unpool(
    step: Step, x: jax.Array, slope: jax.Array, start: jax.Array, window: Any
) -> jax.Array:
    select, scatter = step.instruction.called
    direction = select.instructions[select.root].options.get("comparison_direction")
    if (combiner(select), direction, combiner(scatter)) != ("compare", "GE", "add"):
        raise step.instruction.refused("is not the gradient of max pooling")
    shape, least = Window.of(window), neutral("maximum", x.dtype)
    # Which of several NaNs gets the slope is left open.
    step.require(x == x, step.types[0])
    _, backwards = jax.vjp(lambda x: lax.reduce_window(x, least, lax.max, *shape[:3]), x)
    return backwards(slope)[0] + start
