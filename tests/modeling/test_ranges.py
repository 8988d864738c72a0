"""Labels and ids out of range are refused before a round meets them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import tffrun
from tffrun.modeling import export

layers = keras.layers
IDS = np.arange(120).reshape(40, 3) % 9 + 1  # From 1 to 9.
LABELS = np.arange(40) % 2


class OwnTable(layers.Layer):
    """An embedding by another name, which looks up inside a function call."""

    def __init__(self, rows, **options):
        super().__init__(**options)
        self.rows = rows

    def build(self, shape):
        self.table = self.add_weight("table", [self.rows, 2])

    @tf.function(autograph=False)
    def call(self, x):
        return tf.gather_nd(self.table, tf.cast(x, tf.int32)[..., None])

    def get_config(self):
        return super().get_config() | {"rows": self.rows}


def model(*parts, width=3, activation=None):
    head = [layers.Flatten(), layers.Dense(2, activation)]
    return keras.Sequential([keras.Input([width]), *parts, *head])


def words(rows):
    return layers.Embedding(rows, 2, name="words")


def with_id(value):
    ids = IDS.copy()
    ids[17, 1] = value
    return ids


@pytest.fixture
def check(prepare, tmp_path):
    def check(build, train=IDS, test=IDS, labels=LABELS, **settings):
        path = tmp_path / "ids.npz"
        np.savez(path, x_train=train, y_train=labels, x_test=test, y_test=labels)
        return prepare(**{"data": path, "model": build} | settings)

    return check


@pytest.mark.parametrize(
    ("build", "highest"),
    [
        (lambda rows: model(words(rows)), 9),
        (lambda rows: model(layers.Reshape([3, 1]), words(rows)), 9),
        (lambda rows: model(layers.Lambda(lambda x: x[:, :1] - 1), words(rows)), 6),
        (lambda rows: model(layers.IntegerLookup(vocabulary=[9, 4]), words(rows)), 2),
        (lambda rows: model(OwnTable(rows)), 9),
    ],
    ids=["first", "reshaped", "computed", "from a vocabulary", "in a layer of its own"],
)
def test_the_last_row_is_accepted_and_the_next_refused(check, build, highest):
    check(lambda: build(highest + 1))
    message = f"id {highest} in .* has {highest} rows.* at least {highest + 1} rows"
    with pytest.raises(tffrun.Error, match=message):
        check(lambda: build(highest))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({"train": with_id(-1)}, "training record .* id -1 in .*words.* from 0"),
        ({"test": with_id(12)}, "held-out record .* id 12 in .* for ids 0 to 9"),
    ],
)
def test_one_stray_record_is_enough(check, records, message):
    with pytest.raises(tffrun.Error, match=message):
        check(lambda: model(words(10)), **records)


def test_ids_reach_an_embedding_unscaled_wherever_it_stands(check):
    def build():
        shift = layers.Lambda(lambda x: x - 1)
        return model(shift, words(9), activation="softmax")

    predictor = check(build).predictor
    own, saved = predictor.wired.network.model, export.model_of(predictor)
    np.testing.assert_allclose(saved(IDS), own(IDS.astype("f4")), atol=1e-6)


def test_a_network_that_bins_its_input_is_checked_on_what_it_gets(check):
    # Raw values would pass the last boundary, and that bin has no row.
    check(
        lambda: model(layers.Discretization([0.0, 3.0]), words(2)), scaling="standard"
    )


def test_a_lookup_that_fails_for_every_record_is_not_passed_over(check):
    positions = layers.Lambda(
        lambda x: tf.gather(x, tf.range(tf.shape(x)[1] + 1), axis=1)
    )
    with pytest.raises(tffrun.Error, match=r"is not in \[0, 3\)"):
        check(lambda: model(words(10), positions, layers.GlobalMaxPool1D()))


def test_ids_that_were_standardised_on_request_are_explained(check, on_visits):
    settings = {k: v for k, v in on_visits.items() if k != "model"}
    with pytest.raises(tffrun.Error, match=r"id -\d .* standardised"):
        check(lambda: model(words(100)), **settings, scaling="standard")


def test_a_label_that_matches_no_class_is_refused(check):
    labels = np.array([b"nord", "süd".encode("latin-1")])[LABELS]
    with pytest.raises(tffrun.Error, match=r"b's\\xfcd' is not UTF-8"):
        check("logreg", labels=labels)


def test_a_client_outside_the_sample_is_checked_when_it_is_read(prepare, tmp_path):
    np.savez(tmp_path / "ids.npz", x=with_id(11), y=LABELS, site=np.arange(40))
    known = list(range(1, 12))
    data = prepare(
        data=tmp_path / "ids.npz",
        client_column="site",
        survey_clients=3,
        eval_fraction=0,
        model=lambda: model(layers.IntegerLookup(vocabulary=known), words(11)),
    ).data
    assert data.train.for_evaluation(["16", "18"]).sizes == {"16": 1, "18": 1}
    with pytest.raises(tffrun.Error, match=r"Client '17'.* id 11 .* 11 rows"):
        data.train.for_evaluation()


def test_a_run_is_refused_before_it_has_a_folder(cluster, tmp_path):
    np.savez(tmp_path / "ids.npz", x=IDS, y=LABELS)
    settings = {"data": tmp_path / "ids.npz", "out": tmp_path / "run"}
    with pytest.raises(tffrun.Error, match="at least 10 rows"):
        tffrun.train(cluster, model=lambda: model(words(9)), **settings)
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    "flag, told", [("--guarded", "too high an id"), ("--noguarded", "id 11")]
)
def test_records_on_a_worker_are_checked_there(
    prepare, start_worker, tmp_path, flag, told
):
    sites = np.array(["a"] * 39 + ["b"])  # Site b has one record.
    np.savez(tmp_path / "held.npz", x=with_id(11), y=LABELS, site=sites)
    worker = start_worker(f"--data={tmp_path}/held.npz", "--client_column=site", flag)

    def build():
        known = layers.IntegerLookup(vocabulary=list(range(1, 12)))
        return model(layers.Reshape([-1, 1]), known, words(11))

    refusal = pytest.raises(tffrun.Error, match=f"held-out record .* {told} .* 11 rows")
    with tffrun.connect([worker.address]) as cluster, refusal:
        prepare(cluster, data="workers", eval_fraction=0.8, model=build)
