import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tffrun.driver import status
from tffrun.launch import discovery

TFFRUN = Path(sys.executable).with_name("tffrun")

PROGRAM = """
import asyncio, json, sys

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff
from absl import app, flags

import neighbour

# TensorFlow refuses this once it has started.
tf.config.threading.set_inter_op_parallelism_threads(3)

flags.DEFINE_integer("workers", 0, "Its own flag, with the name of one of tffrun's.")

@tff.federated_computation
def count_clients():
    one = tff.tensorflow.computation(lambda: 1)
    return tff.federated_sum(tff.federated_eval(one, tff.CLIENTS))

@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def secure_sum(numbers):
    return tff.federated_secure_sum(numbers, 100)

def main(arguments):
    seen = {"argv": sys.argv, "flag": flags.FLAGS.workers, "rest": arguments[1:]}
    tff.backends.native.set_sync_local_cpp_execution_context(default_num_clients=5)
    seen["sync"] = int(count_clients())
    tff.backends.native.set_async_local_cpp_execution_context(default_num_clients=7)
    seen["async"] = int(asyncio.run(count_clients()))
    tff.backends.test.set_sync_test_cpp_execution_context()
    seen["secure"] = int(secure_sum([20, 22]))
    seen["children"] = [child.name() for child in psutil.Process().children()]
    print(json.dumps(seen))
    return neighbour.EXIT_CODE

if __name__ == "__main__":
    app.run(main)
"""
ARGUMENTS = ["--workers=3", "two words", "--", "--help", "-m", "--flagfile=none"]


def tffrun(*arguments, cwd, **environment):
    return subprocess.run(
        [TFFRUN, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def finished_clients(addresses):
    statuses = status.ask(discovery.find(addresses), timeout=30)
    return sum(worker.finished_clients for worker in statuses)


@pytest.fixture(scope="module")
def script_run(addresses, tmp_path_factory):
    """Returns the process, what the script saw, and how many clients workers ran."""
    folder = tmp_path_factory.mktemp("script")
    (folder / "code").mkdir()
    (folder / "code/program.py").write_text(PROGRAM)
    (folder / "code/neighbour.py").write_text("EXIT_CODE = 23\n")
    before = finished_clients(addresses)
    workers = f"--workers={','.join(addresses)}"
    done = tffrun(workers, "code/program.py", *ARGUMENTS, cwd=folder)
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout), finished_clients(addresses) - before


def test_a_script_that_sets_up_stock_contexts_runs_on_the_workers(script_run):
    _, seen, clients = script_run
    assert (seen["sync"], seen["async"], seen["secure"]) == (5, 7, 42)
    assert clients == 5 + 7 + 2
    assert seen["children"] == []


def test_arguments_reach_the_script_even_if_they_look_like_our_flags(script_run):
    _, seen, _ = script_run
    assert seen["argv"] == ["code/program.py", *ARGUMENTS]
    assert seen["flag"] == 3
    assert seen["rest"] == ["two words", "--help", "-m", "--flagfile=none"]


def test_the_exit_code_is_the_scripts_and_nothing_is_added(script_run):
    done, _, _ = script_run
    assert (done.returncode, done.stderr) == (23, "")


def test_a_module_that_fails_on_a_local_worker_keeps_its_traceback(tmp_path):
    (tmp_path / "package").mkdir()
    module = tmp_path / "package/failing.py"
    source = """\
        import sys
        import numpy as np, tensorflow as tf, tensorflow_federated as tff

        @tff.federated_computation(tff.FederatedType(np.str_, tff.CLIENTS))
        def parse(texts):
            to_number = tff.tensorflow.computation(lambda t: tf.strings.to_number(t))
            return tff.federated_map(to_number, texts)

        print(sys.argv[0])
        parse(sys.argv[1:])
    """
    module.write_text(textwrap.dedent(source))

    done = tffrun("--device=cpu", "-m", "package.failing", "1", "-x", cwd=tmp_path)

    assert (done.returncode, done.stdout) == (1, f"{module}\n")
    # A later TensorFlow first logs the failure on the worker.
    assert done.stderr[done.stderr.index("Traceback") :].splitlines()[:3] == [
        "Traceback (most recent call last):",
        f'  File "{module}", line 10, in <module>',
        "    parse(sys.argv[1:])",
    ]
    assert "ComputationError" in done.stderr
    assert "client 1" in done.stderr


def test_the_scripts_own_exception_is_printed_as_python_prints_it(addresses, tmp_path):
    script = tmp_path / "broken.py"
    script.write_text("def divide():\n    return 1 / 0\n\ndivide()\n")
    python = subprocess.run([sys.executable, script], capture_output=True, text=True)

    done = tffrun(script, cwd=tmp_path, TFFRUN_WORKERS=addresses[0])

    assert "ZeroDivisionError" in python.stderr
    assert (done.returncode, done.stderr) == (python.returncode, python.stderr)


def test_an_old_name_gets_todays_after_the_traceback(addresses, tmp_path):
    script = tmp_path / "old.py"
    script.write_text("import tensorflow_federated as tff\ntff.tf_computation(abs)\n")

    done = tffrun(script, cwd=tmp_path, TFFRUN_WORKERS=addresses[0])

    *_, error, hint = done.stderr.splitlines()
    assert done.returncode == 1
    assert error.startswith("AttributeError: module 'tensorflow_federated' has no")
    assert hint == (
        "tffrun: tff.tf_computation is from an older TFF. "
        "Use tff.tensorflow.computation."
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "Name a script to run, or a module with -m. See --help."),
        (["absent.py"], "There is no script absent.py."),
        (["-m", "absent.module"], "There is no module absent.module."),
        (["-m", ".relative"], "There is no module .relative."),
    ],
)
def test_a_slip_is_named_before_any_worker_is_sought(tmp_path, arguments, message):
    done = tffrun("--workers=127.0.0.1:1", "--timeout=0", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, f"tffrun: {message}\n")
