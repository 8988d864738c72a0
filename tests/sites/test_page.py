"""The commands of docs/sites.md, on five hosts that are network namespaces."""

import contextlib
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from tests import network
from tests.sites.conftest import patients

ROOT = Path(__file__).parents[2]
COMMANDS = re.findall(r"```sh\n([^`]*)```", (ROOT / "docs/sites.md").read_text())
SITE_KEY, DRIVER_KEY, ROSTER, WORKER, TRAIN, PREDICT = COMMANDS
SITES = "east", "north", "south", "west"
HOSTS = {name: f"10.78.0.{n}" for n, name in enumerate(["driver", *SITES], 1)}


@pytest.mark.timeout(900)
def test_three_commands_each_lead_to_a_model_at_every_site(tmp_path):
    def start(host, command, **options):
        command = command.replace("driver.example", HOSTS["driver"])
        command = command if host == "driver" else command.replace("north", host)
        line = [*on(host), "bash", "-ec", f"exec {command}"]
        return subprocess.Popen(line, cwd=tmp_path / host, text=True, **options)

    def run(host, command):
        with start(
            host, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as done:
            printed = done.communicate()[0]
        assert done.returncode == 0, printed
        return printed

    for seed, host in enumerate(HOSTS):
        (tmp_path / host).mkdir()
        table = patients(seed, 300).rename(columns={"label": "outcome"})
        if host != "driver":
            table[:250].to_csv(tmp_path / host / "records.csv", index=False)
            table[250:].to_csv(tmp_path / host / "new_patients.csv", index=False)

    with contextlib.ExitStack() as stack:
        on = stack.enter_context(network.hosts(HOSTS))
        stack.enter_context(network.firewalls(on, SITES))
        made = {site: run(site, SITE_KEY) for site in SITES}
        run("driver", DRIVER_KEY)
        for site in SITES:
            shutil.copy(tmp_path / site / f"{site}.pem", tmp_path / "driver")
        run("driver", ROSTER)
        for site in SITES:
            shutil.copy(tmp_path / "driver/roster.pem", tmp_path / site)
            stack.callback(stack.enter_context(start(site, WORKER)).kill)
        trained = run("driver", TRAIN)
        run("north", PREDICT)

    assert "The model is now also at east, north, south, west." in trained
    assert [path.name for path in (tmp_path / "driver").glob("*.key")] == ["driver.key"]
    model = (tmp_path / "driver/study/model.keras").read_bytes()
    for site in SITES:
        home = tmp_path / site
        assert stat.S_IMODE((home / f"{site}.key").stat().st_mode) == 0o600
        assert made[site].partition("fingerprint is ")[2].strip() in trained
        assert (home / "model/model.keras").read_bytes() == model
        assert pd.read_csv(home / "model/scores.csv").auc[0] > 0.7
        assert set(pd.read_json(home / "audit.jsonl", lines=True).caller_name) == {
            "driver"
        }
    predicted = pd.read_csv(tmp_path / "north/predictions.csv").prediction
    assert (
        predicted == pd.read_csv(tmp_path / "north/new_patients.csv").outcome
    ).mean() > 0.7


def test_the_unit_for_a_site_has_the_pages_flags():
    unit = (ROOT / "workers/deploy/tffrun-site.service").read_text()
    started = unit[unit.index("ExecStart=") : unit.index("Restart=")]

    assert set(re.findall(r"--\w+", started)) == set(re.findall(r"--\w+", WORKER))


@pytest.mark.parametrize(
    "names, reason",
    [
        (["north"], "exists already"),
        (["a b"], "letters, digits"),
        ([], "Give one name"),
    ],
)
def test_keygen_refuses_a_bad_name_and_replaces_no_key(tmp_path, names, reason):
    (tmp_path / "north.key").write_text("kept")

    done = subprocess.run(["tffrun-keygen", *names], cwd=tmp_path, capture_output=True)

    assert done.returncode == 1 and reason.encode() in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
