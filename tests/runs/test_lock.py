import fcntl
import subprocess
import sys

import pytest

import tffrun
from tffrun.runs.run_folder import RunFolder


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    with RunFolder(tmp_path).locked():
        with (
            pytest.raises(tffrun.Error, match="Another run"),
            RunFolder(tmp_path).locked(),
        ):
            pass
        with (tmp_path / ".lock").open("a") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with (tmp_path / ".lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with (
            pytest.raises(tffrun.Error, match="Another run"),
            RunFolder(tmp_path).locked(),
        ):
            pass


def test_a_killed_holder_lets_go(tmp_path):
    script = (
        "import pathlib; from tffrun.runs.run_folder import RunFolder\n"
        "with RunFolder(pathlib.Path()).locked(): input('held\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as it:
        assert it.stdout.readline() == b"held\n"
        with (
            pytest.raises(tffrun.Error, match="Another run"),
            RunFolder(tmp_path).locked(),
        ):
            pass
        it.kill()
        it.wait()
    with RunFolder(tmp_path).locked():
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]
