"""Row pipelines give the elements that `tf.data` gives, with no iterator."""

import collections
import gc

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from tests.computations import Dataset, type_of
from tests.in_process import FAST, KEY
from tffrun.driver import handles
from tffrun.execution import datasets, recipes
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.feeding import Use
from tffrun.graphs.pipeline import Keying, Target
from tffrun.plan import orders
from tffrun.plan.blob import Blob
from tffrun.plan.orders import Kind

CACHE = Cache(2**28)


def feeder(cache=CACHE):
    return Caller(cache, Cancellation(), FAST).feeder


def value_of(dataset):
    return datasets.capture(tf.data.experimental.to_variant(dataset))[0]


def read(dataset, key=KEY, limit=2**20, cache=CACHE):
    """Returns each element's tensors, or None if that was left to `tf.data`."""
    found = feeder(cache).elements(
        value_of(dataset), Use(0, key), Cancellation(), limit
    )
    if found is None:
        return None
    elements, _ = found
    lists = list(map(elements.as_list, range(len(elements.columns))))
    return [
        [
            tf.raw_ops.TensorListGetItem(
                input_handle=items, index=at, element_shape=-1, element_dtype=c.dtype
            ).numpy()
            for items, c in zip(lists, map(tf.constant, elements.columns), strict=True)
        ]
        for at in range(elements.count)
    ]


def through_tf_data(dataset, key=KEY):
    variant, _ = feeder().dataset(value_of(dataset), Use(0, key), Cancellation())
    keyed = tf.data.experimental.from_variant(variant, dataset.element_spec)
    return list(map(tf.nest.flatten, keyed.as_numpy_iterator()))


def assert_same(found, expected):
    assert found is not None
    assert len(found) == len(expected)
    for ours, theirs in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":  # TensorFlow's optimiser multiplies, for a division.
            np.testing.assert_allclose(ours, theirs, 1e-6)
        else:
            np.testing.assert_array_equal(ours, theirs)


def records(count=11):
    images = np.arange(count * 6, dtype=np.uint8).reshape(count, 2, 3)
    return Dataset.from_tensor_slices((images, np.arange(count) % 3))


SEEDS = st.tuples(st.integers(1, 2**63 - 1), st.integers(-(2**63), 2**63 - 1))
MOVES = st.one_of(
    st.tuples(
        st.sampled_from([Kind.RESHUFFLE, Kind.SHUFFLE]),
        st.builds(lambda n, s: [n, *s], st.sampled_from([1, 2, 7, 100, 999]), SEEDS),
    ),
    st.tuples(st.just(Kind.REPEAT), st.tuples(st.sampled_from([-1, 1, 2, 3]))),
    st.tuples(st.just(Kind.TAKE), st.tuples(st.sampled_from([-1, 0, 1, 5, 40, 300]))),
    st.tuples(st.just(Kind.BATCH), st.tuples(st.integers(1, 6), st.booleans())),
)


def moved(dataset, kind, numbers):
    if kind not in orders.SHUFFLES:
        return getattr(dataset, kind.name.lower())(*numbers)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.data.experimental.to_variant(dataset),
        **dict(zip(("buffer_size", "seed", "seed2"), numbers, strict=True)),
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=kind is Kind.RESHUFFLE,
        output_types=[tf.int64],
        output_shapes=[dataset.element_spec.shape],
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=100)
@hypothesis.given(st.sampled_from([0, 1, 2, 9, 70, 150]), st.lists(MOVES, max_size=5))
def test_rows_come_in_the_order_of_tf_data(rows, moves):
    hypothesis.assume(orders.can_follow([kind for kind, _ in moves]))
    dataset = Dataset.range(rows)
    for move in moves:
        dataset = moved(dataset, *move)

    order = orders.follow(rows, moves, 10**5)

    if order is None:
        assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    else:
        elements = [np.ravel(each).tolist() for each in dataset.as_numpy_iterator()]
        assert order.rows == [row for each in elements for row in each]
        assert (order.lengths or [1] * len(order.rows)) == list(map(len, elements))
        assert orders.length(rows, moves) == len(elements)


def scale(image, label):
    return tf.cast(image, tf.float32) / 255, tf.cast(label, tf.int32)


def shape(image, label):
    wide = tf.cast(image, tf.float32) * tf.cast(label, tf.float32) - MEANS
    tall = tf.where(label > 0, tf.expand_dims(wide, -1), [[[[0.5]]]] * 4)
    return collections.OrderedDict(x=tf.reshape(tall, [-1, 4]), y=tf.one_hot(label, 3))


def compare(image, label):
    x, n = tf.floor(tf.cast(image, tf.float64) / 4) - 3, tf.cast(image, tf.int8) * 9
    tests = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater]
    return (
        *(each(x, tf.cast(label, x.dtype)) for each in (*tests, tf.greater_equal)),
        *(-x, tf.abs(x), tf.square(x), n + n, tf.raw_ops.Add(x=x, y=x)),
        ~tf.math.is_nan(x / x) & (n > 0) | tf.cast(label, tf.bool),
    )


def tangle(image, label):
    pixels = tf.cast(image, tf.float32)
    return pixels - tf.reduce_mean(pixels), tf.strings.as_string(label)


def look_up(dataset):
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.array([0, 1]), np.array([7, 8])), -1
    )
    return dataset.map(lambda _, label: table[label]).shuffle(5).batch(4)


MEANS = tf.constant([1.0, 2.0, 4.0])
PIPELINES = {
    "bare": lambda d: d,
    "unseeded": lambda d: d.map(scale).shuffle(99).batch(4).repeat(2),
    "seeded": lambda d: d.repeat(3).shuffle(5, seed=1).batch(4, True).prefetch(2),
    "shaped": lambda d: d.shuffle(4).map(shape, tf.data.AUTOTUNE).take(7),
    "compared": lambda d: d.map(compare).batch(5),
    "row by row": lambda d: d.map(scale).map(tangle).shuffle(6).batch(3),
    "batch by batch": lambda d: d.shuffle(9).batch(4).map(tangle).repeat(2).take(4),
    "other lengths": lambda d: d.batch(4).map(lambda x, y: (x[1:], tf.tile(y, [2]))),
    "endless but taken": lambda d: d.shuffle(20).repeat().batch(5).take(6),
    "table": look_up,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_elements_are_those_of_tf_data(name):
    for count in (11, 3, 0):
        dataset = PIPELINES[name](records(count))

        assert_same(read(dataset), through_tf_data(dataset))


def pipeline_of(dataset):
    recipe = recipes.unpack(value_of(dataset))
    target = Target(rewrites=True, keying=Keying.ALL, blanks=recipe.blanks)
    return feeder().executables.get(recipe.graph, target).row_pipeline


@pytest.mark.parametrize("function", [scale, shape, compare, tangle])
def test_numpy_maps_the_rows_only_if_it_knows_every_op(function):
    pipeline = pipeline_of(records().map(function).shuffle(3).batch(2))

    assert pipeline.quick_head
    assert bool(pipeline.on_rows.on_columns) == (function is not tangle)


def test_rows_are_mapped_once_and_the_order_is_drawn_afresh():
    cache, dataset = Cache(2**28), records(40).map(tangle).shuffle(40).batch(40)
    first, held = read(dataset, cache=cache), cache.nbytes

    again = read(dataset, bytes(16), cache=cache)

    assert cache.nbytes == held
    assert_same(again, through_tf_data(dataset, bytes(16)))
    assert again[0][1].tolist() != first[0][1].tolist()


def test_kept_rows_are_not_taken_for_those_of_another_map_or_capture():
    def shifted(sign, offset):
        offset = tf.constant([offset])
        return (
            records().map(lambda _, y: sign * y + tf.cast(offset, y.dtype)).shuffle(3)
        )

    for dataset in (shifted(1, 5), shifted(-1, 5), shifted(1, 6)):
        assert_same(read(dataset), through_tf_data(dataset))


def preprocessed(function):
    """Returns what the reader makes of a handle, whose graph was traced."""
    graph, _ = handles.trace(function, type_of(records()).element)
    value = recipes.made_by(Blob(graph.SerializeToString()), [value_of(records())])
    return feeder().elements(value, Use(0, KEY), Cancellation(), 2**20)


def test_traced_pipeline_fills_its_tables_and_makes_its_checks():
    def refuse(dataset):
        with tf.control_dependencies([tf.Assert(dataset.cardinality() < 5, ["long"])]):
            return dataset.batch(2)

    elements, _ = preprocessed(look_up)

    assert sorted(elements.columns[0]) == [-1] * 3 + [7] * 4 + [8] * 4
    assert preprocessed(refuse) is None


def test_dataset_keeps_its_table_when_its_graph_is_evicted():
    graph, _ = handles.trace(look_up, type_of(records()).element)
    value = recipes.made_by(Blob(graph.SerializeToString()), [value_of(records())])

    variant, _ = feeder(Cache(0)).dataset(value, Use(0, KEY), Cancellation())
    gc.collect()

    batches = tf.data.experimental.from_variant(
        variant, tf.TensorSpec([None], tf.int64)
    )
    assert sum(each.sum() for each in batches.as_numpy_iterator()) == 57


def counted(dataset):
    count = tf.Variable(0)
    return dataset.map(lambda *_: count.assign_add(1))


def checked(image, label):
    with tf.control_dependencies([tf.debugging.assert_less(image, np.uint8(40))]):
        return tf.identity(label)


OTHERS = {
    "filter": lambda d: d.filter(lambda _, y: y > 0).batch(2),
    "draws": lambda d: d.map(lambda *_: tf.random.uniform([])),
    "seeded draws": lambda d: d.map(lambda *_: tf.random.uniform([], seed=1)),
    "clock": lambda d: d.map(lambda *_: tf.timestamp()),
    "variable": counted,
    "underflows": lambda d: d.map(
        lambda _, y: tf.cast(y, tf.float32) * 1e-30 * 1e-9 > 0
    ),
    "too small": lambda _: Dataset.from_tensor_slices([1e-40]).map(lambda x: x > 0),
    "ragged": lambda d: d.map(lambda _, y: tf.range(y)),
    "two batches": lambda d: d.batch(1).batch(2),
    "two repeats": lambda d: d.shuffle(5).repeat(2).repeat(2),
    "cached order": lambda d: d.shuffle(5).cache().repeat(2),
    "endless": lambda d: d.repeat(),
    "too long": lambda d: d.repeat(10**9),
    "too wide": lambda d: d.map(lambda _, y: tf.one_hot(y, 10**8)),
    "fails in the buffer": lambda d: d.map(checked).shuffle(9).take(1),
    "fails on a batch not taken": lambda d: d.batch(2).map(checked).shuffle(9).take(1),
}


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_left_to_tf_data(name):
    assert read(OTHERS[name](records())) is None


def test_row_that_is_never_reached_cannot_fail():
    assert read(records().map(checked).take(2)) == [[0], [1]]
