"""One client's rounds give the weights and the scores that `fit` gives.

Set TFFRUN_MODEL_SEEDS=100 to try more models than CI does.
"""

import os

import keras
import numpy as np
import pytest
import tf_keras

import tffrun
from tests.modeling import generated_models
from tests.modeling.generated_models import RECORDS

RATE, ROUNDS, EPOCHS = 0.1, 2, 2
MORE = range(int(os.environ.get("TFFRUN_MODEL_SEEDS", 0)))
CASES = [(keras, seed) for seed in MORE or range(7)]
CASES += [(tf_keras, seed) for seed in MORE or range(7, 12)]


def network_in(saved, api):
    return next(layer for layer in saved.layers if isinstance(layer, api.Model))


@pytest.mark.parametrize(
    ("api", "seed"), CASES, ids=lambda x: getattr(x, "__name__", x)
)
def test_generated_model(addresses, tmp_path, api, seed):
    drawn, twin = (generated_models.draw(api, seed, RATE) for _ in range(2))
    twin.model.set_weights(first := drawn.model.get_weights())
    held_out = drawn.x | drawn.y
    weighted = {} if drawn.weights is None else {"sample_weight": drawn.weights}

    with tffrun.connect(addresses, engine=["compiled", "tensorflow"][seed % 2]):
        result = tffrun.train(
            data=held_out | weighted,
            eval_data=held_out,
            label_columns=list(drawn.y),
            model=drawn.model,
            clients=1,
            rounds=ROUNDS,
            epochs=EPOCHS,
            batch_size=RECORDS,
            client_lr=RATE,
            out=tmp_path,
        )

    y = list(twin.y.values()) if len(twin.y) > 1 else twin.y["head0"]
    options = {"batch_size": RECORDS, "verbose": 0}
    weights = (
        twin.weights
        if len(twin.y) == 1 or twin.weights is None
        else [twin.weights] * len(y)
    )
    twin.model.fit(
        twin.x,
        y,
        sample_weight=weights,
        shuffle=False,
        epochs=ROUNDS * EPOCHS,
        **options,
    )
    saved = api.models.load_model(tmp_path / "model.keras")
    trained = network_in(saved, api).get_weights()
    for ours, theirs in zip(trained, twin.model.get_weights(), strict=True):
        np.testing.assert_allclose(
            ours, theirs, atol=drawn.tolerance, rtol=drawn.tolerance
        )
    np.testing.assert_equal(drawn.model.get_weights(), first)

    twin.model.set_weights(trained)
    scores = twin.model.evaluate(twin.x, y, return_dict=True, **options)
    reported = {name: result.history[-1][f"eval_{name}"] for name in scores}
    assert reported == pytest.approx(scores, rel=10 * drawn.tolerance)


@pytest.mark.parametrize(
    ("api", "name"), [(keras, "MobileNetV3Small"), (tf_keras, "MobileNet")]
)
def test_application_without_weights(cluster, tmp_path, api, name):
    def build():
        dropout = {"dropout" if name == "MobileNet" else "dropout_rate": 0}
        application = getattr(api.applications, name)
        return application((32, 32, 3), alpha=0.25, weights=None, classes=2, **dropout)

    x, y = (
        np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype="u1"),
        np.arange(8) % 2,
    )
    model, twin = build(), build()
    twin.set_weights(first := model.get_weights())

    result = tffrun.train(
        data=(x, y), model=model, clients=1, eval_fraction=0, rounds=1, out=tmp_path
    )

    twin.compile(
        api.optimizers.SGD(0.05), "sparse_categorical_crossentropy", jit_compile=False
    )
    twin.fit(x, y, verbose=0)
    ours, theirs, start = (
        np.concatenate([w.ravel() for w in weights])
        for weights in (
            network_in(result.model, api).get_weights(),
            twin.get_weights(),
            first,
        )
    )
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs - start)
