import fcntl
import subprocess
import sys

import pytest

import tffrun
from tffrun.runs import lock


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    with lock.held(tmp_path):
        with pytest.raises(tffrun.Error, match="Another run"), lock.held(tmp_path):
            pass
        with (tmp_path / ".lock").open("a") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with (tmp_path / ".lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(tffrun.Error, match="Another run"), lock.held(tmp_path):
            pass


def test_a_killed_holder_lets_go(tmp_path):
    script = (
        "import pathlib; from tffrun.runs import lock\n"
        "with lock.held(pathlib.Path()): input('held\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as it:
        assert it.stdout.readline() == b"held\n"
        with pytest.raises(tffrun.Error, match="Another run"), lock.held(tmp_path):
            pass
        it.kill()
        it.wait()
    with lock.held(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]
