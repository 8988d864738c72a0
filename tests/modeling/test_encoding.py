"""What becomes of dates, ids, text and labels of each shape."""

import collections
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from sklearn import datasets

import tffrun
from tffrun.modeling import export, tokens
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.times import Time
from tffrun.records import tokens as record_tokens

rng = np.random.default_rng(0)


@pytest.fixture
def table(tmp_path):
    def table(**columns):
        size = len(next(iter(columns.values())))
        frame = pd.DataFrame(
            {"age": rng.normal(size=size), "label": np.arange(size) % 2}
        )
        frame.assign(**columns).to_csv(tmp_path / "table.csv", index=False)
        return {"data": tmp_path / "table.csv"}

    return table


@pytest.fixture
def arrays(tmp_path):
    def arrays(**named):
        np.savez(tmp_path / "arrays.npz", **named)
        return {"data": tmp_path / "arrays.npz"}

    return arrays


def test_a_time_gives_its_trend_hour_weekday_and_season():
    moments = pd.Timestamp("1899-01-01") + pd.to_timedelta(
        rng.integers(7e9, size=200), "s"
    )
    days = (moments - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
    time = Time(100, 1000, ["trend", "hour", "weekday", "season"])
    found = time.features(tf.constant(moments.astype(str))[:, None]).numpy()
    np.testing.assert_allclose(found[:, 0], (days - 100) / 1000, rtol=1e-6)
    hours = moments.hour + moments.minute / 60 + moments.second / 3600
    np.testing.assert_allclose(found[:, 1], np.sin(hours * np.pi / 12), atol=1e-5)
    assert found[:, 5:12].argmax(1).tolist() == moments.dayofweek.tolist()
    np.testing.assert_allclose(
        found[:, 13], np.cos(moments.dayofyear / 58.1), atol=0.05
    )

    spellings = ["2024-02-29 00:00:00", "2024-02-29", "2024-02-29T00:00Z", ""]
    found = time.features(tf.constant(spellings)[:, None]).numpy()
    assert (found[:3] == found[0]).all() and found[0].any() and not found[3:].any()
    with pytest.raises(tf.errors.InvalidArgumentError, match="29/0"):
        time.features(tf.constant([["29/02/2024"]]))


@pytest.mark.parametrize(
    ("step", "spelling", "parts"),
    [
        ("1D", "%d/%m/%Y", ["trend", "weekday", "season"]),
        ("7D", "%b %d, %Y", ["trend", "season"]),
        ("1h", "%Y-%m-%dT%H:%M", ["trend", "hour", "weekday"]),
        ("5min", "%H:%M", ["trend", "hour"]),
    ],
)
def test_dates_are_time_with_the_cycles_that_vary(
    federate, table, step, spelling, parts
):
    taken = pd.date_range("2023-01-01", periods=200, freq=step).strftime(spelling)
    encoding = federate(**table(taken=taken)).encoding
    assert encoding.times["taken"].parts == parts and not encoding.categories


def test_held_out_dates_follow_the_order_of_the_training_dates(
    federate, table, tmp_path
):
    taken = pd.date_range("2023-01-01", periods=60).strftime("%d/%m/%Y")
    (tmp_path / "test.csv").write_text("taken,age,label\n01/02/2023,0,1\n")
    data = federate(**table(taken=taken), eval_data=tmp_path / "test.csv")
    ((batch,),) = data.held_out.for_evaluation().datasets
    time = data.encoding.times["taken"]
    assert float(
        batch["x"][0]["times"][0, 0]
    ) * time.deviation + time.mean == pytest.approx(19389)


@pytest.mark.parametrize(
    ("name", "values", "flag"),
    [
        ("record", [*range(1000, 1080), 1000, 1001, 1002], "number_columns"),
        ("patient_id", rng.integers(1e9, size=80), "number_columns"),
        ("name", [f"Name {n % 80}" for n in range(83)], "text_columns"),
        ("note", ["none"] * 30 + [f"note {n}" for n in range(70)], "text_columns"),
        ("salary", rng.integers(2e4, 9e4, 300), None),
        ("year_born", rng.integers(1940, 2000, 40), None),
        ("town", [f"town {n % 25}" for n in range(100)], None),
    ],
)
def test_nearly_unique_columns_are_left_out_unless_named(
    federate, table, caplog, name, values, flag
):
    settings = table(**{name: values})
    found, is_kept = federate(**settings).encoding, flag is None
    assert (name in found.columns) == is_kept
    assert is_kept or name in federate(**settings, **{flag: [name]}).encoding.columns


def test_the_message_says_how_to_keep_a_column(prepare, table, caplog):
    prepare(**table(record=range(80), name=[f"n{n}" for n in range(80)]))
    assert "--number_columns=record keeps it" in caplog.text
    assert "--tokenize=name trains on its words" in caplog.text


def test_labels_that_look_alike_are_pointed_out(federate, table, caplog):
    federate(**table(label=["Well", "well.", "ill"] * 20))
    assert "The label 'label': 'Well' and 'well.' count as different" in caplog.text


@pytest.mark.parametrize(
    ("y", "task", "outputs", "shape"),
    [
        (np.arange(6000) % 1200, "classification", 1200, []),
        (np.char.mod("word%d", np.arange(6000) % 1200), "classification", 1200, []),
        (np.arange(6000) % 1200 * 500 + 90_000, "regression", 1, []),
        (np.eye(3)[np.arange(60) % 3], "classification", 3, []),
        (rng.integers(2, size=(60, 3)), "tags", 3, [3]),
        (rng.integers(50, size=(60, 3)), "regression", 3, [3]),
        (rng.integers(-1, 3, size=(60, 4)), "classification", 3, [4]),
        (rng.normal(size=(60, 4)), "regression", 4, [4]),
    ],
)
def test_the_labels_shape_and_values_decide_the_task(
    federate, arrays, y, task, outputs, shape
):
    target = federate(**arrays(x=np.ones((len(y), 4), int), y=y)).encoding.target
    assert (target.task, target.outputs, target.label_shape) == (task, outputs, shape)


def test_labels_that_may_be_misread_are_pointed_out(federate, arrays, caplog):
    federate(
        **arrays(x=np.ones((90, 3), int), y=np.tile([-1, 0, 1], (90, 1))),
        eval_fraction=0,
    )
    assert "90 labels are negative, and count as padding" in caplog.text


def test_zeros_mask_their_steps_only_if_they_come_at_the_ends_alone(federate, arrays):
    y = np.array([[1, 2, 0, 0]] * 10)
    for x, expected in [([7, 8, 9, 0], [1, 2, 0, -1]), ([7, 0, 9, 0], [1, 2, 0, 0])]:
        data = federate(**arrays(x=np.array([x] * 10), y=y))
        ((batch,),) = data.held_out.for_evaluation().datasets
        assert batch["y"][0].numpy().tolist() == expected


def test_several_columns_make_one_label(federate, table):
    settings = table(flu=np.arange(40) % 2, cough=np.arange(40) % 3 > 1)
    data = federate(**settings, label_columns=["Flu", "cough"], partition="shards")
    assert (data.encoding.target.task, data.encoding.target.classes) == (
        "tags",
        ["flu", "cough"],
    )
    assert data.encoding.columns == ["age", "label"]


def saved_and_loaded(api, layers, path):
    raw = api.Input([1], dtype="string")
    api.Model(raw, layers(raw)).save(path / "model.keras")
    return api.models.load_model(path / "model.keras")


@pytest.mark.parametrize("api", [tf_keras, keras])
@pytest.mark.parametrize(
    ("unit", "text", "expected"),
    [
        (
            "words",
            "Don\u2019t\u00a0STOP, Änne! Go",
            ["don't", "stop", ",", "änne", "!"],
        ),
        ("chars", "ä b\r\nc!", ["ä", " ", "b", "\n", "c"]),
    ],
)
def test_the_saved_model_numbers_tokens_as_training_does(
    tmp_path, api, unit, text, expected
):
    column = tokens.Text(unit, 5, [*tokens.RESERVED, *expected[1:]])
    texts = tf.constant([text, expected[2] * (unit == "words"), ""])
    ids = [[1, 2, 3, 4, 5], [3 * (unit == "words"), 0, 0, 0, 0], [0] * 5]

    assert column.ids(texts).numpy().tolist() == ids
    saved = saved_and_loaded(api, column.in_layers, tmp_path)
    assert saved(texts).numpy().tolist() == ids


@pytest.mark.parametrize("unit", ["words", "chars"])
def test_keras_3_cuts_generated_text_as_training_does(tmp_path, unit):
    pieces = [
        *"abAB  ,.'1-\n\r\t",
        "\r\n",
        "É",
        "é",
        "ß",
        "İ",
        "中",
        "。",
        "€",
        "😀",
        "\u200b",
    ]
    texts = ["".join(rng.choice(pieces, size)) for size in rng.integers(40, size=500)]
    found, _ = record_tokens.split(
        np.array([t.encode() for t in texts[:250]], object), unit
    )
    counts = collections.Counter(found.to_pylist())
    column = tokens.Text(unit, 12, tokens.vocabulary(counts, len(counts) * 3 // 4))

    saved = saved_and_loaded(keras, column.in_layers, tmp_path)

    np.testing.assert_array_equal(
        saved(tf.constant(texts)), column.ids(tf.constant(texts))
    )


def test_keras_3_reads_times_as_training_does(tmp_path):
    time = Time(19000.5, 1000.1, ["trend", "hour", "weekday", "season"])
    texts = [
        "2024-02-29 13:05:09",
        "1899-12-31",
        "2024-02-29T07:30+01:00",
        "",
        "23:59",
        "06:01:02",
    ]

    saved = saved_and_loaded(keras, time.features, tmp_path)

    expected = time.features(tf.constant(texts)[:, None])
    np.testing.assert_allclose(saved(tf.constant(texts)), expected, atol=1e-6)
    assert np.isnan(saved(tf.constant(["29/02/2024"]))).any()


def test_each_next_token_of_a_clients_text_is_predicted_once(federate, tmp_path):
    texts = {"ann": "abcabcab\nca", "bo": "cb"}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    data = federate(data=tmp_path, tokens="chars", sequence_length=4, eval_fraction=0)
    assert data.train.sizes == {"ann": 3, "bo": 1}
    letters = np.array(data.encoding.target.classes)
    for text, (batch,) in zip(
        texts.values(), data.train.for_evaluation().datasets, strict=True
    ):
        x, y = batch["x"][0].numpy(), batch["y"].numpy()
        assert ("".join(letters[x[y >= 0]]), "".join(letters[y[y >= 0]])) == (
            text[:-1],
            text[1:],
        )


def test_an_encoding_comes_back_from_its_file(federate, table):
    taken = pd.date_range("2023-01-01", periods=40)
    settings = table(taken=taken, ward=["a", "b"] * 20, note=["so far", "so good"] * 20)
    encoding = federate(**settings, tokenize=["note"]).encoding
    assert Encoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding
    assert encoding.input_shape == {"note": (2,), "table": (13,)}


def test_text_and_dates_are_learned_and_the_saved_model_reads_them(
    cluster, table, tmp_path
):
    taken = pd.date_range("2023-01-01", periods=300)
    is_good = rng.random(300) < 0.5
    notes = [
        f"Visit {n} was {'GOOD' if good else 'bad'}." for n, good in enumerate(is_good)
    ]
    raw = {"taken": taken.astype(str).to_numpy(), "note": np.array(notes, object)}
    label = is_good & (taken.dayofweek < 5)
    settings = table(**raw, label=label.astype(int)) | {"ignore_columns": ["age"]}
    result = tffrun.train(
        cluster,
        **settings,
        eval_data=settings["data"],
        tokenize=["note"],
        model="lstm",
        client_optimizer="adam",
        client_lr=0.01,
        rounds=6,
        out=tmp_path / "run",
    )
    guesses = (
        keras.models.load_model(result.out / "model.keras")
        .predict_on_batch(dict(pd.DataFrame(raw)))
        .argmax(1)
    )
    assert result.history[-1]["eval_accuracy"] == pytest.approx(
        np.mean(guesses == label)
    )
    assert np.mean(guesses == label) > 0.97


def encoded(federate, x):
    data = federate(data=(x, np.arange(len(x)) % 2), eval_fraction=0, clients=1)
    (batches,) = data.train.for_evaluation().datasets
    return np.concatenate([batch["x"][0] for batch in batches])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((12, 2), 2),
        ((3, 40), 1),
        ((5, 20), 2),
        ((6, 6), 2),
        ((8, 8, 3), 3),
        ((3, 8, 8), 1),
    ],
)
def test_each_channel_is_scaled_by_itself_first_or_last(federate, shape, axis):
    x = rng.normal(size=(50, *shape))
    np.moveaxis(x, axis, 0)[0] = 1e5 + 500 * np.moveaxis(x, axis, 0)[0]

    by_channel = np.moveaxis(encoded(federate, x), axis, 0).reshape(x.shape[axis], -1)

    np.testing.assert_allclose(by_channel.mean(1), 0, atol=1e-5)
    np.testing.assert_allclose(by_channel.std(1), 1, atol=1e-5)


def test_an_image_with_a_dark_border_is_scaled_as_a_whole(federate):
    x = datasets.load_digits().images

    np.testing.assert_allclose(
        encoded(federate, x), (x - x.mean()) / x.std(), atol=1e-5
    )


def test_an_array_keeps_small_differences_and_a_gap_is_the_mean(
    prepare, federate, tmp_path
):
    z = rng.normal(size=(50, 2))
    z[3, 1] = np.nan
    x, expected = (
        1e6 + 1e-4 * z,
        np.nan_to_num((z - np.nanmean(z, 0)) / np.nanstd(z, 0)),
    )

    built = prepare(data=(x, np.arange(50) % 2), eval_fraction=0, model="2nn").predictor

    np.testing.assert_allclose(encoded(federate, x), expected, atol=1e-4)
    export.model_of(built).save(path := tmp_path / "model.keras")
    chances = tf.nn.softmax(built.wired.network.model(expected))
    np.testing.assert_allclose(keras.models.load_model(path)(x), chances, atol=1e-4)


def test_a_code_for_no_value_is_named_with_its_flag(federate, table, caplog):
    heat = np.where(np.arange(99) % 9, rng.normal(18, 4, 99), -200)

    federate(**table(heat=heat))

    assert "give --missing_values=heat:-200" in caplog.text
    found = federate(**table(heat=heat), missing_values=["heat:-200"]).encoding
    assert found.numbers["heat"].mean == pytest.approx(18, abs=2)
