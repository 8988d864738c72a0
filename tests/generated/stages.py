"""What each kind of stage does to a dataset."""

from collections.abc import Callable, Iterable

import tensorflow as tf

from tests.generated import states
from tests.generated.programs import Part
from tests.generated.states import Element, State

Dataset = tf.data.Dataset
Run = Callable[[Iterable[Part], State], State]

_as_written = tf.autograph.experimental.do_not_convert


def build(stages: Iterable[Part], dataset: Dataset, run: Run) -> Dataset:
    """`run` runs the steps of a stage's function."""
    for stage in stages:
        dataset = _apply(stage, dataset, run)
    return dataset


def zipped(first: Dataset, second: Dataset) -> Dataset:
    @_as_written
    def join(left: Element, right: Element) -> Element:
        return left[0] + states.absorb(states.start(0), *right).hash, *left[1:]

    return Dataset.zip((first, second)).map(join)


def changed(stage: Part, run: Run, element: Element) -> Element:
    state = run(stage.steps, states.absorb(states.start(0), *element))
    return states.element((element[0] + state.hash) % states.PRIME, stage.n)


def _apply(stage: Part, dataset: Dataset, run: Run) -> Dataset:
    n = stage.n

    @_as_written
    def change(*element: tf.Tensor) -> Element:
        return changed(stage, run, element)

    @_as_written
    def keep(*element: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(change(*element)[0]) % 4 > 0

    @_as_written
    def expand(*element: tf.Tensor) -> Dataset:
        keys = tf.reduce_sum(element[0]) + tf.range(1 + n % 3, dtype=tf.int64)
        return build(stage.stages, Dataset.from_tensor_slices((keys,)), run)

    @_as_written
    def carry(total: tf.Tensor, element: Element) -> tuple[tf.Tensor, Element]:
        element = change(element[0] + total, *element[1:])
        return tf.reduce_sum(element[0]), element

    match stage.kind:
        case "map":
            return dataset.map(change)
        case "map_twice":
            shared = tf.function(change, autograph=False)
            return dataset.map(shared).map(shared).map(shared)
        case "filter":
            return dataset.filter(keep)
        case "scan":
            return dataset.scan(tf.constant(0, tf.int64), carry)
        case "flat_map":
            return dataset.flat_map(expand)
        case "zip":
            return zipped(dataset, build(stage.stages, dataset, run))
        case "take":
            return dataset.take(2 + n % 4)
        case "repeat":
            return dataset.repeat(2)
        case "cache":
            return dataset.cache()
        case "batch":
            is_batched = dataset.element_spec[0].shape.rank
            return dataset.unbatch() if is_batched else dataset.batch(2 + n % 2)
        case "seeded_shuffle" | "unseeded_shuffle":
            seed = n % 2 if stage.kind == "seeded_shuffle" else None
            shuffled = dataset.shuffle(3 + n % 7, seed, n % 5 > 0)
            return shuffled.repeat(2) if n % 3 == 0 else shuffled
    raise ValueError(stage)
