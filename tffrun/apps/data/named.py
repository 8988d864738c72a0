"""Well-known data sets, through their standard loaders."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tffrun import errors
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.records import ReadOptions, Source

WITH_CLIENTS = ("emnist", "cifar100", "shakespeare")
NAMES = ("digits", "mnist", "fashion_mnist", "cifar10", *WITH_CLIENTS)


def read(name: str, options: ReadOptions) -> Source:
    """Reads a set without clients. All but `digits` are downloaded on first use."""
    if name == "digits":
        from sklearn import datasets

        digits = datasets.load_digits()
        arrays = {"image": digits.images.astype("float32"), "label": digits.target}
        return Source(from_arrays(arrays, options, name))

    import tensorflow as tf

    with _downloading(name, "~/.keras/datasets"):
        splits = getattr(tf.keras.datasets, name).load_data()
    return Source(
        *(from_arrays({"image": x, "label": y}, options, name) for x, y in splits)
    )


def clients(name: str, label_column: str | None = None) -> Any:
    """The training and the test `ClientData` of one of `WITH_CLIENTS`."""
    import tensorflow_federated as tff

    with _downloading(name, "~/.tff"):
        splits = getattr(tff.simulation.datasets, name).load_data()
    if name != "cifar100":
        return splits
    # Either label would give the other away.
    label = "coarse_label" if label_column == "coarse_label" else "label"

    def with_one_label(dataset: Any) -> Any:
        return dataset.map(lambda record: {k: record[k] for k in ("image", label)})

    return tuple(split.preprocess(with_one_label) for split in splits)


@contextlib.contextmanager
def _downloading(name: str, cache: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # Keras raises nothing more specific.
        raise errors.Error(
            f"Cannot load {name}: {error}\nIt is downloaded once, into {cache}. If "
            "this host is offline, copy that folder from one that is not, or give "
            "--data the path of a local copy. If the download broke off, delete it."
        ) from None
