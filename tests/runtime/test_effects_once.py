"""What has effects is computed once, and a seeded draw starts over as on stock."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import INTEGERS, Dataset, at_clients, on_each_client, type_of

NUMBERS = tff.SequenceType(np.float64)
SOURCES = {
    "clock": lambda _: tf.timestamp(),
    "draw": lambda _: tf.random.uniform([], dtype=tf.float64),
    "shuffled records": lambda d: d.shuffle(999).take(1).get_single_element(),
}


@tff.tensorflow.computation(NUMBERS, np.float64)
def first(dataset, _):
    return dataset.take(1).get_single_element()


def in_two_passes(make):
    """Three readers of what `make` gives: two in one pass, and one in the next."""

    @tff.federated_computation(at_clients(NUMBERS))
    def read(datasets):
        made = tff.federated_map(make, datasets) if make else datasets
        zero = tff.federated_value(np.float64(0), tff.CLIENTS)
        early = [tff.federated_map(first, (made, zero)) for _ in range(2)]
        later = tff.federated_broadcast(tff.federated_sum(early[0]))
        return [*early, tff.federated_map(first, (made, later))]

    return read


def shifted_by(source):
    def shift(dataset):
        offset = SOURCES[source](dataset)
        return dataset.map(lambda value: value + offset)

    return shift


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("once") / "site.csv"
    path.write_text("x\n" + "\n".join(f"{n}.5" for n in range(999)))
    return path


@pytest.fixture(scope="module")
def site(start_lasting_worker, table):
    return start_lasting_worker(f"--data={table}", "--noguarded").address


def column(cluster):
    return cluster.client_data().preprocess(lambda d: d.map(lambda r: r["x"]))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("data", ["driver's", "worker's", "worker's, preprocessed"])
def test_all_readers_of_a_dataset_see_one_value(site, source, data):
    make = tff.tensorflow.computation(shifted_by(source), NUMBERS)
    with tffrun.connect(site) as cluster:
        if data == "driver's":
            dataset = Dataset.from_tensor_slices(np.arange(999.0))
        elif data == "worker's":
            dataset = column(cluster).create_tf_dataset_for_client("site")
        else:
            clients, make = column(cluster).preprocess(shifted_by(source)), None
            dataset = clients.create_tf_dataset_for_client("site")

        seen = in_two_passes(make)([dataset])

    assert seen[0] == seen[1] == seen[2]


def test_kept_dataset_that_is_gone_is_an_error_and_not_another_value(
    start_worker, table
):
    make = tff.tensorflow.computation(shifted_by("draw"), NUMBERS)
    forgetful = start_worker(f"--data={table}", "--noguarded", "--cache_megabytes=0")

    with tffrun.connect(forgetful.address) as cluster:
        dataset = column(cluster).create_tf_dataset_for_client("site")
        with pytest.raises(tffrun.Error, match=r"'site' is gone.*--cache_megabytes"):
            in_two_passes(make)([dataset])


def test_noise_on_a_workers_own_data_needs_its_secret_and_differs_by_question(
    site, start_worker, table
):
    def noise(address, scale=1.0, shift=0.0):
        draw = lambda d, s: first(d, s) * 0 * scale + SOURCES["draw"](d)  # noqa: E731
        noisy = tff.tensorflow.computation(draw, NUMBERS, np.float64)
        with tffrun.connect(address, seed=1) as cluster:
            dataset = column(cluster).create_tf_dataset_for_client("site")
            return on_each_client(noisy)([(dataset, shift)])[0]

    twin = start_worker(f"--data={table}", "--noguarded").address

    assert noise(site) == noise(site)
    others = [noise(twin), noise(site, scale=2.0), noise(site, shift=1.0)]
    assert len({noise(site), *others}) == 4


def test_noise_on_what_came_of_a_workers_data_follows_no_seed(site):
    add_noise = tff.tensorflow.computation(
        lambda x, _: x + SOURCES["draw"](x), np.float64, np.float64
    )

    @tff.federated_computation(at_clients(NUMBERS))
    def noisy_later(datasets):
        zero = tff.federated_value(np.float64(0), tff.CLIENTS)
        values = tff.federated_map(first, (datasets, zero))
        total = tff.federated_broadcast(tff.federated_sum(values))
        return tff.federated_map(add_noise, (values, total))

    def run():
        with tffrun.connect(site, seed=1) as cluster:
            return noisy_later([column(cluster).create_tf_dataset_for_client("site")])

    assert run() != run()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.uniform([], seed=5),
        lambda: tf.random.gamma([], 2.0, seed=5),  # It keeps its kernel's generator.
    ],
)
def test_seeded_draw_in_a_loop_and_a_branch_starts_over_in_each_map(
    any_cluster, stock, draw
):
    @tff.tensorflow.computation(np.float32)
    def noisy(start):
        def step(i, value):
            return i + 1, 2 * value + draw() + tf.cond(i > 0, draw, lambda: 0.0)

        # On stock, turns that overlap race for the generator.
        return tf.while_loop(
            lambda i, _: i < 3, step, (0, start), parallel_iterations=1
        )[1]

    @tff.federated_computation(at_clients(np.float32), at_clients(np.float32))
    def twice(left, right):
        return tff.federated_map(noisy, left), tff.federated_map(noisy, right)

    np.testing.assert_allclose(twice([0.0] * 2, [0.0] * 2), stock(noisy, 0.0), 1e-6)


def test_map_that_gives_an_int32_beside_another_value_is_read_by_a_loop(any_cluster):
    dataset = Dataset.range(4).map(lambda i: (i, tf.cast(i, tf.int32)))

    def add_up(pairs):
        variable = tf.Variable(0)

        @tf.function
        def run():
            for _, number in pairs.map(lambda i, n: (i, n + 1)):
                variable.assign_add(number)
            return variable.read_value()

        return run()

    computation = tff.tensorflow.computation(add_up, type_of(dataset))
    assert on_each_client(computation)([dataset] * 2) == [10, 10]


def test_dataset_is_not_read_before_its_reader_has_written_its_file(cluster, tmp_path):
    file = tmp_path / "number"
    file.write_text("1")
    read = lambda _: tf.strings.to_number(tf.io.read_file(str(file)), tf.int64)  # noqa: E731

    @tff.tensorflow.computation(INTEGERS)
    def write_then_read(dataset):
        with tf.control_dependencies([tf.io.write_file(str(file), "2")]):
            return dataset.reduce(np.int64(0), lambda _, number: number)

    assert on_each_client(write_then_read)([Dataset.range(1).map(read)]) == [2]


def test_what_is_the_same_each_time_needs_no_cache(start_worker, table):
    def less_the_first(dataset):
        offset = dataset.take(1).get_single_element()
        return dataset.map(lambda value: value - offset)

    make = tff.tensorflow.computation(less_the_first, NUMBERS)
    forgetful = start_worker(f"--data={table}", "--noguarded", "--cache_megabytes=0")
    with tffrun.connect(forgetful.address) as cluster:
        plain, drawn, timed = (
            column(cluster).preprocess(each).create_tf_dataset_for_client("site")
            for each in (lambda d: d, shifted_by("draw"), shifted_by("clock"))
        )

        assert in_two_passes(make)([plain]) == [[0], [0], [0]]
        assert len({*np.ravel([in_two_passes(None)([drawn]) for _ in range(2)])}) == 1
        with pytest.raises(tffrun.Error, match="would not come out the same"):
            in_two_passes(None)([timed])


def test_noise_on_a_kept_dataset_differs_with_how_it_was_made(site):
    @tff.tensorflow.computation(NUMBERS, np.float64)
    def below(dataset, bar):
        blurred = bar + 0 * SOURCES["draw"](dataset)
        return dataset.filter(lambda value: value < blurred)

    noise = tff.tensorflow.computation(
        lambda d, _: first(d, _) * 0 + SOURCES["draw"](d), NUMBERS, np.float64
    )

    @tff.federated_computation(at_clients(NUMBERS), at_clients(np.float64))
    def ask(datasets, bars):
        kept = tff.federated_map(below, (datasets, bars))
        same = tff.federated_sum(tff.federated_map(first, (kept, bars)))
        return tff.federated_map(noise, (kept, tff.federated_broadcast(same)))

    def answer(bar):
        with tffrun.connect(site, seed=1) as cluster:
            return ask([column(cluster).create_tf_dataset_for_client("site")], [bar])

    assert answer(9.0) == answer(9.0) != answer(10.0)


def test_table_that_a_loop_makes_and_fills_is_one_table(cluster, stock):
    @tff.tensorflow.computation(np.int64)
    def size(count):
        def step(i, _):
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
            with tf.control_dependencies([table.insert(i, i)]):
                return i + 1, table.size()

        start = np.int64(0), np.int64(0)
        return tf.while_loop(
            lambda i, _: i < count, step, start, parallel_iterations=1
        )[1]

    assert on_each_client(size)([3, 3]) == [stock(size, 3)] * 2
