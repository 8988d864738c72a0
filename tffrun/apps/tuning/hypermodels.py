"""Builds the networks of a KerasTuner `HyperModel`, or of a plain `build(hp)`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_tuner as kt

from tffrun import errors
from tffrun.apps.tuning import space
from tffrun.apps.tuning.search import Search, columns
from tffrun.modeling import networks
from tffrun.runs import atomic


def declare(search: Search, hp: kt.HyperParameters) -> None:
    """Adds to `hp` what the hypermodel asks for, given the values that it has."""
    _build(search.hypermodel, hp)
    for name, each in ((each.name, each) for each in hp.space):
        try:
            if search.oracle == "grid":
                space.refuse_stepless(each)
            if search.sets(name):
                space.refuse_unsearchable(name)
                search.refuse_to_vary(name)
            elif name in columns(search.objective):
                raise errors.Error("trials.csv needs that name.")
        except errors.Error as error:
            raise errors.Error(f"The hypermodel declares {name!r}: {error}") from None


def builder(
    hypermodel: Any, hp: kt.HyperParameters, copy: Path | None = None
) -> Callable[[tuple[int, ...], int], Any]:
    """A value for the setting `model`. It saves the untrained network as `copy`."""

    def build(shape: tuple[int, ...], outputs: int) -> Any:
        network = _build(hypermodel, hp)
        if type(network).__name__ == "Sequential" and not network.built:
            network.build((None, *shape))
        if copy and networks.version_of(network):
            with atomic.replacing(copy) as draft:
                network.save(draft)
        return network

    build.__module__, build.__qualname__ = "hypermodel", "build"  # For messages.
    return build


def _build(hypermodel: Any, hp: kt.HyperParameters) -> Any:
    if isinstance(hypermodel, kt.HyperModel):
        hypermodel.declare_hyperparameters(hp)
        return hypermodel.build(hp)
    if (
        isinstance(hypermodel, type)
        or not callable(hypermodel)
        or networks.version_of(hypermodel)
    ):
        raise errors.Error(
            "The hypermodel must be a keras_tuner.HyperModel or a function of hp, not "
            f"{hypermodel!r}."
        )
    return hypermodel(hp)
