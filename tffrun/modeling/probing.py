"""Tells from what a network computes how it wants its inputs, and what it gives."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun.modeling import dataflow, networks, wiring
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import Encoding, Input
from tffrun.modeling.values import Batch, Scale

# Scaling would spoil what these do: finding padding, or taking a logarithm.
_NEED_RAW = {"Equal", "NotEqual", "Log", "Log1p"}
_MAY_SCALE = {
    "AddV2",
    "Add",
    "BiasAdd",
    "Sub",
    "Mul",
    "RealDiv",
    "DivNoNan",
    "Bucketize",
}
_RECORDS = 32
_DRAWS = 24


class Range(enum.IntEnum):
    """The values that a network can give, from the narrowest to the widest."""

    PROBABILITIES = enum.auto()  # From 0 to 1, and each row adds up to 1.
    UNIT = enum.auto()
    LIMITED = enum.auto()  # Never below 0, or from -1 to 1.
    ANY = enum.auto()


def made_up(encoding: Encoding, varied: bool) -> Batch:
    """Raw records like the real ones: all at the mean, or else spread about it."""
    rng, count = np.random.default_rng(0), _RECORDS if varied else 1
    batch = dict.fromkeys(encoding.columns, np.full(count, "a"))
    batch |= dict.fromkeys(encoding.times, np.full(count, "12:00"))
    for name, values in encoding.categories.items():
        batch[name] = rng.choice(values, count)
    for name, scale in encoding.numbers.items():
        batch[name] = scale.mean + varied * rng.normal(size=count) * scale.deviation
    for name, array in encoding.arrays.items():
        # Half of the spread is common to a record, so that pooling keeps some.
        common = rng.normal(size=[count] + [1] * len(array.shape))
        noise = varied * (common + rng.normal(size=[count, *array.shape])) / 2**0.5
        batch[name] = array.scale.mean + noise * array.scale.deviation
        if array.dtype == "uint8":
            batch[name] = np.clip(varied * 127 + 60 * noise, 0, 255)
    used = set(encoding.columns)
    return {name: tf.constant(values) for name, values in batch.items() if name in used}


def inputs_for(
    wired: wiring.Wired, encoding: Encoding, batch: Batch
) -> list[tf.Tensor]:
    return wired.inputs(encoding, [feed.encode(batch) for feed in encoding.feeds])


def with_form(encoding: Encoding, names: Sequence[str], form: str) -> Encoding:
    changed = {name: Input(encoding.inputs[name].columns, form) for name in names}
    return dataclasses.replace(encoding, inputs=encoding.inputs | changed)


def wants_raw(
    name: str, wired: wiring.Wired, flow: dataflow.Dataflow, encoding: Encoding
) -> bool:
    """Whether that input should get its numbers as they are.

    It should if it treats them as ids, or if it does sums of its own on them, unless
    our scaling brings what its first weights see clearly nearer to a mean of 0 and a
    deviation of 1.
    """
    place = list(encoding.inputs).index(name)
    before = dataflow.fed_by([flow.inputs[place]]).intersection(flow.ops) - flow.learned
    if _takes_integers(wired, place, before) or any(
        op.type in _NEED_RAW for op in before
    ):
        return True
    if not any(op.type in _MAY_SCALE for op in before):
        return False
    seen = [
        tensor
        for op in flow.ops
        if op in before
        for tensor in op.outputs
        if (tensor.dtype.is_floating or tensor.dtype.is_integer)
        and flow.learned.intersection(tensor.consumers())
    ]
    compute, batch = flow.part(seen), made_up(encoding, varied=True)

    def distances(form: str) -> np.ndarray:
        inputs = inputs_for(wired, with_form(encoding, [name], form), batch)
        return np.concatenate([[], *map(_distances, compute(inputs))])

    losses = distances("raw") - distances("standard")
    losses = losses[np.abs(losses) > 1e-3]  # The rest come from other columns.
    return bool(losses.size and losses.mean() < 0.2)


def scales_first(
    name: str, wired: wiring.Wired, flow: dataflow.Dataflow, encoding: Encoding
) -> bool:
    """Whether the first layer scales an array, or takes it as ids."""
    first = networks.layers(wired.network)[0]
    scales = isinstance(first, keras.layers.Normalization | keras.layers.Rescaling)
    before = dataflow.fed_by(flow.inputs).intersection(flow.ops) - flow.learned
    return bool(encoding.arrays) and (scales or _takes_integers(wired, 0, before))


def predicts_in_own_unit(outputs: np.ndarray, scale: Scale) -> bool:
    """Whether first outputs are like the raw label, as a trained network's are."""
    outputs = outputs.reshape(len(outputs), *np.shape(scale.mean) or [-1])
    raw = _distances((outputs - scale.mean) / scale.deviation).mean()
    return raw < min(_distances(outputs).mean() - 0.5, 2)


def output_range(forward: Detached, inputs: list[tf.Tensor]) -> Range:
    """Tries random weights, since the first ones may give small values by chance."""
    first = [(variable, variable.numpy()) for variable in forward.traced.variables]
    rng, outputs = np.random.default_rng(0), []
    try:
        for _ in range(_DRAWS):
            for variable, value in (pair for pair in first if pair[0].trainable):
                deviation = 3 / math.prod(value.shape[:-1]) ** 0.5
                noise = rng.standard_normal(value.shape, np.float32) * deviation
                variable.assign((value + noise).astype(value.dtype))
            output = np.asarray(forward.traced(inputs), np.float32)
            outputs += [row for row in output if np.isfinite(row).all()]
            if outputs and _range(np.stack(outputs)) == Range.ANY:
                break
    finally:
        for variable, value in first:
            variable.assign(value)
    return _range(np.stack(outputs)) if outputs else Range.ANY


def _range(outputs: np.ndarray) -> Range:
    lowest, highest = outputs.min(), outputs.max()
    if lowest == highest:  # Nothing is known.
        return Range.ANY
    if lowest >= 0 and highest <= 1.001:
        adds_up = np.allclose(outputs.sum(-1), 1, atol=0.01)
        return Range.PROBABILITIES if adds_up else Range.UNIT
    return Range.LIMITED if lowest >= 0 or max(-lowest, highest) <= 1 else Range.ANY


def _takes_integers(wired: wiring.Wired, place: int, before: dataflow.Ops) -> bool:
    return not wired.specs[place].dtype.is_floating or any(
        op.type == "Cast"
        and op.inputs[0].dtype.is_floating
        and op.outputs[0].dtype.is_integer
        for op in before
    )


def _distances(values: Any) -> np.ndarray:
    """Each element's, from a mean of 0 and a deviation of 1, on a logarithmic scale."""
    values = np.atleast_1d(np.asarray(values, np.float64))
    deviation = np.maximum(values.std(0), 1e-6)
    each = np.abs(np.log(deviation)) + np.log1p(np.abs(values.mean(0)) / deviation)
    return np.nan_to_num(each, nan=100).ravel()
