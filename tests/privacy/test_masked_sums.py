"""TFF programs and the trainer on real sites, whose sums are masked unasked."""

import collections
import signal
import types

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy import stats

import tffrun
from tests.computations import at_clients, type_of
from tests.sites.conftest import Consortium, patients
from tests.sites.test_quorum import (
    ALL,
    NAMES,
    SETTINGS,
    TABLES,
    TWO,
    assert_is_gradient_descent,
)
from tests.workers import wait_until
from tffrun.driver import asking, masked_sums
from tffrun.transport import service

AGES = np.array([table.age.sum() for table in TABLES.values()])
COUNTS = np.array([len(table) for table in TABLES.values()])


def start(sites, name, table=None):
    sites.start(name, table, f"--audit_log={sites.folder}/{name}.jsonl")


@pytest.fixture(scope="module")
def sites(tmp_path_factory, start_lasting_worker):
    with Consortium(tmp_path_factory.mktemp("sites"), start_lasting_worker) as made:
        for name, table in TABLES.items():
            start(made, name, table)
        yield made


@pytest.fixture
def held(sites):
    """`run` gives a site's sum of ages and count to `local`, and that to `combine`."""
    with sites.listen(NAMES) as cluster:
        data = cluster.client_data()
        datasets = list(map(data.create_tf_dataset_for_client, data.client_ids))

        def run(local, combine=tff.federated_sum, count=3):
            @tff.tensorflow.computation(type_of(datasets[0]))
            def at_site(rows):
                first = np.float64(0), 0
                return local(
                    *rows.reduce(first, lambda s, r: (s[0] + r["age"], s[1] + 1))
                )

            return tff.federated_computation(
                lambda each: combine(tff.federated_map(at_site, each)),
                at_clients(type_of(datasets[0])),
            )(datasets[:count])

        def lines(call):
            log = pd.read_json(sites.folder / "east.jsonl", lines=True)
            return log[log.call == call]

        yield types.SimpleNamespace(run=run, lines=lines)


def test_sums_and_means_of_any_size_are_those_of_numpy(held):
    ramp = np.linspace(-1, 1, 3000)

    def local(ages, count):
        scaled = [tf.cast(ages * size * ramp, tf.float32) for size in (1e-20, 1, 1e20)]
        return scaled, ages, tf.cast(count, tf.int64) * 2**50

    arrays, ages, count = held.run(local)
    mean = held.run(
        lambda a, n: (a / tf.cast(n, a.dtype), n), lambda v: tff.federated_mean(*v)
    )

    for found, size in zip(arrays, (1e-20, 1, 1e20), strict=True):
        np.testing.assert_allclose(found, AGES.sum() * size * ramp, rtol=2e-7)
    assert (ages, count) == (pytest.approx(AGES.sum(), 1e-14), COUNTS.sum() * 2**50)
    assert mean == pytest.approx(AGES.sum() / COUNTS.sum())
    assert held.lines("Run").masked[-2:].all() and held.lines("Sum").masked.all()


def test_a_sum_is_masked_beside_a_maximum_which_is_not(held, sites):
    wire = sites.switches["east"].from_worker
    wire.clear()

    found = held.run(
        lambda ages, _: (tf.round(ages), tf.round(ages) + 0.5),
        lambda both: (tff.federated_sum(both[0]), tff.federated_max(both[1])),
    )

    assert tuple(found) == (AGES.round().sum(), AGES.round().max() + 0.5)
    assert (AGES[0].round() + 0.5).tobytes() in wire
    assert AGES[0].round().tobytes() not in wire
    assert not held.lines("Run").masked.iloc[-1]


def test_what_a_site_sends_is_uniform_and_new_each_time(held, sites):
    def sent():
        (wire := sites.switches["east"].from_worker).clear()
        assert (held.run(lambda *_: tf.ones(50_000)) == 3).all()
        return bytes(wire[len(wire) // 2 :][:60_000])

    first, second = sent(), sent()

    # Among them are some 40 bytes of the headers of HTTP/2.
    assert stats.chisquare(np.bincount(np.frombuffer(first, np.uint8)))[1] > 1e-9
    assert first[99:115] not in second and first[9999:10015] not in second


@pytest.mark.parametrize(
    "local, reason",
    [
        (lambda ages, _: tf.fill([2000], tf.sqrt(10_000 - ages)), "NaN or infinite"),
        (lambda *_: np.float32(2e38), "does not fit in float32"),
        (lambda *_: 2**30, "does not fit in int32"),
    ],
)
def test_nan_and_overflow_are_errors(held, local, reason):
    with pytest.raises(tffrun.Error, match=reason):
        held.run(local)


def pair(_, count):
    return collections.OrderedDict(a=count, b=tf.stack([count, -count]))


def modular(value):
    return tff.backends.mapreduce.federated_secure_modular_sum(value, 7)


def test_secure_sums_give_what_tffs_simulation_gives(held, addresses):
    def all_three(value):
        limits = collections.OrderedDict(a=300, b=999)
        bounded = tff.federated_secure_sum(value, limits)
        return bounded, tff.federated_secure_sum_bitwidth(value, 9), modular(value)

    found = held.run(pair, all_three)

    assert held.lines("Run").masked.iloc[-1]
    kind = at_clients(
        collections.OrderedDict(a=np.int32, b=tff.TensorType(np.int32, [2]))
    )
    with tffrun.connect(addresses, simulate_secure_sums=True):
        values = [pair(0, int(count)) for count in COUNTS]
        expected = tff.federated_computation(all_three, kind)(values)
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    "combine, count, reason",
    [
        (
            lambda v: tff.federated_secure_sum(v, 299),
            3,
            "larger than maximum specified",
        ),
        (lambda v: tff.federated_secure_sum_bitwidth(v, 8), 3, "larger than maximum"),
        (lambda v: tff.federated_secure_sum_bitwidth(v, 63), 3, "maximum bitwidth 62"),
        (modular, 1, "needs clients at two or more sites"),
    ],
)
def test_a_secure_sum_is_refused(held, combine, count, reason):
    with pytest.raises(tffrun.Error, match=reason):
        held.run(pair, combine, count)


def test_tffs_secure_aggregator_trains(sites, tmp_path):
    given = {"aggregator": tff.learning.secure_aggregator(zeroing=False), "rounds": 2}
    with sites.listen(NAMES) as cluster:
        settings = SETTINGS | {"client_lr": 0.1, "eval_fraction": 0}
        secure = tffrun.train(cluster, **settings, **given, out=tmp_path / "a")
        plain = tffrun.train(cluster, **settings, rounds=2, out=tmp_path / "b")

    for ours, theirs in zip(
        *(r.model.get_weights() for r in (secure, plain)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_survey_is_exact_and_shows_no_sites_means(sites, tmp_path, monkeypatch):
    ask, answers = asking.ask, []

    def noting(*arguments):
        answers.append((reply := ask(*arguments)).answer.content)
        return reply

    monkeypatch.setattr(asking, "ask", noting)
    with sites.listen(NAMES) as cluster:
        plan = tffrun.train(cluster, **SETTINGS, eval_fraction=0, dry_run=True)

    pooled = pd.concat(TABLES.values())
    assert plan.encoding["numbers"]["age"] == pytest.approx(
        {"mean": pooled.age.mean(), "deviation": pooled.age.std(ddof=0)}, rel=1e-14
    )
    assert (
        plan.encoding["class_counts"]
        == pooled.label.value_counts().sort_index().tolist()
    )
    assert "admitted" in "".join(answers)
    for table in TABLES.values():
        assert str(table.age.mean())[:5] not in "".join(answers)
        assert f'"admitted", {sum(table.label == "admitted")}' not in "".join(answers)


# test_quorum.py loses a site before it has made its offer.
@pytest.mark.parametrize("step, in_round_2", [("_shares", TWO), ("_unsealed", ALL)])
@pytest.mark.parametrize("fault", ["killed", "frozen", "late"])
def test_a_site_that_is_lost_within_a_sum_counts_once_or_not_at_all(
    sites, tmp_path, monkeypatch, step, in_round_2, fault
):
    ask, unsealed, rounds = asking.ask, collections.defaultdict(set), [0]
    plain, switch = getattr(masked_sums.MaskedSum, step), sites.switches["south"]

    def noting(link, method, request, *others):
        if method == service.SUM and request.wants_seal:
            unsealed[request.claims.round].add(len(request.offers))
        return ask(link, method, request, *others)

    def failing(self, *arguments, **options):
        if rounds == [1]:
            rounds[0], process = None, sites.workers["south"].process
            {
                "killed": process.kill,
                "frozen": lambda: process.send_signal(signal.SIGSTOP),
                "late": lambda: switch.hold("replies"),
            }[fault]()
        return plain(self, *arguments, **options)

    def on_round(row):
        rounds[0] = row["round"]
        if row["round"] == 2:
            if fault == "killed":
                start(sites, "south")
            else:
                sites.workers["south"].process.send_signal(signal.SIGCONT)
            switch.release()
            sites.put_through("south")
            holders = cluster.holders()
            wait_until(lambda: holders.refresh() or "south" in holders.present())

    monkeypatch.setattr(asking, "ask", noting)
    monkeypatch.setattr(masked_sums.MaskedSum, step, failing)
    with sites.listen(NAMES, quorum=2, heartbeat_timeout=4) as cluster:
        wait_until(lambda: len(cluster.holders().present()) == 3)
        result = tffrun.train(
            cluster,
            **SETTINGS,
            eval_fraction=0,
            rounds=3,
            out=tmp_path,
            on_round=on_round,
        )

    assert_is_gradient_descent(result, [ALL, in_round_2, ALL])
    assert unsealed[2] == {in_round_2.count(";") + 1}


def test_without_a_quorum_a_site_that_restarts_within_a_sum_is_waited_for(
    sites, held, monkeypatch
):
    shares, tries = masked_sums.MaskedSum._shares, []

    def restarting(self, *arguments, **options):
        if not tries:
            sites.workers["south"].process.kill()
            start(sites, "south")
        tries.append({offer.key for offer in self.offers.values()})
        return shares(self, *arguments, **options)

    monkeypatch.setattr(masked_sums.MaskedSum, "_shares", restarting)

    assert held.run(lambda _, count: count) == COUNTS.sum()
    assert len(tries) == 2 and not tries[0] & tries[1]


def test_a_site_with_min_sites_sends_nothing_but_masked_sums(
    sites, consortium, tmp_path
):
    log = tmp_path / "audit.jsonl"
    table = patients(5).assign(ward=np.arange(200) % 4)
    flags = "--client_column=ward", f"--audit_log={log}"
    consortium.start("strict", table, "--min_sites=2", *flags)
    consortium.start("other", patients(6))
    with consortium.listen(["strict", "other"]) as cluster:
        result = tffrun.train(
            cluster,
            data="workers",
            rounds=5,
            clients_per_round=1,
            metrics=["auc"],
            out=tmp_path / "run",
        )
        lines = pd.read_json(log, lines=True)
        data = cluster.client_data()
        datasets = list(map(data.create_tf_dataset_for_client, data.client_ids))
        count = tff.tensorflow.computation(
            lambda rows: rows.reduce(0, lambda n, _: n + 1), type_of(datasets[0])
        )
        for combine, some in (
            (tff.federated_sum, datasets[:4]),
            (tff.federated_max, datasets),
        ):
            program = tff.federated_computation(
                lambda each: combine(tff.federated_map(count, each)),  # noqa: B023
                at_clients(type_of(datasets[0])),
            )
            with pytest.raises(tffrun.Error, match="masked sum over 2 or more sites"):
                program(some)
    consortium.start("late", patients(7))
    with consortium.listen(["strict", "other", "late"], quorum=2) as cluster:
        settings = {"data": "workers", "rounds": 5, "clients_per_round": 1}
        again = tffrun.train(cluster, **settings, metrics=["auc"], out=tmp_path / "run")
        assert again.history == result.history
        with pytest.raises(tffrun.Error, match="same round over other sites"):
            tffrun.train(cluster, **settings, dry_run=True)
    with (
        consortium.listen(["strict"]) as cluster,
        pytest.raises(tffrun.Error, match="strict has --min_sites=2"),
    ):
        tffrun.train(cluster, data="workers", out=tmp_path / "alone")

    assert result.history[-1]["eval_auc"] > 0.7
    assert lines[lines.call == "Run"].masked.tolist() == [True] * 6
