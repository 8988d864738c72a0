"""Reads the examples that the workloads train on."""

from pathlib import Path

from benchmarks.speed.workloads import Examples
from tffrun import errors
from tffrun.records import folders
from tffrun.records.options import ReadOptions

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"


def read(folder: str = DEBIAN_FOLDER) -> Examples:
    """Returns the training set from a folder of Fashion-MNIST's IDX files."""
    advice = (
        "Install Debian's dataset-fashion-mnist, or give --data a folder with "
        "Fashion-MNIST's IDX files."
    )
    if not Path(folder).is_dir():
        raise errors.Error(f"{folder} is not a folder. {advice}")
    train, *_ = folders.deliver(Path(folder), ReadOptions())
    columns = train.columns
    shapes = {name: values.shape for name, values in columns.items()}
    if shapes != {"image": (60_000, 28, 28), "label": (60_000,)}:
        raise errors.Error(f"{folder} holds other data, of shapes {shapes}. {advice}")
    return Examples(columns["image"], columns["label"])
