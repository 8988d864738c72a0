import dataclasses
import json

import keras_tuner as kt
import pytest
from tensorflow import keras

import tffrun
from tffrun.apps.training import population
from tffrun.apps.tuning import preflight, roles
from tffrun.apps.tuning.folder import SearchFolder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "nothing to search"),
        ({"search": {"clientlr": "log:0.1:1"}}, "Is it 'client_lr'"),
        ({"search": {"data": ["a", "b"]}}, "data is the same for every trial"),
        ({"search": {"client_lr": "0.1:1"}}, "Write the range as log:LOW:HIGH"),
        ({"search": {"client_lr": "log:1:0.1"}}, "low end must be below"),
        ({"search": {"client_lr": "linear:0:1"}}, "above 0, .* not '0'"),
        ({"search": {"client_lr": "log:0.1:inf"}}, "not 'inf'"),
        ({"search": {"client_lr": 0.1}}, "Give a list"),
        ({"search": {"server_momentum": "log:0:0.9"}}, "must start above 0"),
        ({"search": {"epochs": "linear:1:2.5"}}, "whole number"),
        ({"search": {"epochs": []}}, "nothing to choose"),
        ({"search": {"epochs": "choice:1,2,1"}}, "listed twice"),
        ({"search": {"algorithm": "log:1:2"}}, "is not a number"),
        ({"search": {"algorithm": "choice:fedavg,sgd"}}, "not 'sgd'"),
        ({"search": {"epochs": [1, 2]}, "epochs": 3}, "both set and searched"),
        ({"search": {"rounds": [1, 2]}, "oracle": "hyperband"}, "Hyperband chooses"),
        (
            {"search": {"algorithm": ["fedavg", "fedsgd"], "epochs": [1, 2]}},
            "can give algorithm=fedsgd, epochs=2, but --epochs does not apply",
        ),
        ({"search": {"epochs": [1, 2]}, "trials": 0}, "--trials must be"),
        ({"search": {"epochs": [1, 2]}, "oracle": "best"}, "--oracle must be one of"),
        (
            {"search": {"client_lr": "log:0.01:1"}, "oracle": "grid"},
            "as in --search=client_lr=choice:0.01,0.1,1.0,",
        ),
        ({"search": {"epochs": "log:1:9"}, "oracle": "grid"}, "choice:1,3,9,"),
        ({"search": {"epochs": [1, 2]}, "seeds": 3}, "--seeds must list"),
        ({"search": {"epochs": [1, 2]}, "seeds": []}, "--seeds must list"),
        ({"search": {"epochs": [1, 2]}, "seeds": [1.5]}, "--seeds must list"),
        ({"search": {"epochs": [1, 2]}, "seeds": "1,-2"}, "--seeds must list"),
        ({"search": {"epochs": [1, 2]}, "seeds": "1, 01"}, "a seed twice"),
        ({"search": {"epochs": [1, 2]}, "seeds": [1], "seed": 2}, "not both"),
        ({"search": {"seed": [1, 2]}, "seeds": [1, 2]}, "beside --seeds"),
        ({"search": {"text_columns": ["a"]}}, "the same for every trial"),
        ({"search": {"epochs": [1, 2]}, "round": 1}, "Is it 'rounds'"),
        ({"search": {"epochs": [1, 2]}, "label_column": "a\n--seed=1"}, "line break"),
        ({"hypermodel": print, "model": "cnn"}, "not both"),
    ],
)
def test_a_bad_search_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(tffrun.Error, match=cause):
        tffrun.Tuner(**arguments)


def test_every_sample_of_the_space_makes_valid_settings(make_search):
    ranges = {
        "client_lr": "log:0.001:1",
        "epochs": "linear:1:3",
        "compression": "choice:true,false",
        "partition": "choice:iid,dirichlet:0.3",
        "server_lr": [1, 0.5],
    }
    search = make_search(ranges)
    hp, _ = preflight.check(search, None)
    hp = kt.HyperParameters.from_proto(hp.to_proto())
    samples = [
        search.settings({each.name: each.random_sample(seed) for each in hp.space})
        for seed in range(200)
    ]
    assert {s.epochs for s in samples} == {1, 2, 3}
    assert {s.compression for s in samples} == {True, False}
    assert {s.partition for s in samples} == {"iid", "dirichlet:0.3"}
    assert {s.server_lr for s in samples} == {1, 0.5}
    assert 40 < sum(s.client_lr < 0.01 for s in samples) < 95  # A third, not 1%.


def _declaring(name):
    def build(hp):
        hp.Int(name, 1, 2)
        return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3)])

    return build


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ranges": {"model": ["logreg", "cnnn"]}}, "can give model=cnnn, but"),
        ({"ranges": {"clients_per_round": [2, 999]}}, "clients_per_round=999, but"),
        ({"objective": "eval_mae"}, "classification, which has no eval_mae"),
        ({"settings": {"eval_fraction": 0}}, "needs held-out records"),
        ({"hypermodel": _declaring("width")}, r"labels need \(10,\)"),
        ({"hypermodel": _declaring("status")}, "trials.csv needs that name"),
        ({"hypermodel": _declaring("image_size")}, "the same for every trial"),
        (
            {
                "ranges": {},
                "hypermodel": lambda hp: hp.Float("a", 0, 1),
                "oracle": "grid",
            },
            "declares 'a': a grid needs a step",
        ),
        ({"hypermodel": kt.HyperModel}, "must be a keras_tuner.HyperModel"),
    ],
)
def test_what_does_not_fit_the_data_is_found_before_any_trial(
    make_search, arguments, cause
):
    search = make_search(**arguments)
    source = population.read(search.settings(search.first_values()))
    with pytest.raises(tffrun.Error, match=cause):
        preflight.check(search, source)


def test_a_folder_takes_only_its_own_search_and_one_chief(make_search):
    search = make_search()
    folder = SearchFolder(search.out)

    def refusal(other, digest="a"):
        with pytest.raises(tffrun.Error) as caught, folder.claim(other, {"it": digest}):
            pass
        return str(caught.value)

    with folder.claim(search, {"it": "a"}):
        assert "Another run is using" in refusal(search)
    with folder.claim(dataclasses.replace(search, trials=99), {"it": "a"}):
        pass
    changed = make_search({"client_lr": "log:0.01:1"}, {"epochs": 2})
    assert "was log:0.001:1.0 and is now log:0.01:1.0" in refusal(changed)
    assert "epochs was unset and is now 2" in refusal(changed)
    assert "the content of it has changed" in refusal(search, "b")

    file = folder.path / "search.json"
    stored = json.loads(file.read_text())
    assert "seeds was unset and is now 1,2" in refusal(make_search(seeds=(1, 2)))
    # Only what was given is stored, so settings that come later have their defaults.
    assert stored["definition"].keys() == {"client_lr", "oracle", "objective"}
    file.write_text(json.dumps(stored | {"format_version": 2}))
    with folder.claim(search, {"it": "a"}):
        assert json.loads(file.read_text())["format_version"] == 6
    file.write_text(json.dumps(stored | {"format_version": 7}))
    assert "is in format 7" in refusal(search)
    file.rename(folder.path / "notes.json")
    assert "is not empty" in refusal(search)


def test_a_searched_seed_is_accepted_with_a_pointer_to_seeds(make_search, caplog):
    with roles._ledger(make_search({"seed": [1, 2]}, {"model": "logreg"})) as ledger:
        ledger.arrive("tuner")
        assert ledger.create_trial("tuner").hyperparameters["seed"] in (1, 2)
    assert "use --seeds=1,2,3" in caplog.text
