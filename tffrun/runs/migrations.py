"""Opens what earlier releases stored. No other file knows an older format.

A run's files are brought to format 6 in memory when they are read, and are written as
that when the run goes on. What those releases did differently becomes `Choices`.

| Format | What it added |
|---|---|
| 2 | Sampled surveys, and one log of metrics for all checkpoints |
| 3 | Dates, text, several inputs, and encoding.json from the first round on |
| 4 | The choices, the schema, the wiring, and frozen weights in a file of their own |
| 5 | Keras 3, the model's own loss, digests of the user's code, and clients' states |
| 6 | The ledger of a private run, whose epsilon covers its encoding |
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun.records.options import Column
from tffrun.records.records import digest
from tffrun.records.sources import ClientSource, Split, SplitById
from tffrun.records.statistics import Question, Statistics
from tffrun.runs.choices import Choices
from tffrun.runs.seeds import Draw

Json = dict[str, Any]

_IN_FORMAT_5: Json = {"covers_encoding": False}
_IN_FORMAT_4: Json = _IN_FORMAT_5 | {
    "keras": 2,
    "as_in_fit": False,
    "guards_statistics": False,
}
_LEAVES_OF_TFFS_PRIVATE_AGGREGATOR = 7
_IN_FORMAT_3 = Choices(
    **_IN_FORMAT_4,
    split="by_route",
    finds_layout=False,
    keeps_pixels=False,
    booleans=("false", "true"),
    latest_year=2068,
    no_label=(),
    finds_weights=False,
    scales_channels=False,
    refuses_new_labels=False,
    starts_at_zero=False,
    clips_by_default=False,
)
_BEFORE_FORMAT_3 = dataclasses.replace(
    _IN_FORMAT_3,
    finds_dates=False,
    trusts_types=False,
    finds_text=False,
    drops_ids=False,
    most_classes=1000,
    scales_by_first_layer=True,
)
# Keras 2.14 had no such settings, so the digests that runs have stored leave them out.
_LATER_DEFAULTS = [
    ("optional", False),
    ("rng_type", "stateful"),
    ("softmax_robust_masking", False),
]


def run_record(content: Json) -> Json:
    """Migrates a run's settings.json."""
    if content["settings"].get("dp_noise_multiplier"):
        content = content | {"settings": {"dp_unit": "client"} | content["settings"]}
    if (version := content["format_version"]) >= 4:
        return _with_todays_choices(content)
    settings = dict(content["settings"])
    if version == 1:  # It read all records.
        settings.setdefault("survey_clients", 0)
    choices = _IN_FORMAT_3
    if settings.pop("predates_format_3", version < 3):
        is_private = bool(settings.get("dp_noise_multiplier"))
        choices = dataclasses.replace(
            _BEFORE_FORMAT_3, averages_statistics=not is_private
        )
    return content | {
        "settings": settings,
        "choices": vars(choices),
        "is_migrated": True,
    }


def search_record(content: Json) -> Json:
    """Migrates a search.json, whose later trials must train as its first ones did."""
    if (version := content["format_version"]) >= 4:
        return _with_todays_choices(content)
    content = content | ({"survey_clients": 0} if version == 1 else {})
    # Runs got their format 3 after searches did, and this field came with it.
    is_older = content.pop("predates_format_3", True)
    choices = _BEFORE_FORMAT_3 if is_older else _IN_FORMAT_3
    return content | {"choices": vars(choices), "is_migrated": True}


def _with_todays_choices(content: Json) -> Json:
    if content["format_version"] > 5:
        return content
    if content["format_version"] == 5:
        return content | {"choices": content["choices"] | _IN_FORMAT_5}
    choices = content["choices"] | _IN_FORMAT_4
    choices["scales_by_first_layer"] = not choices.pop("probes_scaling")
    return content | {"choices": choices}


def trial_choices(choices: Choices, search: Path) -> Choices:
    """Has a search's later trials leave raw the columns that its earlier ones did.

    Before format 5, each trial found that out by probing its model.
    """
    if choices.as_in_fit:
        return choices
    raw = set()
    for file in (search / "trials").glob("[0-9]*/**/encoding.json"):
        trial = json.loads(file.read_bytes())
        inputs = (trial.get("inputs") or {}).values()
        raw |= {n for each in inputs if each["form"] == "raw" for n in each["columns"]}
        if trial["label_scale"] == {"mean": 0.0, "deviation": 1.0}:
            raw.add(trial["label"])
    return dataclasses.replace(choices, raw_columns=sorted(raw))


def is_same_data(stored: str, now: str, *, is_migrated: bool) -> bool:
    """Compares digests of data, as far as they can be compared.

    Those of large data and of sites, which have a prefix, were made in other ways
    before format 4. `have_moved` is then what notices a change.
    """
    return stored == now or (is_migrated and now.startswith(("sampled:", "sites:")))


def have_moved(encoding: Json, ask: Callable[[Question], Statistics]) -> bool:
    """Whether the training records now have other means or classes than were stored."""
    means = {name: scale["mean"] for name, scale in encoding["numbers"].items()}
    means |= {
        n: a["scale"]["mean"]
        for n, a in encoding["arrays"].items()
        if a["dtype"] != "uint8"
    }
    label = encoding["label"]
    offered = {name for names in encoding["offered"].values() for name in names}
    means = {name: mean for name, mean in means.items() if name in offered}
    if encoding.get("label_mean") is not None:
        means[label] = encoding["label_mean"]
    is_counted = encoding["task"] == "classification" and encoding.get("class_counts")
    is_counted = is_counted and not (encoding["one_hot"] or encoding["label_shape"])
    categories = {
        n: known
        for n, known in encoding["categories"].items()
        if known and n in offered
    }
    counted = [*categories, *([label] if is_counted else [])]
    found = ask(Question(list(means), counted, label=label, label_form="classes"))
    for name, mean in means.items():
        moments = found.summaries[name].moments[0]
        moments = moments if np.ndim(mean) else moments.pooled()
        is_same = np.allclose(
            moments.mean, mean, 1e-6, 1e-6 * np.max(moments.deviation)
        )
        if not (is_same or found.summaries[name].hidden):
            return True
    if any(found.counts[n].keys().isdisjoint(known) for n, known in categories.items()):
        return True
    if not is_counted or (label in found.summaries and found.summaries[label].hidden):
        return False
    counts = [found.counts[label].get(each, 0) for each in encoding["classes"]]
    return bool(counts != encoding["class_counts"])


def encoding(content: Json) -> Json:
    """Migrates an encoding.json. One from before format 3 is then wired anew."""
    if content.get("format_version", 1) >= 4:
        return content
    arrays = content.get("arrays") or {a["name"]: a for a in [content["array"]] if a}
    for array in arrays.values():
        is_pixels = array["scale"] == {"mean": 0.0, "deviation": 255.0}
        array.setdefault("dtype", "uint8" if is_pixels else "float32")
    task = "classification" if content["classes"] else "regression"
    old: Json = {
        "task": task,
        "times": {},
        "texts": {},
        "inputs": {},
        "label_shape": [],
    }
    old |= {"label_columns": [], "one_hot": False} | content | {"arrays": arrays}

    # A nearly unique column was added to `numbers` if an input asked for it by name.
    unscaled = {
        n
        for n, scale in old["numbers"].items()
        if scale == {"mean": 0.0, "deviation": 1.0}
    }
    by_name = (
        n.casefold()
        for n, each in old["inputs"].items()
        if each["columns"] == [n.casefold()]
    )
    ids = unscaled.intersection(by_name)
    offered = {name: [name] for name in sorted([*arrays, *old["texts"]])}
    if table := [
        n for n in [*old["numbers"], *old["categories"], *old["times"]] if n not in ids
    ]:
        offered["table_" if "table" in offered else "table"] = table
    outputs = len(old["classes"] or ()) or math.prod(old["label_shape"])
    schema = {name: vars(column) for name, column in _columns(old)}
    return old | {"offered": offered, "outputs": outputs, "schema": schema}


def other_outputs(encoding: Json) -> list[int]:
    """Returns the other sizes of last layer for which its network may have been built.

    Whole labels that left outputs unused were stored with a class for each output.
    """
    counts = encoding.get("class_counts") or []
    used = int(np.count_nonzero(counts))
    return (
        [used]
        if encoding.get("format_version", 1) < 4 and 1 < used < len(counts)
        else []
    )


def _columns(old: Json) -> Iterator[tuple[str, Column]]:
    inputs = old["inputs"].values()
    verbatim = [each["columns"][0] for each in inputs if each["form"] == "text"]
    for name in [*old["categories"], *old["texts"], *verbatim]:
        yield name, Column("text")
    for name in old["numbers"]:
        yield name, Column("number")
    for name, time in old["times"].items():
        yield name, Column("time", order=time.get("order"))
    for name, array in old["arrays"].items():
        yield name, Column("number", array["shape"], array["dtype"])
    if not old["label_columns"][1:] and old["task"] != "next_token":
        classes = old["classes"] or [0]
        is_text = isinstance(classes[0], str) and not (
            old["one_hot"] or old["task"] == "tags"
        )
        shape = [*old["label_shape"], *([len(classes)] if old["one_hot"] else [])]
        yield old["label"], Column("text" if is_text else "number", tuple(shape))


def history(archive: Mapping[str, np.ndarray]) -> list[dict[str, float]] | None:
    """Returns the metrics in a checkpoint of format 1, which held all of them."""
    if "metrics" not in archive:
        return None
    names, rows = archive["metric_names"].tolist(), archive["metrics"].tolist()
    return [
        {n: value for n, value in zip(names, row, strict=True) if not math.isnan(value)}
        | {"round": number}
        for number, row in enumerate(rows, 1)
    ]


def learning_state(first: Any, leaves: list[np.ndarray]) -> Any:
    """Packs a checkpoint's leaves as the `first` state of TFF's learning process."""
    import tensorflow as tf

    if len(leaves) > len(tf.nest.flatten(first)):  # Before format 6, in a private run.
        end = len(leaves) - len(tf.nest.flatten(first.finalizer))
        leaves = leaves[: end - _LEAVES_OF_TFFS_PRIVATE_AGGREGATOR] + leaves[end:]
    if len(leaves) == len(tf.nest.flatten(first)):
        return tf.nest.pack_sequence_as(first, leaves)
    # Before format 3, FedProx's state did not have the clients' learning rate.
    stored = tf.nest.pack_sequence_as(first._replace(client_work=()), leaves)
    return stored._replace(client_work=first.client_work)


def network_digest(model: Any, is_file: bool, stored: str) -> str:
    """Returns the digest `model` of a run that began before format 5.

    It covers the layers' settings and a file's weights. Keras 2.14 described two layers
    otherwise, so it is taken in that way if it then is the `stored` one.
    """
    leaves = _leaves(model)
    adapted = {id(w) for layer in leaves if _is_adapted(layer) for w in layer.weights}
    values = zip(model.weights, model.get_weights(), strict=False) if is_file else ()
    first = [value for weight, value in values if id(weight) not in adapted]
    in_layers = {id(weight) for layer in leaves for weight in layer.weights}
    last = [list(w.shape) for w in model.weights if id(w) not in in_layers]
    now, in_2_14 = (
        digest([*first, *(_described(layer, is_2_14) for layer in leaves), *last])
        for is_2_14 in (False, True)
    )
    return stored if stored == in_2_14 else now


def _leaves(model: Any) -> list[Any]:
    inner = (layer for layer in model.layers if type(layer).__name__ != "InputLayer")
    return [
        x for each in inner for x in (_leaves(each) if hasattr(each, "fit") else [each])
    ]


def _is_adapted(layer: Any) -> bool:
    kinds = (kind.__name__ for kind in type(layer).__mro__)
    return "Normalization" in kinds and bool(layer.weights)


def _described(layer: Any, is_2_14: bool) -> list[Any]:
    weights, config = layer.weights, {}
    with contextlib.suppress(NotImplementedError):
        config = layer.get_config()
    config = _config_in_keras_2_14(layer, config) if is_2_14 else config
    if _is_adapted(layer):  # It computes with constants, as if it had been given them.
        mean, variance = (np.asarray(w).tolist() for w in layer.get_weights()[:2])
        weights, config = [], config | {"mean": mean, "variance": variance}
    settings = [
        (key, value)
        for key, value in config.items()
        if isinstance(value, str | int | float)
        and key != "name"
        and (key, value) not in _LATER_DEFAULTS
    ]
    shapes = [list(getattr(weight, "shape", ())) for weight in weights]
    return [type(layer).__name__, shapes, sorted(settings)]


def _config_in_keras_2_14(layer: Any, config: Json) -> Json:
    if type(layer).__name__ == "UnitNormalization":  # Its axis became a list.
        return {key: value for key, value in config.items() if key != "axis"}
    if config.get("function") == "__operators__.add":
        node = layer.inbound_nodes[0]
        right = [*node.call_args, *node.call_kwargs.values()][1]
        if not any(right is each for each in node.keras_inputs):  # As in `x + 1`.
            return config | {"function": "math.add"}
    return config


# Before format 4, each of the three routes held records out by a rule of its own.


def split_at_driver(
    rule: str, fraction: float, seed: int, clients: ClientSource, *, is_sampled: bool
) -> Split:
    """Returns the split that `Choices.split` names. It takes the run's own seed."""
    if rule == Choices.split:
        return SplitById(fraction, Draw.HOLD_OUT.seed(seed))
    if is_sampled:
        places = {client: place for place, client in enumerate(clients.ids, 1)}

        def by_place(client: str, size: int) -> tuple[np.ndarray, np.ndarray]:
            rng = Draw.HOLD_OUT.rng(seed, places[client])
            count = min(math.floor(fraction * size + rng.random()), size - 1)
            is_held_out = rng.permutation(size) < count
            return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

        return _EachClient(by_place)

    rng, owed, parts = Draw.HOLD_OUT.rng(seed), 0.5, {}
    for client, size in zip(clients.ids, clients.read(clients.ids)[1], strict=True):
        owed += fraction * size
        count, owed, order = (
            min(math.floor(owed), size - 1),
            owed % 1,
            rng.permutation(size),
        )
        parts[client] = np.sort(order[count:]), np.sort(order[:count])
    return _EachClient(lambda client, _: parts[client])


def split_at_site(rule: str, fraction: float, seed: int) -> Split:
    """Does the same at a site, which is given `Draw.HOLD_OUT`'s seed."""
    if rule == Choices.split:
        return SplitById(fraction, seed)

    def by_size(_: str, size: int) -> tuple[np.ndarray, np.ndarray]:
        import tensorflow as tf

        with tf.device("CPU:0"):
            draws = tf.random.stateless_uniform([size], [seed, size])
        order = np.argsort(draws, kind="stable")
        count = max(min(round(size * fraction), size - 1), 0)
        return order[count:], order[:count]

    return _EachClient(by_size)


@dataclasses.dataclass(frozen=True)
class _EachClient:
    """`parts` takes an id and a size, and gives the training and the held-out rows."""

    parts: Callable[[str, int], tuple[np.ndarray, np.ndarray]]

    def rows(
        self, ids: Sequence[str], sizes: np.ndarray, *, held_out: bool
    ) -> np.ndarray:
        each = zip(ids, sizes.tolist(), np.cumsum(sizes) - sizes, strict=True)
        rows = [start + self.parts(id_, size)[held_out] for id_, size, start in each]
        return np.concatenate([np.empty(0, int), *rows])
