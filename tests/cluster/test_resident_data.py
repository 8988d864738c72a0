"""Clients whose data stays on their workers."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import at_clients, on_each_client, type_of

RANDOM = np.random.default_rng(1)
RECORDS = {
    name: RANDOM.normal(size=(n, 2)).astype("f4").round(4)
    for name, n in zip("abcd", (9, 5, 7, 3), strict=True)
}


@pytest.fixture(scope="module")
def holders(start_lasting_worker, tmp_path_factory):
    workers = []
    for names in ("ac", "bd"):
        file = tmp_path_factory.mktemp("resident") / "rows.csv"
        rows = [
            f"{name},{x},{y},private-{name}" for name in names for x, y in RECORDS[name]
        ]
        file.write_text("\n".join(["who,x,w,note", *rows]))
        flags = f"--data={file}", "--client_column=who", "--noguarded"
        workers.append(start_lasting_worker(*flags))
    return [worker.address for worker in workers]


@pytest.fixture
def links(holders, proxy):
    return [proxy(address) for address in holders]


@pytest.fixture
def data(links):
    with tffrun.connect([link.address for link in links], timeout=2) as cluster:
        yield cluster.client_data()


def handles(data):
    return [data.create_tf_dataset_for_client(name) for name in data.client_ids]


def pair(record):
    return tf.cast([record["x"]], tf.float32), tf.cast([record["w"]], tf.float32)


def no_record_crossed(links):
    wire = b"".join(link.from_worker for link in links)
    numbers = np.concatenate(list(RECORDS.values())).ravel()
    forms = [x.tobytes() for x in numbers] + [np.float64(x).tobytes() for x in numbers]
    return (
        len(wire) > 0 and b"private" not in wire and not any(f in wire for f in forms)
    )


def test_driver_sees_ids_sizes_and_the_element_type(data):
    assert data.sizes == {"a": 9, "b": 5, "c": 7, "d": 3}
    assert list(data.element_type_structure) == ["note", "w", "x"]
    assert data.element_type_structure["note"] == tf.TensorSpec([], tf.string)


def test_training_matches_driver_side_data_and_no_record_crosses_the_wire(
    data, links, stock
):
    batched = data.preprocess(lambda d: d.map(pair)).preprocess(lambda d: d.batch(2))
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])]),
            tf.keras.losses.MeanSquaredError(),
            batched.element_type_structure,
        ),
        tff.learning.optimizers.build_sgdm(0.1),
    )
    state = process.initialize()
    local = [
        tf.data.Dataset.from_tensor_slices((r[:, :1], r[:, 1:])).batch(2)
        for r in RECORDS.values()
    ]

    actual = models.train(process, state, handles(batched))

    models.assert_close(actual, stock(models.train, process, state, local))
    assert no_record_crossed(links)


def test_the_wire_check_sees_a_record_that_a_driver_asks_for(data, links):
    first = tff.tensorflow.computation(
        lambda d: d.take(1).get_single_element()["x"], type_of(handles(data)[0])
    )

    assert on_each_client(first)(handles(data)) == pytest.approx(
        [r[0, 0] for r in RECORDS.values()]
    )
    assert not no_record_crossed(links)


def test_derived_dataset_is_made_again_for_a_later_stage_and_never_returned(
    data, links
):
    kind = type_of(handles(data)[0])
    column = tff.tensorflow.computation(lambda d: d.map(lambda r: pair(r)[0][0]), kind)

    @tff.tensorflow.computation(column.type_signature.result, np.float32)
    def count_above(dataset, bar):
        return dataset.reduce(0.0, lambda n, x: n + tf.cast(x > bar, tf.float32))

    @tff.federated_computation(at_clients(kind))
    def two_stages(datasets):
        columns = tff.federated_map(column, datasets)
        bar = tff.federated_value(-9.0, tff.CLIENTS)
        count = tff.federated_sum(tff.federated_map(count_above, (columns, bar)))
        return count, tff.federated_map(
            count_above, (columns, tff.federated_broadcast(count))
        )

    assert two_stages(handles(data)) == (24, [0] * 4)
    with pytest.raises(tffrun.Error, match="cannot leave that worker"):
        on_each_client(column)(handles(data))
    with pytest.raises(tffrun.Error, match="cannot be read at the server"):
        column(handles(data)[0])
    assert no_record_crossed(links)


def test_shuffle_on_the_worker_is_redrawn_each_round(data):
    shuffled = data.preprocess(lambda d: d.map(lambda r: pair(r)[0]).shuffle(9))
    read = tff.tensorflow.computation(
        lambda d: d.reduce(0.0, lambda s, x: 3 * s + x[0]),
        type_of(handles(shuffled)[0]),
    )

    assert len({on_each_client(read)(handles(shuffled))[0] for _ in range(3)}) > 1


def test_losing_the_owner_waits_and_then_fails_with_its_name(data, links):
    size = tff.tensorflow.computation(
        lambda d: d.reduce(0, lambda n, _: n + 1), type_of(handles(data)[0])
    )
    assert on_each_client(size)(handles(data)) == [9, 5, 7, 3]
    links[1].close()

    with pytest.raises(tffrun.Error, match=f"2 s .* only {links[1].address} holds"):
        on_each_client(size)(handles(data))


def test_unclear_residents_are_refused(holders, links, cluster):
    with pytest.raises(tffrun.Error, match="No worker holds data"):
        cluster.client_data()
    with (
        tffrun.connect([holders[0], links[0].address]) as twice,
        pytest.raises(tffrun.Error, match="hold a client 'a'"),
    ):
        twice.client_data()
