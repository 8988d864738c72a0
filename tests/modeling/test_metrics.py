"""Metrics from sums over batches, against scikit-learn on all records."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk
from sklearn.utils import class_weight

import tffrun
from tffrun.modeling import labels, losses
from tffrun.modeling.encoding import Target
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.outputs import Range
from tffrun.modeling.values import Scale

rng = np.random.default_rng(0)
OF_CLASSES = ["auc", "pr_auc", "precision", "recall", "f1", "balanced_accuracy"]


def measured(target, y, predictions, asked):
    objective = losses.Objective(target, Range.PROBABILITIES, predictions.shape[1:])
    metrics = Metrics(objective, asked, is_full=True)
    y = y.astype("i4" if target.classes else "f4")
    parts = [
        metrics.sums(
            tf.constant(y[rows]),
            tf.constant(predictions[rows], "float32"),
            tf.ones(y[rows].shape),
        )
        for rows in (slice(70), slice(70, None))
    ]
    sums = tf.nest.map_structure(lambda a, b: (a + b).numpy(), *parts)
    sums |= {"labels": y.size, "loss": 0}
    found = {name[2:]: value for name, value in metrics.report(sums, "x").items()}
    return found | {"baseline": metrics.baseline(sums)}, sums


def of_classes(y, guesses, average):
    scores = sk.precision_recall_fscore_support(
        y, guesses, average=average, zero_division=0
    )
    return dict(zip(["precision", "recall", "f1"], scores, strict=False))


def agree(found, expected):
    for name, value in expected.items():
        assert found[name] == pytest.approx(
            value, abs=5e-4 if "auc" in name else 1e-5
        ), name


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("classes", "rare"), [([0, 1], 1), (["sepsis", "well"], 0)])
@pytest.mark.parametrize("spread", [0.05, 3])
def test_two_classes(outputs, classes, rare, spread):
    found = rng.random(2000) < 0.06
    chance = 1 / (1 + np.exp(3 - spread * (found + rng.normal(size=2000))))
    y, second = (found, chance) if rare else (~found, 1 - chance)
    target = Target("y", "classification", classes, positive=rare)
    ours, _ = measured(
        target, y, np.stack([1 - second, second], 1)[:, -outputs:], OF_CLASSES
    )
    agree(
        ours,
        of_classes(found, chance > 0.5, "binary")
        | {
            "auc": sk.roc_auc_score(found, chance),
            "pr_auc": sk.average_precision_score(found, chance),
            "balanced_accuracy": sk.balanced_accuracy_score(found, chance > 0.5),
            "baseline": 1 - found.mean(),
        },
    )


@pytest.mark.parametrize(
    ("classes", "counts", "given", "positive"),
    [
        ([0, 1], [10, 90], None, 1),
        (["sepsis", "well"], [10, 90], None, "sepsis"),
        (["benign", "malignant"], [48, 52], None, "malignant"),
        (["Negative", "Positive"], [10, 90], None, "Positive"),
        (["Yes", "no"], [90, 10], None, "Yes"),
        ([0, 1], [90, 10], "0", 0),
    ],
)
def test_the_positive_class(classes, counts, given, positive):
    target = Target("y", "classification", classes, class_counts=counts)
    assert classes[labels.with_positive(target, given).positive] == positive


def test_many_classes():
    y = rng.choice(8, 2000, p=np.arange(1, 9) / 36)
    chances = tf.nn.softmax(rng.normal(size=(2000, 8)) + np.eye(8)[y]).numpy()
    ours, sums = measured(
        Target("y", "classification", list(range(8))), y, chances, [*OF_CLASSES, "top5"]
    )
    guesses = chances.argmax(1)
    agree(
        ours,
        of_classes(y, guesses, "macro")
        | {
            "accuracy": sk.accuracy_score(y, guesses),
            "auc": sk.roc_auc_score(y, chances, multi_class="ovr"),
            "pr_auc": sk.average_precision_score(np.eye(8)[y], chances),
            "balanced_accuracy": sk.balanced_accuracy_score(y, guesses),
            "top5": sk.top_k_accuracy_score(y, chances, k=5),
        },
    )
    np.testing.assert_array_equal(
        sums["confusion"], sk.confusion_matrix(y, guesses).ravel()
    )


def test_tags():
    y = rng.random((2000, 3)) < [0.1, 0.5, 0.7]
    chances = tf.sigmoid(rng.normal(size=y.shape) + y - 1).numpy()
    ours, _ = measured(
        Target("y", "tags", list("abc"), label_shape=[3]), y, chances, OF_CLASSES
    )
    expected = {
        "auc": sk.roc_auc_score(y, chances),
        "accuracy": 1 - sk.hamming_loss(y, chances > 0.5),
    }
    agree(ours, of_classes(y, chances > 0.5, "macro") | expected)


def test_numbers_are_scored_in_their_own_units():
    mean, deviation = np.array([5.0, 100.0]), np.array([0.5, 2.0])
    y, predictions = rng.normal(0.3, 1, (2, 500, 2))
    scale = Scale(mean.tolist(), deviation.tolist())
    ours, _ = measured(
        Target("y", "regression", None, scale, [2]), y, predictions, ["rmse", "r2"]
    )

    def on_raw(score, p):
        return score(y * deviation + mean, p * deviation + mean)

    expected = {
        "mae": on_raw(sk.mean_absolute_error, predictions),
        "rmse": on_raw(sk.mean_squared_error, predictions) ** 0.5,
        "r2": on_raw(sk.r2_score, predictions),
        "baseline": on_raw(sk.mean_absolute_error, 0 * y),
    }
    agree(ours, expected)


def test_a_metric_that_the_records_do_not_define_is_left_out():
    target = Target("y", "classification", [0, 1])
    ours, _ = measured(target, np.zeros(100), np.full((100, 1), 0.2), ["auc", "recall"])
    assert "auc" not in ours and ours["recall"] == 0


def test_balanced_weights_are_scikit_learns():
    y = rng.choice(3, 100, p=[0.1, 0.2, 0.7])
    target = Target(
        "y", "classification", [0, 1, 2], class_counts=np.bincount(y).tolist()
    )
    expected = class_weight.compute_class_weight("balanced", classes=np.arange(3), y=y)
    np.testing.assert_allclose(losses.balanced(target), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["rmse"]}, "classification, which has no rmse"),
        ({"metrics": ["top5"]}, "more than five classes"),
        ({"monitor": "auc", "eval_fraction": 0}, "needs held-out records"),
        ({"loss": "hubris"}, "no loss of Keras's, which has .*'huber'"),
        ({"loss": "compiled"}, "compiled with one"),
        ({"label_column": "age", "class_weight": "balanced"}, "needs classes"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(prepare, on_visits, settings, message):
    with pytest.raises(tffrun.Error, match=message):
        prepare(**on_visits | settings)
