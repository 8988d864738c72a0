"""Chooses which inputs and labels are standardised, and says so.

A built-in model gets standardised numbers, and the user's own gets them as they are.
--scaling overrides both. Ids are never scaled.
"""

import dataclasses
import logging

import numpy as np

from tffrun.modeling import loading, losses
from tffrun.modeling.encoding import Encoding, Input
from tffrun.modeling.networks import Network
from tffrun.modeling.options import ModelOptions
from tffrun.modeling.outputs import Range
from tffrun.modeling.values import Scale
from tffrun.records.records import listing

_log = logging.getLogger(__name__)

_HUGE_RATIO = 100


def chosen(network: Network, encoding: Encoding, options: ModelOptions) -> Encoding:
    """Takes an encoding in which each input has its columns."""
    is_subclassed = network.inputs is None and not isinstance(
        network.model, network.keras.Sequential
    )

    def settled(input_: Input) -> Input:
        if not (columns := _numeric(input_, encoding)):
            return input_
        array = encoding.arrays.get(columns[0])
        are_ids = "int" in str(input_.dtype) or bool(array and array.ids)
        if not (input_.form == "raw" or are_ids or is_raw(columns[0], options)):
            return input_
        dtype = input_.dtype
        if is_subclassed and options.as_in_fit:
            is_whole = set(input_.columns).issubset(encoding.whole)
            own = str(encoding.schema[columns[0]].dtype) if array else "float"
            dtype = "int64" if is_whole else own if "int" in own else "float32"
        return Input(input_.columns, "raw", dtype)

    inputs = {name: settled(each) for name, each in encoding.inputs.items()}
    return dataclasses.replace(encoding, inputs=inputs)


def by_first_layer(network: Network, encoding: Encoding, takes_ids: bool) -> Encoding:
    """Leaves an array raw if the network starts by scaling it, or takes it as ids."""
    first, layers = network.model, network.keras.layers
    while isinstance(first, network.keras.Model):
        first = next(x for x in first.layers if not isinstance(x, layers.InputLayer))
    scales = isinstance(first, layers.Normalization | layers.Rescaling)
    if not (encoding.arrays and (scales or takes_ids)):
        return encoding
    inputs = {n: Input(each.columns, "raw") for n, each in encoding.inputs.items()}
    return dataclasses.replace(encoding, inputs=inputs)


def of_label(
    encoding: Encoding, loss: losses.Choice | None, options: ModelOptions
) -> Encoding:
    target = encoding.target
    if not target.label_scale or options.scales_by_first_layer:
        return encoding
    can_be = losses.standardises_label(loss, Range[encoding.gives[0]])
    if can_be and not is_raw(target.label, options):
        return encoding
    target = dataclasses.replace(target, label_scale=Scale(0.0, 1.0))
    return dataclasses.replace(encoding, target=target)


def say(encoding: Encoding, options: ModelOptions) -> None:
    for input_ in encoding.inputs.values():
        if not (columns := _numeric(input_, encoding)):
            continue
        how, array = "standardised", encoding.arrays.get(columns[0])
        if input_.form == "raw":
            how = "as they are"
        elif array and array.dtype == "uint8":
            how = "divided by 255"
        elif array and array.shape[1:] and np.ndim(array.scale.mean):
            end = "last" if np.ndim(array.scale.mean) == 1 else "first"
            how += f" for each channel, along the {end} axis"
        _log.info(
            "The model gets the values of %s %s.%s",
            listing(columns, 3),
            how,
            " --scaling overrides that." if options.scaling == "auto" else "",
        )
        if input_.columns[1:] and not loading.is_built_in(options.model):
            _log.info(
                "Its columns are in this order, which --feature_columns sets: %s.",
                listing(input_.columns),
            )
        if input_.form == "raw" and "int" not in str(input_.dtype):
            _point_out_scales(columns, encoding)


def _point_out_scales(columns: list[str], encoding: Encoding) -> None:
    sizes: dict[str, float] = {}
    for name in columns:
        scale = encoding.numbers.get(name) or encoding.arrays[name].scale
        each = np.ravel(np.hypot(scale.mean, scale.deviation)).tolist()
        places = [f"[{place}]" for place in range(len(each))] if each[1:] else [""]
        sizes |= {f"{name!r}{at}": size for at, size in zip(places, each, strict=True)}
    small, large = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[large] > _HUGE_RATIO * sizes[small]:
        _log.warning(
            "The values of %s are around %.3g, and those of %s around %.3g. Unless the "
            "model scales them itself, give --scaling=standard.",
            *(large, sizes[large], small, sizes[small]),
        )


def _numeric(input_: Input, encoding: Encoding) -> list[str]:
    if input_.form not in ("standard", "raw"):
        return []
    return [n for n in input_.columns if n in encoding.numbers or n in encoding.arrays]


def is_raw(column: str, options: ModelOptions) -> bool:
    """Whether the flags leave a column's numbers as they are."""
    if options.scaling != "auto":
        return options.scaling == "raw"
    if loading.is_built_in(options.model):
        return False
    return options.as_in_fit or column in options.raw_columns
