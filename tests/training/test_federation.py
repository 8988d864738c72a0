import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun.apps.training.federation import Batching


def ages(datasets, encoding):
    """The raw ages in batched datasets, in order."""
    scale = encoding.numbers["age"]
    encoded = np.concatenate([b["x"][0]["numbers"][:, 0] for d in datasets for b in d])
    return (encoded * scale.deviation + scale.mean).astype(float).round(1)


def test_held_out_records_are_apart_and_do_not_shape_the_scaling(
    federate, on_visits, visits
):
    data = federate(**on_visits)
    train = ages(data.train.for_evaluation().datasets, data.encoding)
    held_out = ages(data.held_out.for_evaluation().datasets, data.encoding)
    assert data.held_out_by_client.sizes == {"007": 4, "7": 8, "=1+1": 12, "b": 16}
    assert sorted([*train, *held_out]) == sorted(visits.age)
    assert data.encoding.numbers["age"].mean == pytest.approx(train.mean())
    assert data.encoding.numbers["age"].deviation == pytest.approx(train.std())


def test_eval_data_shapes_nothing_and_its_new_labels_must_be_named(
    federate, on_visits, visits, tmp_path
):
    (tmp_path / "test.csv").write_text("Label;Ward;Age\nmoved;12;1000,5\n")
    settings = on_visits | {"eval_data": tmp_path / "test.csv"}
    with pytest.raises(
        tffrun.Error, match=r"'moved', which no training .*--extra_classes"
    ):
        federate(**settings)

    data = federate(**settings, extra_classes=["moved"])
    assert data.encoding.numbers["age"].mean == pytest.approx(visits.age.mean())
    assert data.encoding.categories == {"ward": ["east", "süd"]}
    assert data.encoding.target.classes == ["leaves", "moved", "stays"]
    ((batch,),) = data.held_out.for_evaluation().datasets
    assert batch["y"].numpy().tolist() == [1]
    assert batch["x"][0]["categories"].numpy().tolist() == [[0]]


def test_cohorts_follow_the_seed_and_each_epoch_has_its_order(federate, on_visits):
    settings = on_visits | {"clients_per_round": 2, "epochs": 2}
    data, again, other = (federate(**settings, seed=seed) for seed in (1, 1, 2))
    cohorts = [[each.cohort(n) for n in range(20)] for each in (data, again, other)]
    assert cohorts[0] == cohorts[1] != cohorts[2]
    assert {len(set(cohort)) for cohort in cohorts[0]} == {2}

    (dataset,) = data.train.fetch(["b"], Batching(20, 2, True), None).datasets
    first, second = ages([dataset], data.encoding).reshape(2, -1).tolist()
    assert first != second and sorted(first) == sorted(second)


def test_evaluation_can_keep_to_a_sample_of_clients(federate, on_visits):
    whole, sampled = (federate(**on_visits, eval_sample=n) for n in (None, 2))
    chosen = set(ages(sampled.held_out.for_evaluation().datasets, whole.encoding))
    by_client = whole.held_out_by_client.for_evaluation().datasets
    each = [set(ages([dataset], whole.encoding)) for dataset in by_client]
    assert chosen in [a | b for a, b in itertools.combinations(each, 2)]
    assert sampled.encoding == whole.encoding


def test_private_training_samples_each_client_independently_and_not_by_the_seed(
    federate, on_visits
):
    data = federate(**on_visits, clients_per_round=2, dp_noise_multiplier=1)
    sizes = np.bincount([len(data.cohort(n)) for n in [1] * 16000])
    # The same round of the same seed each time. The limit is six deviations or more.
    np.testing.assert_allclose(sizes, [1000, 4000, 6000, 4000, 1000], rtol=0.2)


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (np.arange(200) % 3 * 2 + 1, None, [1, 3, 5]),
        (np.arange(200) % 3, "regression", None),
        (np.arange(200) % 2 / 2, None, None),
        (np.arange(200) % 2 / 2, "classification", [0, 0.5]),
        (np.arange(200) % 150, None, None),
    ],
)
def test_the_labels_or_the_setting_decide_the_task(
    federate, on_visits, visits, labels, task, classes
):
    visits.assign(label=labels).to_csv(on_visits["data"], index=False)
    assert federate(**on_visits, task=task).encoding.target.classes == classes


def test_records_without_a_label_are_left_out_aloud(
    federate, on_visits, visits, caplog
):
    visits.loc[:2, "label"] = ""
    visits.loc[9, "ward"] = "East"
    visits.to_csv(on_visits["data"], index=False)
    assert federate(**on_visits, eval_fraction=0).train.sizes["007"] == 17
    assert "Left out 3 records of --data that have no label" in caplog.text
    assert "'East' and 'east' count as different" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenize": ["note"]}, "no column 'note'"),
        ({"number_columns": ["note"]}, "--number_columns names 'note'"),
        ({"tokens": "chars"}, "--tokens needs --tokenize"),
        ({"label_columns": ["age", "ward"]}, "or of true and false, but 'ward' has"),
        ({"task": "tags"}, "needs a row of 0s and 1s"),
        ({"ignore_columns": ["label"]}, "Say with --label_column"),
        ({"task": "regression"}, "'label' holds text"),
        ({"label_column": "age", "extra_classes": ["old"]}, "must be numbers"),
        ({"clients": 9}, "the data has 4 of its own"),
        ({"clients_per_round": 5}, "only 4 clients"),
        ({"client_column": None, "partition": "natural"}, "needs clients"),
        ({"eval_data": "digits"}, "held-out data has no column 'age'"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(
    federate, on_visits, visits, settings, message
):
    visits.assign(cost=range(200)).to_csv(on_visits["data"], index=False)
    with pytest.raises(tffrun.Error, match=message):
        federate(**on_visits | settings)


def test_a_function_supplies_client_data(federate):
    def client_data():
        return tff.simulation.datasets.TestClientData(
            {
                "a": collections.OrderedDict(x=[[1.0, 5.0], [3.0, 5.0]], y=[0, 1]),
                "b": collections.OrderedDict(x=[[2.0, 5.0]], y=[1]),
            }
        )

    data = federate(data=lambda: (client_data(), client_data()))
    assert data.train.sizes == data.held_out_by_client.sizes == {"a": 2, "b": 1}
    assert data.encoding.arrays["x"].scale.mean == [2, 5]
    assert data.encoding.arrays["x"].scale.deviation == pytest.approx(
        [(2 / 3) ** 0.5, 1]
    )
    assert data.encoding.batch_spec["x"][0] == tf.TensorSpec([None, 2])
    with pytest.raises(tffrun.Error, match="not batches"):
        federate(data=lambda: client_data().preprocess(lambda data: data.batch(2)))
