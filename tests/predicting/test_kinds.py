"""Each kind of label and of model gives what the saved model gives in plain Keras."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics
from tensorflow import keras

import tffrun

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3)).astype("f4")


def predict(data, **options):
    result = tffrun.predict("run", data, "out.csv", **options)
    return result, pd.read_csv("out.csv")


def test_several_numbers_get_a_column_each_and_stay_numbers(save_run):
    data = pd.DataFrame({"x": X[:, 0], "Low": X[:, 1] - 50, "High": X[:, 2] * 100})
    data.loc[3, "Low"] = np.nan
    data.to_csv("data.csv", index=False)
    model = save_run(data="data.csv", label_columns=["Low", "High"])

    result, table = predict("data.csv")

    expected = model({"x": X[:, 0]}).numpy()
    assert list(table) == ["prediction_low", "prediction_high"]
    np.testing.assert_allclose(table, expected, 1e-5, 1e-4)
    errors = np.abs(expected - data[["Low", "High"]].to_numpy())
    assert result.metrics["mae"] == pytest.approx(np.nanmean(errors), 1e-5)


def test_tags_are_listed_beside_their_probabilities(save_run):
    y = rng.integers(2, size=(40, 3))
    np.savez("data.npz", x=X, y=y)
    expected = save_run(data="data.npz")(X).numpy()

    result, table = predict("data.npz", metrics=["f1"])

    np.testing.assert_allclose(table.iloc[:, 1:], expected, 1e-5)
    tags = [np.flatnonzero(row > 0.5).tolist() for row in expected]
    assert list(map(json.loads, table.prediction)) == tags
    f1 = metrics.f1_score(y, expected > 0.5, average="macro")
    assert result.metrics["f1"] == pytest.approx(f1)


def test_a_thousand_classes_give_the_five_likeliest(save_run):
    np.savez("data.npz", x=X, y=np.arange(40) % 4)
    model = save_run(data="data.npz", extra_classes=list(range(1200)))

    _, table = predict("data.npz")

    expected = model(X).numpy()
    assert table.shape == (40, 11)
    np.testing.assert_array_equal(table.prediction, expected.argmax(1))
    np.testing.assert_array_equal(table.top_5, expected.argsort(1)[:, -5])
    np.testing.assert_allclose(table.top_2_probability, np.sort(expected)[:, -2], 1e-5)


def test_each_step_has_a_label_but_padding_and_a_stray_id_is_refused(save_run):
    def build():
        words = keras.layers.Embedding(9, 2, mask_zero=True)
        return keras.Sequential([words, keras.layers.Dense(3)])

    ids = rng.integers(1, 9, (40, 5)) * (np.arange(5) < rng.integers(2, 6, (40, 1)))
    np.savez("data.npz", x=ids, y=ids % 3)
    likeliest = save_run(data="data.npz", model=build)(ids).numpy().argmax(-1)

    result, table = predict("data.npz")

    expected = np.where(ids > 0, likeliest, None).tolist()
    assert list(map(json.loads, table.prediction)) == expected
    hits = (likeliest == ids % 3)[ids > 0]
    assert result.metrics["accuracy"] == pytest.approx(hits.mean())
    np.savez("new.npz", x=ids + 20)
    with pytest.raises(tffrun.Error, match=r"not in \[0, 9\)"):
        predict("new.npz")


def test_a_mask_with_a_channel_may_have_an_unknown_class(save_run):
    def build():
        return keras.Sequential([keras.layers.Conv2D(3, 1)])

    images = rng.normal(size=(20, 4, 4, 3)).astype("f4")
    masks = rng.integers(3, size=(20, 4, 4, 1))
    np.savez("data.npz", x=images, y=masks)
    save_run(data="data.npz", model=build)
    masks[0, 0, :2] = 7
    np.savez("new.npz", x=images, y=masks)

    assert predict("new.npz")[0].unseen == {"y": 2}


def test_the_next_token_follows_the_end_of_each_text(save_run):
    def build(input_shape, outputs):
        words = keras.layers.Embedding(outputs, 4)
        return keras.Sequential([words, keras.layers.Dense(outputs)])

    np.savez("data.npz", text=["a b c d e f"] * 20)
    model = save_run(data="data.npz", model=build, sequence_length=3)
    np.savez("new.npz", text=["a b c d e", "", "B"])

    result, table = predict("new.npz")

    words = json.loads(Path("run/encoding.json").read_text())["classes"]
    after = model({"text": np.array(list("abcde"))}).numpy()[:, 0]
    assert table.prediction.fillna("").tolist() == [
        words[after[4].argmax()],
        "",
        words[after[1].argmax()],
    ]
    assert table.top_1_probability[0] == pytest.approx(after[4].max(), 1e-5)
    chances = [after[at, words.index(word)] for at, word in enumerate("bcde")]
    assert result.metrics["loss"] == pytest.approx(-np.log(chances).mean(), 1e-5)


def test_a_network_that_keras_cannot_load_is_built_again(save_run):
    def build(activation="relu"):
        return keras.Sequential(
            [
                keras.layers.Dense(4, activation),
                keras.layers.Lambda(lambda x: x * 2),
                keras.layers.Dense(1, "sigmoid"),
            ]
        )

    np.savez("data.npz", x=X, y=np.where(X[:, 0] > 0, "=yes", "no"))
    model = save_run(data="data.npz", model=build, seed=5)

    _, table = predict("data.npz", model=build)

    expected = model(X).numpy()[:, 0]
    np.testing.assert_allclose(table.probability_no, expected, 1e-5)
    assert list(table.prediction) == ["no" if p > 0.5 else "'=yes" for p in expected]
    with pytest.raises(tffrun.Error, match="Name it with --model"):
        predict("data.npz")
    with pytest.raises(tffrun.Error, match="does not build the network"):
        predict("data.npz", model=lambda: build("tanh"))


def test_the_loss_is_the_compiled_one_with_its_penalties(save_run):
    network = keras.Sequential([keras.layers.Dense(3, kernel_regularizer="l2")])
    network.compile("sgd", keras.losses.CategoricalCrossentropy(True, 0.2))
    y = np.eye(3)[np.arange(40) % 3]
    np.savez("data.npz", x=X, y=y)
    save_run(data="data.npz", model=lambda: network, loss="compiled", scaling="raw")

    result, _ = predict("data.npz", model=lambda: network)

    expected = network.evaluate(X, y, verbose=0)
    assert result.metrics["loss"] == pytest.approx(expected, 1e-5)
    assert predict("data.npz")[0].metrics.keys() == {"accuracy"}


def test_loose_images_get_the_models_size_and_colours_and_keep_their_names(save_run):
    images = rng.integers(256, size=(20, 4, 6, 3), dtype="u1")
    np.savez("data.npz", image=images, label=np.arange(20) % 2)
    model = save_run(data="data.npz")
    Path("new").mkdir()
    Image.fromarray(images[0]).save("new/a.png")
    Image.new("L", (9, 9), 70).save("new/b.png")

    result, table = predict("new", keep_columns=["file"])

    expected = model(np.stack([images[0], np.full((4, 6, 3), 70)])).numpy()
    np.testing.assert_allclose(table.probability_1, expected[:, 1], 1e-5)
    assert list(table.file) == ["a.png", "b.png"] and not result.metrics
    for wrong, message in [(images / 255, "0 to 255"), (images[:, :2], "of shape")]:
        np.savez("new.npz", image=wrong)
        with pytest.raises(tffrun.Error, match=message):
            predict("new.npz")
