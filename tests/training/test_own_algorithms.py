"""The user's own algorithm, and clients that keep state, against NumPy."""

import collections
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun.apps.training import scaffold

rng = np.random.default_rng(0)
SITES = np.repeat(["a", "b", "c", "d"], [6, 8, 10, 12])
X = rng.normal(size=(36, 2)) + (SITES == "a")[:, None]
Y = X @ [1.0, -2.0] + 2 * (SITES == "b")
TABLE = pd.DataFrame({"site": SITES, "u": X[:, 0], "v": X[:, 1], "y": Y})
RATE, EPOCHS = 0.05, 3
USUAL = {"eval_fraction": 0, "epochs": EPOCHS, "client_lr": RATE, "progress": False}


def line():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input([2]), dense])


def gradient(w, site):
    x, y = X[site == SITES], Y[site == SITES]
    return 2 * x.T @ (x @ w - y) / len(y)


def scaffold_in_numpy(cohorts, server_rate=1.0):
    w, control, own = (
        np.zeros(2),
        np.zeros(2),
        collections.defaultdict(lambda: np.zeros(2)),
    )
    for cohort in cohorts:
        ends, changes = [], []
        for site in cohort:
            local = w
            for _ in range(EPOCHS):
                local = local - RATE * (gradient(local, site) - own[site] + control)
            new = own[site] - control + (w - local) / (EPOCHS * RATE)
            ends.append(local)
            changes.append(new - own[site])
            own[site] = new
        w = w + server_rate * (np.mean(ends, 0) - w)
        control = control + len(cohort) / 4 * np.mean(changes, 0)
    return w


def weights_of(result):
    return result.model.get_weights()[0].ravel()


@pytest.fixture
def train(tmp_path):
    usual = USUAL | {
        "data": TABLE,
        "client_column": "site",
        "model": line,
        "out": tmp_path / "run",
    }
    return lambda **settings: tffrun.train(**usual | settings)


@pytest.mark.parametrize("engine", ["tensorflow", "compiled"])
def test_scaffold_with_sampled_clients_resumes_to_numpys_weights(
    addresses, train, federate, tmp_path, engine
):
    settings = {"algorithm": "scaffold", "clients_per_round": 2, "server_lr": 0.8}
    with tffrun.connect(addresses, engine=engine):
        train(**settings, rounds=5)
        # As after a kill, round 5 has left clients' states and no checkpoint.
        (tmp_path / "run/checkpoints/round-00000005.npz").unlink()
        result = train(**settings, rounds=12)

    clients = federate(data=TABLE, client_column="site", clients_per_round=2)
    cohorts = [clients.cohort(round_) for round_ in range(1, 13)]
    np.testing.assert_allclose(
        weights_of(result), scaffold_in_numpy(cohorts, 0.8), 1e-4
    )
    assert len(list((tmp_path / "run/checkpoints/clients").rglob("*.npz"))) <= 3 * 4


@pytest.mark.usefixtures("cluster")
def test_a_copy_of_scaffolds_source_is_an_algorithm_of_ones_own(train, tmp_path):
    copy = shutil.copy(scaffold.__file__, tmp_path / "my_scaffold.py")

    result = train(algorithm=f"{copy}:build", rounds=3)

    np.testing.assert_allclose(
        weights_of(result), scaffold_in_numpy(["abcd"] * 3), 1e-4
    )
    assert result.history[0]["train_loss"] > result.history[-1]["train_loss"]


def test_states_stay_at_guarded_sites_and_survive_a_restart(start_worker, tmp_path):
    def start(place, sites, *flags):
        TABLE[TABLE.site.isin(sites)].to_csv(
            data := tmp_path / f"{place}.csv", index=False
        )
        own = (
            f"--data={data}",
            f"--state_dir={tmp_path / place}",
            "--client_column=site",
        )
        return start_worker(*own, f"--audit_log={tmp_path / place}.log", *flags)

    north, south = start("north", ["a", "b"]), start("south", ["c", "d"])
    port = f"--port={south.address.rpartition(':')[2]}"
    settings = USUAL | {"data": "workers", "model": line, "algorithm": "scaffold"}

    def restart(row):
        if row["round"] == 2:
            south.process.kill()
            south.process.wait()
            start("south", ["c", "d"], port)

    with tffrun.connect([north.address, south.address]):
        tffrun.train(**settings, rounds=3, on_round=restart, out=tmp_path / "run")
        result = tffrun.train(**settings, rounds=5, out=tmp_path / "run")

        np.testing.assert_allclose(
            weights_of(result), scaffold_in_numpy(["abcd"] * 5), 1e-4
        )
        assert not (tmp_path / "run/checkpoints/clients").exists()
        lines = map(json.loads, (tmp_path / "north.log").read_text().splitlines())
        assert len({each["digest"] for each in lines if each["call"] == "Run"}) == 1

        shutil.rmtree(tmp_path / "north")
        with pytest.raises(tffrun.Error, match=r"kept in round 5 is gone.*--state_dir"):
            tffrun.train(**settings, rounds=6, out=tmp_path / "run")


def totalling(step, state_type, **options):
    """An algorithm whose weights are the sum of what `step` makes of each state.

    `step` also returns the client's next state. The server keeps its total as a string.
    """

    def build(model_fn):
        @tff.tensorflow.computation
        def first():
            weights = tff.learning.models.ModelWeights.from_model(model_fn())
            return weights, tf.io.serialize_tensor(tf.zeros([2, 1]))

        @tff.tensorflow.computation
        def moved(server, total):
            total += tf.ensure_shape(tf.io.parse_tensor(server[1], "float32"), [2, 1])
            return server[0]._replace(trainable=[total]), tf.io.serialize_tensor(total)

        batch_type = tff.types.tensorflow_to_type(model_fn().input_spec)
        types = first.type_signature.result, state_type, tff.SequenceType(batch_type)

        @tff.federated_computation(
            *map(tff.FederatedType, types, [tff.SERVER, tff.CLIENTS, tff.CLIENTS])
        )
        def next_round(server, states, _):
            results = tff.federated_map(tff.tensorflow.computation(step), states)
            total = tff.federated_sum(results[0])
            return tff.federated_map(moved, (server, total)), (), results[1]

        start = tff.federated_computation(lambda: tff.federated_eval(first, tff.SERVER))
        return tffrun.StatefulProcess(
            start, next_round, lambda s: s[0], lambda s, w: (w, s[1]), **options
        )

    return build


@pytest.mark.parametrize("is_at_a_site", [False, True])
def test_strings_that_end_in_nul_bytes_are_kept_whole(
    addresses, start_worker, train, tmp_path, is_at_a_site
):
    def count(state):
        length = tf.cast(tf.strings.length(state), tf.float32)
        return tf.reshape([length, 0.0], [2, 1]), state + b"\0"

    algorithm = totalling(count, tff.TensorType(np.str_), first_client_state=b"a\0")
    settings = {"algorithm": algorithm}
    if is_at_a_site:
        TABLE.to_csv(data := tmp_path / "a.csv", index=False)
        flags = f"--data={data}", "--client_column=site", f"--state_dir={tmp_path}"
        addresses = start_worker(*flags).address
        settings |= {"data": "workers", "client_column": None}

    with tffrun.connect(addresses):
        train(**settings, rounds=2)
        result = train(**settings, rounds=3)

    assert weights_of(result).tolist() == [4 * (2 + 3 + 4), 0]


def test_what_a_site_draws_on_a_kept_value_does_not_follow_from_the_seed(
    start_worker, tmp_path
):
    noisy = totalling(
        lambda x: (x + tf.random.normal([2, 1]), x), tff.TensorType(np.float32, [2, 1])
    )
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    flags = f"--data={tmp_path}/a.csv", "--client_column=site"
    noises = []
    for place, worker in enumerate([start_worker(*flags) for _ in range(2)]):
        with tffrun.connect(worker.address):
            settings = {
                "model": line,
                "algorithm": noisy,
                "rounds": 1,
                "eval_fraction": 0,
            }
            noises.append(
                weights_of(
                    tffrun.train(data="workers", out=tmp_path / str(place), **settings)
                )
            )

    assert noises[0].all() and not np.allclose(*noises)


def by_hand(model_fn, client_lr):
    """FedSGD in the manner of TFF's tutorial, with a loss of its own on the outputs."""

    @tff.tensorflow.computation
    def first():
        return tff.learning.models.ModelWeights.from_model(model_fn())

    weights_type = first.type_signature.result
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model_fn().input_spec))

    @tff.tensorflow.computation(weights_type, data_type)
    def step(weights, data):
        model = model_fn()

        @tf.function
        def descend():
            weights.assign_weights_to(model)
            for batch in data.take(1):
                with tf.GradientTape() as tape:
                    outputs = model.predict_on_batch(batch["x"])
                    loss = 0.5 * model.forward_pass(batch).loss + tf.reduce_mean(
                        outputs
                    )
                (kernel,) = model.trainable_variables
                kernel.assign_sub(client_lr * tape.gradient(loss, kernel))
            return tff.learning.models.ModelWeights.from_model(model)

        return descend()

    @tff.federated_computation(
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_round(weights, data):
        own = tff.federated_map(step, (tff.federated_broadcast(weights), data))
        nothing = tff.federated_value((), tff.SERVER)
        return tff.learning.templates.LearningProcessOutput(
            tff.federated_mean(own), nothing
        )

    return tff.learning.templates.LearningProcess(
        tff.federated_computation(lambda: tff.federated_eval(first, tff.SERVER)),
        next_round,
        tff.tensorflow.computation(lambda state: state, weights_type),
        tff.tensorflow.computation(
            lambda _, weights: weights, weights_type, weights_type
        ),
    )


@pytest.mark.usefixtures("cluster")
def test_an_algorithm_can_differentiate_the_loss_and_the_outputs(train):
    train(algorithm=by_hand, rounds=1)
    result = train(algorithm=by_hand, rounds=3)

    w = np.zeros(2)
    for _ in range(3):
        steps = [0.5 * gradient(w, site) + X[site == SITES].mean(0) for site in "abcd"]
        w = w - RATE * np.mean(steps, 0)
    np.testing.assert_allclose(weights_of(result), w, 1e-4)


@pytest.mark.usefixtures("cluster")
def test_tffs_builder_gives_the_built_in_algorithms_run(train, tmp_path):
    def model():
        return keras.Sequential([keras.layers.BatchNormalization(momentum=0.5), line()])

    def fed_avg(model_fn, client_optimizer, aggregator):
        build = tff.learning.algorithms.build_weighted_fed_avg
        return build(model_fn, client_optimizer, model_aggregator=aggregator)

    settings = {
        "model": model,
        "rounds": 2,
        "eval_fraction": 0.25,
        "client_momentum": 0.5,
    }

    own = train(**settings, algorithm=fed_avg)

    built_in = train(**settings, out=tmp_path / "built_in")
    for result in own, built_in:
        del result.history[-1]["seconds"]
    assert own.history[-1] == pytest.approx(built_in.history[-1], rel=1e-5)


@pytest.mark.usefixtures("cluster")
def test_an_aggregator_without_weights_counts_each_client_once(train):
    result = train(aggregator=tff.aggregators.UnweightedMeanFactory, rounds=1)

    np.testing.assert_allclose(weights_of(result), scaffold_in_numpy(["abcd"]), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": lambda model_fn: 3}, "must return a tff.*LearningProcess"),
        (
            {"algorithm": lambda model_fn: model_fn.oops},
            r"AttributeError(.|\n)*line \d+",
        ),
        ({"algorithm": "absent.py:build"}, "no module 'absent'"),
        (
            {"algorithm": by_hand, "robust": True},
            "--robust has no effect.*`aggregator`",
        ),
        ({"algorithm": by_hand, "dp_noise_multiplier": 1}, "does not apply"),
        ({"aggregator": lambda: 3}, "aggregation factories, not int"),
    ],
)
def test_a_mistake_is_named_before_any_round(train, settings, message):
    with pytest.raises(tffrun.Error, match=message):
        train(**settings, dry_run=True)


def test_a_search_tunes_an_algorithm_of_ones_own_and_notices_an_edit(cluster, tmp_path):
    code = (
        "import tensorflow_federated as tff\n"
        "def build(model_fn, client_lr):\n"
        "    sgd = tff.learning.optimizers.build_sgdm(client_lr * 1.0)\n"
        "    return tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)\n"
    )
    (file := tmp_path / "searched.py").write_text(code)
    tuner = tffrun.Tuner(
        search={"client_lr": [1e-6, 0.1], "algorithm": ["fedsgd", f"{file}:build"]},
        oracle="grid",
        objective="eval_mean_absolute_percentage_error",
        metrics=[keras.metrics.MeanAbsolutePercentageError()],
        data=TABLE,
        client_column="site",
        model="logreg",
        rounds=10,
        out=tmp_path / "search",
    )

    assert tuner.search(cluster).best["client_lr"] == 0.1

    file.write_text(code.replace("1.0", "20.0"))
    with pytest.raises(tffrun.Error, match="computes something else"):
        tuner.search(cluster)
