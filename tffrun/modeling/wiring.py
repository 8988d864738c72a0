"""Matches a network's inputs with columns, and its outputs with the label."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.modeling import feeds
from tffrun.modeling.encoding import TABLE, Encoding, Input, Target
from tffrun.modeling.feeds import Shape
from tffrun.modeling.values import Scale
from tffrun.records.records import column_name, listing

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Wired:
    """A network as a function from a list of inputs to one output.

    Attributes:
        specs: Of the inputs, in the encoding's order.
        structure: How the network wants them nested.
        label_columns: These give the order of several outputs.
    """

    network: keras.Model
    specs: list[tf.TensorSpec]
    structure: Any
    label_columns: list[str]

    def __call__(self, inputs: Sequence[Any], training: bool | None = None) -> Any:
        nested = tf.nest.pack_sequence_as(self.structure, list(inputs))
        given = _converted(self.network, nested, training)
        outputs = tf.nest.flatten(given)
        if len(outputs) == 1:
            return outputs[0]
        if len(outputs) != len(self.label_columns):
            raise errors.Error(
                f"The model has {len(outputs)} outputs. It needs one, or one for each "
                "of --label_columns."
            )
        names = sorted(given) if isinstance(given, dict) else self.network.output_names
        names = list(map(column_name, names or ()))
        if sorted(names) == sorted(self.label_columns):
            outputs = [outputs[names.index(name)] for name in self.label_columns]
        return tf.concat(outputs, -1)

    def inputs(self, encoding: Encoding, compact: Sequence[Any]) -> list[Any]:
        """From the `x` of an encoded batch."""
        return list(map(adapted, self.specs, encoding.feeds, compact))


def _call(network: keras.Model, inputs: Any, training: bool | None) -> Any:
    return network(inputs, training=training)


def _converted(network: keras.Model, inputs: Any, training: bool | None) -> Any:
    """Keras converts a layer's Python `if` and `for` only for a converted caller."""
    call = _call if training is None else tf.autograph.to_graph(_call, recursive=False)
    return call(network, inputs, training)


def adapted(spec: tf.TensorSpec, feed: feeds.Feed, compact: Any) -> Any:
    """What a feed gives, in the type and shape that the network declares."""
    x = feed.expand(compact)
    if x.dtype != spec.dtype:
        x = tf.cast(x, spec.dtype)
    if x.shape[1:] != spec.shape[1:]:
        x = tf.reshape(x, [-1, *spec.shape[1:]])
    return x


def assign(network: keras.Model, encoding: Encoding, where: str) -> Encoding:
    """Decides which columns each of its inputs gets, and says what is unused."""
    offered = encoding.as_offered()
    if network.inputs:
        encoding = _assigned(_ports(network), offered, where)
    else:  # It is subclassed, or Sequential without an `Input`.
        inputs = dict(sorted(some_inputs(offered).items()))
        encoding = dataclasses.replace(encoding, inputs=inputs)
    used = set(encoding.columns)
    left_out = {n: why for n, why in encoding.left_out.items() if n not in used}
    for message in left_out.values():
        _log.warning("%s", message)
    if unused := sorted(set(offered.columns) - used):
        _log.warning("Left out %s, which no input of the model names.", listing(unused))
        left_out |= dict.fromkeys(unused, "No input of the model names it.")
    return dataclasses.replace(encoding, left_out=left_out)


def connect(network: keras.Model, encoding: Encoding, where: str) -> Wired:
    """Takes an encoding whose inputs `assign` has chosen, now or in an earlier run."""
    if not network.inputs:
        structure = dict.fromkeys(encoding.inputs, 0) if len(encoding.inputs) > 1 else 0
        specs = [
            tf.TensorSpec(
                [None, *f.shape], "int32" if isinstance(f, feeds.Tokens) else "float32"
            )
            for f in encoding.feeds
        ]
    elif len(ports := _ports(network)) == len(encoding.feeds):
        structure = tf.nest.map_structure(lambda _: 0, network.input)
        specs = [
            tf.TensorSpec([None, *_fitting(name, port, feed, where)], port.dtype)
            for (name, port), feed in zip(ports.items(), encoding.feeds, strict=True)
        ]
    else:
        raise errors.Error(
            f"{where} has the inputs {listing(ports)}, but the run's network had "
            f"{listing(encoding.inputs)}."
        )
    return Wired(network, specs, structure, encoding.target.label_columns)


def _ports(network: keras.Model) -> dict[str, Any]:
    keys = sorted(network.input) if isinstance(network.input, dict) else []
    names = keys if len(keys) == len(network.inputs) else network.input_names
    # Keras numbers unnamed inputs by how many the process has made.
    if all(re.fullmatch(r"input_\d+", name) for name in names) and not keys:
        names = [f"input_{place}" for place in range(1, len(names) + 1)]
    return dict(zip(names, network.inputs, strict=True))


def refuse_client_input(
    encoding: Encoding, client_column: str | None, where: str
) -> None:
    """Such an input would get other columns, as that one is no feature."""
    for name in encoding.inputs:
        if client_column and column_name(name) == column_name(client_column):
            raise errors.Error(
                f"{where} takes {name!r}, which is --client_column and so no feature. "
                "Copy that column under another name, and give that to --client_column."
            )


def fit_target(target: Target, gives: tf.TensorShape, where: str) -> Target:
    """The target with a class for each output, if whole labels leave some unused."""
    shape, steps = tuple(gives[1:]), tuple(target.label_shape)
    if target.task in ("regression", "tags"):
        if None not in shape and math.prod(shape) == target.outputs:
            return target
        needed, each = steps or (1,), "number or tag in the label"
    else:
        classes = target.classes or []
        if shape == (*steps, len(classes)):
            return target
        if len(classes) == 2 and shape in ((*steps, 1), steps):
            return target
        if (
            shape
            and shape[:-1] == steps
            and (wider := _widened(target, shape[-1] or 0))
        ):
            return wider
        needed = (*steps, len(classes))
        each = "class in the training and held-out records" + " at each step" * bool(
            steps
        )
    remedy = "Change the last layer, or check --label_column and --task."
    are_numbers = target.task == "classification" and not isinstance(
        (target.classes or [])[0], str
    )
    if are_numbers and None not in shape and math.prod(shape) == math.prod(steps):
        remedy = "If the labels are amounts and not classes, give --task=regression."
    raise errors.Error(
        f"{where} gives shape {shape}, but the labels need {needed}: an output for "
        f"each {each}. {remedy}"
    )


def _widened(target: Target, outputs: int) -> Target | None:
    classes = target.classes or []
    if outputs < len(classes) or target.one_hot:
        return None
    if target.task == "next_token":
        return dataclasses.replace(
            target, classes=classes + [""] * (outputs - len(classes))
        )
    if not all(isinstance(label, int) and 0 <= label < outputs for label in classes):
        return None
    _log.warning(
        "The model has %d outputs and the labels %d values, so each label is taken as "
        "the number of its output.",
        outputs,
        len(classes),
    )
    known = dict(zip(classes, target.class_counts or (), strict=False))
    counts = [known.get(label, 0) for label in range(outputs)]
    return dataclasses.replace(
        target, classes=list(range(outputs)), class_counts=counts
    )


def some_inputs(encoding: Encoding) -> dict[str, Input]:
    if not encoding.inputs:
        raise errors.Error(
            " ".join(["No feature is left.", *encoding.left_out.values()])
        )
    return encoding.inputs


def _assigned(ports: Mapping[str, Any], encoding: Encoding, where: str) -> Encoding:
    """An input gets the column of its name. One without such a column gets the rest."""
    columns = [*encoding.columns, *encoding.left_out]
    named = {p: column_name(p) for p in ports if column_name(p) in columns}
    if len(ports) == 1:
        ((name, port),) = ports.items()
        texts = [c for c in columns if encoding.schema[c].kind != "number"]
        if port.dtype == tf.string and not named and len(texts) == 1:
            named = {name: texts[0]}
        elif port.dtype != tf.string and _fits_all(port, encoding):
            named = {}
    inputs = {}
    for name, column in named.items():
        form = _form(ports[name], column, encoding, where)
        inputs[name] = Input([column], form)
        if column in encoding.left_out and form != "text":  # The model asks for the id.
            numbers = encoding.numbers | {column: Scale(0.0, 1.0)}
            encoding = dataclasses.replace(encoding, numbers=numbers)
    if others := [name for name in ports if name not in named]:
        rest = [
            Input(left)
            for each in some_inputs(encoding).values()
            if (left := [c for c in each.columns if c not in named.values()])
        ]
        if len(others) > 1 or len(rest) > 1:  # The shapes of `input_shape`, by name.
            rest = [encoding.inputs[n] for n in others if n in encoding.inputs]
        is_one_value = (
            len(rest) == 1
            and len(rest[0].columns) == 1
            and rest[0].columns[0] not in encoding.arrays
        )
        is_misnamed = (
            named
            and is_one_value
            and not re.fullmatch(rf"input_\d+|{TABLE}", others[0])
        )
        takes_text = any(ports[name].dtype == tf.string for name in others)
        if len(rest) != len(others) or takes_text or is_misnamed:
            raise errors.Error(
                f"{where} has the inputs {listing(ports)}, and the features are "
                f"{listing(columns)}. Name each input after its column; one input may "
                "take all the other single values, but for --client_column, which is "
                "no feature. See also --ignore_columns."
            )
        inputs |= dict(zip(others, rest, strict=True))
        if named and others[0] not in encoding.inputs:
            _log.warning("The input %r gets %s.", others[0], listing(rest[0].columns))
    return dataclasses.replace(encoding, inputs={name: inputs[name] for name in ports})


def _fits_all(port: Any, encoding: Encoding) -> bool:
    shape = encoding.input_shape
    return isinstance(shape, tuple) and _can_reshape(shape, tuple(port.shape[1:]))


def _form(port: Any, column: str, encoding: Encoding, where: str) -> str:
    is_text = encoding.schema[column].kind != "number"
    if port.dtype == tf.string:
        if not is_text:
            raise errors.Error(
                f"{where} takes {column!r} as text, but it holds numbers. Name it in "
                "--text_columns."
            )
        return "text"
    if column in encoding.left_out:
        if is_text:
            raise errors.Error(f"{where} takes {column!r}. {encoding.left_out[column]}")
        return "raw"
    is_one_value = port.shape[1:].num_elements() == 1
    return "index" if column in encoding.categories and is_one_value else "standard"


def _fitting(name: str, port: Any, feed: feeds.Feed, where: str) -> Shape:
    takes = tuple(port.shape[1:])
    if not _can_reshape(feed.shape, takes):
        hint = " See --sequence_length." if isinstance(feed, feeds.Tokens) else ""
        raise errors.Error(
            f"{where} takes shape {takes} as {name!r}, but an encoded record has shape "
            f"{feed.shape}.{hint}"
        )
    return (*feed.shape, 1)[: len(takes)] if None in takes else takes


def _can_reshape(shape: Shape, takes: Shape) -> bool:
    """Flattening and unit axes are safe. Other reshapes would scramble an image."""
    if None in takes:
        return any(map(tf.TensorShape(takes).is_compatible_with, [shape, (*shape, 1)]))
    ours, theirs = ([n for n in each if n != 1] for each in (shape, takes))
    flat = len(ours) == 1 or len(theirs) == 1
    return ours == theirs or (flat and math.prod(ours) == math.prod(theirs))
