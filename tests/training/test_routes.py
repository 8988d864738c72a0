"""The same records give the same run, in any format and wherever they are kept."""

import json

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.trainer import surveyed
from tffrun.records.statistics import Question

LABELS = {
    "words": lambda rng, n: rng.choice(
        ["no", "yes", "maybe", None], n, p=[0.4, 0.3, 0.2, 0.1]
    ),
    "grades": lambda rng, n: rng.integers(3, size=n),
    "amounts": lambda rng, n: rng.normal(50, 9, n).round(2),
}


def generated(seed):
    """Returns a table with columns of each kind, and clients from one record up."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 9, 25], rng.integers(12, 25))
    count = sizes.sum()
    days = pd.Timestamp(rng.integers(1500, 2300), 1, 1) + pd.to_timedelta(
        rng.integers(400, size=count), "D"
    ).as_unit("s")
    columns = {
        "visit": np.concatenate([np.arange(size) for size in sizes]),
        "record": rng.permutation(count) + 1000,
        "mass": 1000 + 1e-4 * rng.normal(size=count),
        "dose": np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(size=count)),
        "share": rng.random(count).astype("f4"),
        "ward": rng.choice(["east", "süd", "a, b", None], count),
        "name": [f"Name {n}" for n in range(count)],
        "smokes": rng.random(count) < 0.5,
        "seen": days.strftime(["%Y-%m-%d", "%d %b %Y", "%d.%m.%Y"][rng.integers(3)]),
        "sample_weight": rng.choice([0.5, 1, 2], count),
    }
    kept = [name for name in columns if rng.random() < 0.8 or name == "mass"]
    table = pd.DataFrame({name: columns[name] for name in rng.permutation(kept)})
    table["label"] = list(LABELS.values())[seed % len(LABELS)](rng, count)
    return table.assign(who=np.repeat([f"p{n}" for n in range(len(sizes))], sizes))


def routes(table, folder):
    """Yields the settings of each way in which the driver can get at a table."""
    table.to_csv(folder / "all.csv", index=False)
    table.to_parquet(folder / "all.parquet", row_group_size=50)
    for data in folder / "all.csv", folder / "all.parquet", table:
        yield {"data": data, "client_column": "who"}
    # A sample that is as large as the data still reads a client at a time.
    yield {"data": folder / "all.parquet", "client_column": "who", "survey_clients": 99}


def assert_alike(one, other):
    """Sums may differ in their last bits, as sites add theirs up in another order."""
    if isinstance(one, dict):
        assert list(one) == list(other)
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list):
        for pair in zip(one, other, strict=True):
            assert_alike(*pair)
    else:
        assert one == (pytest.approx(other, 1e-9) if isinstance(one, float) else other)


def sorted_json(encoding):
    return json.loads(json.dumps(encoding, sort_keys=True))


@pytest.mark.parametrize("seed", range(24))
def test_every_route_on_the_driver_gives_one_schema_split_and_encoding(tmp_path, seed):
    def found(settings):
        clients, encoding = surveyed(**settings, seed=seed)
        sides = (
            ask(Question(counted=["mass"])).counts
            for ask in (clients.survey.train, clients.survey.held_out)
        )
        return sorted_json(
            [encoding.to_json(), *(list(each["mass"]) for each in sides)]
        )

    first, *others = map(found, routes(generated(seed), tmp_path))

    assert first[1] and first[2] and not set(first[1]) & set(first[2])
    assert others == [first] * 3


@pytest.mark.parametrize("seed", range(3))
def test_sites_and_the_driver_give_one_encoding_split_and_model(
    start_worker, tmp_path, seed
):
    table = generated(seed)
    at_first = table.who < "p15"
    table[at_first].to_csv(tmp_path / "one.csv", index=False)
    table[~at_first].iloc[:, ::-1].to_parquet(tmp_path / "two.parquet")
    flags = "--client_column=who", "--min_count=1"
    sites = [
        start_worker(f"--data={tmp_path / n}", "--noguarded", *flags)
        for n in ("one.csv", "two.parquet")
    ]
    # With one batch a client, the order of its records does not matter.
    shared = {"model": "logreg", "rounds": 3, "batch_size": 25, "clients_per_round": 5}
    shared |= {"seed": seed, "eval_clients": True, "progress": False}

    with tffrun.connect([site.address for site in sites]) as cluster:
        first, *others = (
            tffrun.train(cluster, **settings, **shared, out=tmp_path / str(number))
            for number, settings in enumerate(
                [{"data": "workers"}, *routes(table, tmp_path)]
            )
        )

    for other in others:
        encodings = (
            json.loads((run.out / "encoding.json").read_text())
            for run in (first, other)
        )
        assert_alike(*map(sorted_json, encodings))
        # At sites, AUC is reported whether or not a class is rare.
        ours, theirs = (pd.read_csv(run.out / "clients.csv") for run in (first, other))
        pd.testing.assert_frame_equal(
            ours[theirs.columns], theirs, rtol=1e-4, atol=1e-5
        )
        for pair in zip(
            first.model.trainable_weights, other.model.trainable_weights, strict=True
        ):
            np.testing.assert_allclose(*pair, atol=1e-5)


def test_sites_may_use_the_same_ids(start_worker, tmp_path):
    sites = []
    for name, low in ("north", 0), ("south", 100):
        (tmp_path / name).mkdir()
        table = pd.DataFrame({"x": np.arange(20) / 2 + low, "label": ["a", "b"] * 10})
        table.to_csv(tmp_path / name / "records.csv", index=False)
        sites.append(start_worker(f"--data={tmp_path / name}/records.csv").address)

    with tffrun.connect(sites) as cluster:
        plan = tffrun.train(cluster, data="workers", eval_fraction=0, dry_run=True)
        assert cluster.client_data().sizes == {f"records@{site}": 20 for site in sites}

    assert plan.settings["clients"] == 2
    assert plan.encoding["numbers"]["x"]["mean"] == pytest.approx(54.75)


def test_predicting_knows_the_sites_codes_for_no_value(start_worker, tmp_path):
    table = pd.DataFrame({"bmi": np.r_[-999, 20:49], "label": ["a", "b"] * 15})
    table.to_csv(tmp_path / "a.csv", index=False)
    site = start_worker(f"--data={tmp_path}/a.csv", "--missing_values=bmi:-999")
    with tffrun.connect([site.address]) as cluster:
        run = tffrun.train(cluster, data="workers", rounds=1, out=tmp_path / "run")

    tffrun.predict(run.out, table, tmp_path / "coded.csv")
    tffrun.predict(run.out, table.replace(-999, np.nan), tmp_path / "empty.csv")

    assert (tmp_path / "coded.csv").read_text() == (tmp_path / "empty.csv").read_text()
