"""Well-known data sets, through their standard loaders."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from tffrun import errors
from tffrun.apps import client_data
from tffrun.records import sheets
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import Delivery

_OF_KERAS = ("mnist", "fashion_mnist", "cifar10")
NAMES = ("digits", *_OF_KERAS, "emnist", "cifar100", "shakespeare")


def deliver(name: str, options: ReadOptions) -> Sequence[Delivery]:
    """All but `digits` are downloaded on first use."""
    if name == "digits":
        from sklearn import datasets

        digits = datasets.load_digits()
        splits = [(digits.images.astype("float32"), digits.target)]
    elif name in _OF_KERAS:
        import tensorflow as tf

        splits = _downloaded(tf.keras.datasets, name, "~/.keras/datasets")
    else:
        return client_data.deliver(_clients(name, options.label_column), options, name)
    return [
        sheets.of_arrays({"image": x, "label": y}, options, name) for x, y in splits
    ]


def _clients(name: str, label_column: str | None) -> Any:
    """Returns the training and the test `ClientData`."""
    import tensorflow_federated as tff

    splits = _downloaded(tff.simulation.datasets, name, "~/.tff")
    if name != "cifar100":
        return splits
    # Either label would give the other away.
    label = "coarse_label" if label_column == "coarse_label" else "label"

    def with_one_label(dataset: Any) -> Any:
        return dataset.map(lambda record: {k: record[k] for k in ("image", label)})

    return tuple(split.preprocess(with_one_label) for split in splits)


def _downloaded(loaders: Any, name: str, cache: str) -> Any:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return getattr(loaders, name).load_data()
    except Exception as error:  # Keras raises nothing more specific.
        raise errors.Error(
            f"Cannot load {name}: {error}\nIt is downloaded once, into {cache}. If "
            "this host is offline, copy that folder from one that is not, or give "
            "--data the path of a local copy. If the download broke off, delete it."
        ) from None
