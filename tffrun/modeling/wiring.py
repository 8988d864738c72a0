"""Matches a network's inputs with columns, and calls it on them."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.modeling import feeds, ops
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import TABLE, Encoding, Input
from tffrun.modeling.feeds import Shape
from tffrun.modeling.networks import Network
from tffrun.modeling.values import Batch, Scale
from tffrun.records.options import Schema
from tffrun.records.records import column_name, listing

_log = logging.getLogger(__name__)

_UNNAMED = re.compile(r"input_\d+|(input_layer|keras_tensor)(_\d+)?")


@dataclasses.dataclass(frozen=True)
class Wired:
    """A network as a function of a list of inputs.

    Attributes:
        specs: Of the inputs, in the encoding's order.
        structure: How the network wants them nested.
        label_columns: These give the order of several outputs.
        heads: The shape of each output by its name, once the network has been called.
    """

    network: Network
    specs: list[tf.TensorSpec]
    structure: Any
    label_columns: list[str]
    heads: dict[str, Shape] = dataclasses.field(default_factory=dict)

    def inputs(self, encoding: Encoding, compact: Sequence[Any]) -> list[Any]:
        """Takes the `x` of an encoded batch."""
        if encoding.preprocess:
            return tf.nest.flatten(compact)
        return list(map(_adapted, self.specs, encoding.feeds, compact))

    def inputs_for(self, encoding: Encoding, raw: Batch) -> list[tf.Tensor]:
        return self.inputs(encoding, [feed.encode(raw) for feed in encoding.feeds])

    def nested(self, inputs: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self.structure, list(inputs))

    def outputs(self, inputs: Sequence[Any], training: bool | None) -> Any:
        """Returns them as the network nests them."""
        # Keras 2 converts a layer's Python `if` and `for` only for a converted caller.
        call = _call
        if training is not None and self.network.version == 2:
            call = tf.autograph.to_graph(_call, recursive=False)
        return call(self.network.model, self.nested(inputs), training)

    def joined(self, outputs: Any) -> Any:
        """Returns one tensor, with the outputs side by side in the labels' order."""
        named = self._named(outputs)
        self.heads.update({name: tuple(x.shape[1:]) for name, x in named.items()})
        if len(named) == 1:
            return named.popitem()[1]
        return ops.joined([ops.cast(_flattened(x), "float32") for x in named.values()])

    def by_output(self, label: tf.Tensor, outputs: Any, schema: Schema) -> Any:
        """Gives each of several outputs its part of the label, or else all of it."""
        flat, columns = tf.nest.flatten(outputs), self.label_columns
        if len(flat) == 1:
            return label
        if not columns[1:]:
            return tf.nest.map_structure(lambda _: label, outputs)
        if len(flat) != len(columns):
            raise errors.Error(
                f"The model has {len(flat)} outputs, and --label_columns names "
                f"{len(columns)}. It needs one output, or one for each."
            )
        shapes = [schema[name].shape for name in columns]
        parts = tf.split(label, [math.prod(shape) for shape in shapes], 1)
        heads = zip(self._named(outputs).values(), parts, shapes, strict=True)
        given = {id(x): tf.reshape(part, [-1, *shape]) for x, part, shape in heads}
        return tf.nest.map_structure(lambda x: given[id(x)], outputs)

    def traced(self, *, training: bool) -> Detached:
        return Detached.of(
            self.network, lambda x: self.joined(self.outputs(x, training)), self.specs
        )

    def _named(self, outputs: Any) -> dict[str, Any]:
        flat = tf.nest.flatten(outputs)
        names = getattr(self.network.model, "output_names", None) or ()
        names = sorted(outputs) if isinstance(outputs, Mapping) else names
        by_name = dict(zip(map(column_name, names), flat, strict=False))
        if len(by_name) == len(flat) and sorted(by_name) == sorted(self.label_columns):
            return {name: by_name[name] for name in self.label_columns}
        if len(flat) == len(self.label_columns):
            return dict(zip(self.label_columns, flat, strict=True))
        return {str(place): each for place, each in enumerate(flat)}


def _call(model: Any, inputs: Any, training: bool | None) -> Any:
    return model(inputs, training=training)


def _flattened(x: Any) -> Any:
    if len(x.shape) == 2:
        return x
    return ops.of(x).reshape(x, [-1, math.prod(x.shape[1:])])


def _adapted(spec: tf.TensorSpec, feed: feeds.Feed, compact: Any) -> Any:
    """Returns what a feed gives, in the type and shape that the network declares."""
    x = ops.cast(feed.expand(compact), spec.dtype.name)
    if tuple(x.shape[1:]) != tuple(spec.shape[1:]):
        x = ops.of(x).reshape(x, [-1, *spec.shape[1:]])
    return x


def with_preprocessor(network: Network, encoding: Encoding) -> Encoding:
    """Adds a KerasHub task's preprocessor, which `fit` applies before the model."""
    is_task = any(k.__name__ == "PipelineModel" for k in type(network.model).__mro__)
    preprocess = network.model.preprocessor if is_task else None
    return dataclasses.replace(encoding, preprocess=preprocess)


def assign(network: Network, encoding: Encoding, where: str) -> Encoding:
    """Decides which columns each of its inputs gets, and says what is unused."""
    offered = encoding.as_offered()
    if encoding.preprocess or _starts_with_text(network):
        texts = [c for c in _candidates(offered) if encoding.schema[c].kind == "text"]
        if len(found := texts or list(encoding.arrays)) != 1:
            raise errors.Error(
                f"{where} takes one text or image, and the features are "
                f"{listing(_candidates(offered))}. Name one in --feature_columns."
            )
        only = Input(found, "text", "string") if texts else Input(found, "raw")
        encoding = dataclasses.replace(encoding, inputs={found[0]: only})
    elif network.inputs is not None:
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


def connect(network: Network, encoding: Encoding, where: str) -> Wired:
    """Takes an encoding whose inputs `assign` has chosen, now or in an earlier run."""
    if encoding.preprocess:
        raw = dict.fromkeys(encoding.columns, encoding.blank(encoding.columns[0]))
        made = encoding.feeds[0].encode(raw)
        structure = dict.fromkeys(made, 0) if isinstance(made, Mapping) else 0
        specs = [
            tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in tf.nest.flatten(made)
        ]
    elif network.inputs is None:
        structure = dict.fromkeys(encoding.inputs, 0) if len(encoding.inputs) > 1 else 0
        specs = []
        for each, feed in zip(encoding.inputs.values(), encoding.feeds, strict=True):
            usual = "int32" if isinstance(feed, feeds.Tokens) else "float32"
            specs.append(tf.TensorSpec([None, *feed.shape], each.dtype or usual))
        if network.version == 2 and isinstance(network.model, network.keras.Sequential):
            network.model(network.keras.Input(type_spec=specs[0]))
    elif len(ports := _ports(network)) == len(encoding.feeds):
        structure = tf.nest.map_structure(lambda _: 0, network.inputs)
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


def in_floats(encoding: Encoding) -> Encoding:
    inputs = {
        name: Input(each.columns, "raw", "float32") if each.form == "raw" else each
        for name, each in encoding.inputs.items()
    }
    return dataclasses.replace(encoding, inputs=inputs)


def _starts_with_text(network: Network) -> bool:
    keras, model = network.keras, network.model
    is_open = network.inputs is None and isinstance(model, keras.Sequential)
    return is_open and isinstance(model.layers[0], keras.layers.TextVectorization)


def _candidates(encoding: Encoding) -> list[str]:
    return [*encoding.columns, *encoding.left_out]


def _ports(network: Network) -> dict[str, tf.TensorSpec]:
    inputs, flat = network.inputs, tf.nest.flatten(network.inputs)
    names = [each.name for each in flat]
    if isinstance(inputs, Mapping) and len(inputs) == len(flat):
        names = sorted(inputs)
    elif all(map(_UNNAMED.fullmatch, names)):  # Keras numbers them across the process.
        names = [f"input_{place}" for place in range(1, len(names) + 1)]
    return {
        n: tf.TensorSpec(x.shape, x.dtype) for n, x in zip(names, flat, strict=True)
    }


def refuse_client_input(
    encoding: Encoding, client_column: str | None, where: str
) -> None:
    """Refuses an input named after --client_column, which would get other columns."""
    for name in encoding.inputs:
        if client_column and column_name(name) == column_name(client_column):
            raise errors.Error(
                f"{where} takes {name!r}, which is --client_column and so no feature. "
                "Copy that column under another name, and give that to --client_column."
            )


def some_inputs(encoding: Encoding) -> dict[str, Input]:
    if not encoding.inputs:
        raise errors.Error(
            " ".join(["No feature is left.", *encoding.left_out.values()])
        )
    return encoding.inputs


def _assigned(ports: Mapping[str, Any], encoding: Encoding, where: str) -> Encoding:
    """An input gets the column of its name. One without such a column gets the rest."""
    columns = _candidates(encoding)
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
        taken = [column for each in rest for column in each.columns]
        is_one_value = len(taken) == 1 and taken[0] not in encoding.arrays
        is_general = others[0] == TABLE or _UNNAMED.fullmatch(others[0])
        is_misnamed = named and is_one_value and not is_general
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
    inputs = {
        name: dataclasses.replace(inputs[name], dtype=port.dtype.name)
        for name, port in ports.items()
    }
    return dataclasses.replace(encoding, inputs=inputs)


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
