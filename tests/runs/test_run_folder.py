import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tffrun
from tffrun.apps.training.settings import Settings
from tffrun.runs import checkpoints
from tffrun.runs.choices import Choices
from tffrun.runs.run_folder import Record, RunFolder

DIGESTS = {"data": "1"}


def record(digests=DIGESTS, **settings):
    return Record(
        Settings(**{"data": "a.csv"} | settings).described(), Choices(), digests
    )


def checkpoint(rounds):
    leaves = [np.full(3, rounds, "f4"), np.array(b"text", object)]
    history = [{"round": n + 1} | {"eval_loss": 0.1} for n in range(rounds)]
    return checkpoints.Checkpoint(leaves, [{"round": 1}, *history[1:]])


def latest(run):
    return checkpoints.Series(run / "checkpoints").latest()


def claim(path, **changes):
    with RunFolder(path).claim(record(**changes)):
        return json.loads((path / "settings.json").read_text())


@pytest.fixture
def run(tmp_path):
    """A folder in which three rounds are done."""
    with RunFolder(tmp_path).claim(record()):
        series = checkpoints.Series(tmp_path / "checkpoints")
        for rounds in (1, 2, 3):
            series.save(checkpoint(rounds))
    return tmp_path


def test_more_rounds_and_a_moved_file_are_accepted(run):
    stored = claim(run, rounds=99, data="moved.csv")
    assert (stored["format_version"], stored["settings"]["rounds"]) == (6, 99)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1, "epochs": 2}, "--epochs was 1 and is now 2; --seed was 0"),
        ({"digests": {"data": "2"}}, "the content of --data has changed"),
        ({"digests": {"data": "2"}, "data": "b.csv"}, "--data was a.csv"),
        ({"rounds": 2}, "has done 3 rounds"),
    ],
)
def test_other_changes_are_refused_by_name_and_leave_no_mark(run, changes, message):
    before = (run / "settings.json").read_text()
    with pytest.raises(tffrun.Error, match=message):
        claim(run, **changes)
    assert (run / "settings.json").read_text() == before


def test_a_run_that_did_no_round_binds_nobody(tmp_path):
    claim(tmp_path)
    assert claim(tmp_path, seed=1)["settings"]["seed"] == 1


def test_a_second_run_in_the_folder_is_refused(run):
    refusal = pytest.raises(tffrun.Error, match="Another run is using")
    with RunFolder(run).claim(record()), refusal:
        claim(run)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.csv", "mine", "is not empty"),
        ("settings.json", "[]", "is not empty"),
        ("settings.json", '{"format_version": 7}', "is in format 7"),
    ],
)
def test_someone_elses_folder_is_left_as_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(tffrun.Error, match=message):
        claim(tmp_path)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {name: content}


def test_a_model_without_checkpoints_is_not_trained_over(tmp_path):
    claim(tmp_path)
    (tmp_path / "model.keras").touch()
    with pytest.raises(tffrun.Error, match="holds a model but no checkpoint"):
        claim(tmp_path)


def test_a_full_disk_stops_with_the_last_good_checkpoint(run):
    (run / "checkpoints/.draft-round-00000004.npz").symlink_to("/dev/full")
    with (
        pytest.raises(tffrun.Error, match=r"No space left.*round-00000003\.npz"),
        RunFolder(run).claim(record()),
    ):
        series = checkpoints.Series(run / "checkpoints")
        series.latest()
        series.save(checkpoint(4))
    assert latest(run).history == checkpoint(3).history
    assert len(list(run.glob("checkpoints/*.npz"))) == 2


def test_a_checkpoint_adds_only_its_new_rounds_to_the_history(run):
    log = run / "checkpoints/history.jsonl"
    before = log.read_bytes()
    log.write_bytes(before + b'{"round": 4, "eval_lo')  # A kill cut it short.
    series = checkpoints.Series(run / "checkpoints")
    series.latest()
    series.save(checkpoint(500))
    assert latest(run).history == checkpoint(500).history
    assert log.read_bytes().startswith(before)
    older, newer = checkpoints.paths(run / "checkpoints")
    assert older.stat().st_size == newer.stat().st_size
    log.write_bytes(log.read_bytes()[:-1])
    assert latest(run).history == checkpoint(3).history


def test_a_run_of_format_1_goes_on_as_it_began(cluster, format_1):
    settings = {"data": "visits.npz", "client_column": "site", "model": "logreg"}
    settings |= {"clients_per_round": 3, "server_optimizer": "adam", "eval_every": 1}
    (out,) = (format_1 / "runs").iterdir()
    before = pd.read_csv(out / "metrics.csv")
    encoding = json.loads((out / "encoding.json").read_text())

    assert tffrun.train(cluster, **settings, rounds=4).out.samefile(out)

    after, unbroken = pd.read_csv(out / "metrics.csv"), pd.read_csv("unbroken.csv")
    pd.testing.assert_frame_equal(after[:2], before)
    pd.testing.assert_frame_equal(after.assign(seconds=0), unbroken.assign(seconds=0))
    assert [row["round"] for row in latest(out).history] == [1, 2, 3, 4]
    now = json.loads((out / "encoding.json").read_text())
    assert now["numbers"]["age"] == pytest.approx(encoding["numbers"]["age"], 1e-12)
    assert json.loads((out / "settings.json").read_text())["format_version"] == 6


def test_a_killed_run_of_format_1_keeps_its_dates_and_ids_as_they_were(
    cluster, format_1
):
    settings = {
        "data": "dated.csv",
        "model": "logreg",
        "batch_size": 500,
        "out": "dated",
    }
    settings |= {"algorithm": "fedprox", "server_optimizer": "yogi", "eval_every": 1}
    losses = [
        row["eval_loss"] for row in tffrun.train(cluster, **settings, rounds=4).history
    ]
    assert losses == pytest.approx(pd.read_csv("dated-unbroken.csv").eval_loss.tolist())


def test_a_run_goes_on_with_the_encoding_that_it_stored(cluster, on_visits):
    tffrun.train(cluster, **on_visits, rounds=1)
    path = on_visits["out"] / "encoding.json"
    stored = json.loads(path.read_text())
    stored["numbers"]["age"]["mean"] = 123.0
    path.write_text(json.dumps(stored))

    assert (
        tffrun.train(**on_visits, dry_run=True).encoding["numbers"] == stored["numbers"]
    )


def test_frozen_weights_are_stored_once(cluster, on_visits, tmp_path):
    def model(shape, outputs):
        frozen = tf.keras.layers.Dense(20_000, trainable=False)
        head = [
            tf.keras.layers.Reshape([10, -1]),
            tf.keras.layers.GlobalAveragePooling1D("channels_first"),
        ]
        return tf.keras.Sequential([frozen, *head, tf.keras.layers.Dense(outputs)])

    settings = on_visits | {"model": model, "monitor": "loss", "eval_every": 1}
    unbroken = tffrun.train(cluster, **settings | {"out": tmp_path / "whole"}, rounds=3)
    tffrun.train(cluster, **settings, rounds=2)
    frozen = (on_visits["out"] / "checkpoints/frozen.npz").stat()
    resumed = tffrun.train(cluster, **settings, rounds=3)

    np.testing.assert_equal(resumed.model.get_weights(), unbroken.model.get_weights())
    assert (resumed.out / "checkpoints/frozen.npz").stat().st_ino == frozen.st_ino
    assert frozen.st_size > 4 * 4 * 20_000
    for path in checkpoints.paths(resumed.out / "checkpoints"):
        assert path.stat().st_size < 10_000


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, caplog):
    older, newer = checkpoints.paths(run / "checkpoints")
    newer.write_bytes(newer.read_bytes()[:200])
    leaves = latest(run).leaves
    assert [leaf.tolist() for leaf in leaves] == [[2, 2, 2], b"text"]
    assert f"{newer} is damaged" in caplog.text
    older.write_bytes(b"")
    with pytest.raises(tffrun.Error, match="No checkpoint"):
        latest(run)


def test_the_default_folder_is_the_same_for_a_run_that_can_resume():
    path = Settings(data="../a b.csv").default_out()
    assert path.parent.name == "runs" and path.name.startswith("a_b-")
    assert path == Settings(data="../a b.csv", rounds=7).default_out()
    assert path != Settings(data="../a b.csv", seed=7).default_out()


@pytest.mark.parametrize("data", ["driver's", "worker's"])
def test_seed_repeats_and_resumes_a_model_that_draws_to_the_bit(
    addresses, start_worker, on_visits, tmp_path, data
):
    def model(shape, outputs):
        noise = tf.keras.layers.Dropout(0.3)
        hidden = [tf.keras.layers.Dense(8), noise, tf.keras.layers.GaussianNoise(0.1)]
        return tf.keras.Sequential([*hidden, tf.keras.layers.Dense(outputs)])

    settings = on_visits | {"model": model, "seed": 3, "compression": True}
    if data == "worker's":
        flags = (
            f"--data={settings['data']}",
            f"--client_column={settings.pop('client_column')}",
        )
        addresses, settings["data"] = start_worker(*flags).address, "workers"

    def train(folder, rounds):
        with tffrun.connect(addresses) as cluster:
            out = {"out": tmp_path / folder, "rounds": rounds}
            return tffrun.train(cluster, **settings | out).model.get_weights()

    unbroken = train("unbroken", 2)
    train("broken", 1)

    np.testing.assert_equal(train("broken", 2), unbroken)
