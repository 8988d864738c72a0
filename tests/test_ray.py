import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tffrun

LOOPBACK_ONLY = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("ray"), reason="needs the `ray` extra"
)


@pytest.fixture(scope="module")
def seen():
    """What a driver saw on a Ray of its own, which can reach no other host."""
    try:
        subprocess.run([*LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace can be made here")

    # Ray's socket paths would be too long under pytest's folders.
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        private = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then listens on loopback.
        }
        driver = subprocess.run(
            [*LOOPBACK_ONLY, sys.executable, "-m", "tests.ray_driver"],
            cwd=Path(__file__).parents[1],
            env=os.environ | private,
            capture_output=True,
            text=True,
        )
    assert driver.returncode == 0, driver.stderr
    assert "Unhandled error" not in driver.stderr
    return json.loads(driver.stdout.splitlines()[-1])


@pytest.mark.parametrize("victim", ["worker", "actor"])
def test_a_death_mid_run_loses_no_client_and_the_worker_comes_back(seen, victim):
    assert seen[victim] == {"total": sum(n * n for n in range(8)), "workers": 2}


def test_workers_on_ray_need_a_token(seen):
    assert "needs a token" in seen["stranger"]


def test_closing_the_cluster_ends_its_workers(seen):
    assert seen["left"] == 0


def test_on_ray_starts_no_ray_of_its_own():
    with pytest.raises(tffrun.Error, match=r"Call ray\.init\(\) first"):
        tffrun.on_ray()
