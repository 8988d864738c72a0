"""Tells whether a network gives logits or probabilities, by running it."""

import enum
import math

import numpy as np
import tensorflow as tf

from tffrun.modeling import detached
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.values import Batch

_RECORDS, _MOST_VALUES = 32, 1 << 18
_DRAWS = 24


class Range(enum.IntEnum):
    """The values that a network can give, from the narrowest to the widest."""

    PROBABILITIES = enum.auto()  # From 0 to 1, and each row adds up to 1.
    UNIT = enum.auto()
    LIMITED = enum.auto()  # Never below 0, or from -1 to 1.
    ANY = enum.auto()


_KNOWN = {"Softmax": Range.PROBABILITIES, "Sigmoid": Range.UNIT}


def made_up(encoding: Encoding, *, varied: bool) -> Batch:
    """Raw records like the real ones: all at the mean, or else spread about it."""
    size = sum(math.prod(array.shape) for array in encoding.arrays.values())
    count = min(_RECORDS, 2 + _MOST_VALUES // (size + 1)) if varied else 1
    rng = np.random.default_rng(0)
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


def output_range(forward: Detached, inputs: list[tf.Tensor]) -> Range:
    """Tries random weights, since the first ones may give small values by chance."""
    last = forward.traced.outputs[0].op
    while last.type in ("Identity", "Cast"):
        last = last.inputs[0].op
    if last.type in _KNOWN:
        return _KNOWN[last.type]
    first = [(variable, variable.numpy()) for variable in forward.traced.variables]
    trainable = set(map(detached.key, forward.network.trainable))
    drawn = [pair for pair in first if detached.key(pair[0]) in trainable]
    rng, outputs = np.random.default_rng(0), []
    try:
        for _ in range(_DRAWS):
            for variable, value in drawn:
                deviation = 3 / math.prod(value.shape[:-1]) ** 0.5
                noise = np.resize(rng.standard_normal(10_007, np.float32), value.shape)
                variable.assign((value + noise * deviation).astype(value.dtype))
            output = np.asarray(forward.traced(inputs), np.float32)
            outputs += [row for row in output if np.isfinite(row).all()]
            if outputs and np.ptp(outputs) and _range(np.stack(outputs)) == Range.ANY:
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
