"""Runs an unchanged TFF program on tffrun's workers.

Usage: tffrun [--workers=a:8000,b:8000 | --local_workers=N] script.py [ARGS]
       tffrun [FLAGS] -m module [ARGS]
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

from absl import flags

from tffrun import errors
from tffrun.commands import cluster_flags, entry, hints


def main() -> None:
    values = flags.FlagValues()
    cluster_flags.define(values)
    flags.DEFINE_bool(
        "module",
        False,
        "The program is a module's name. Short form: -m.",
        short_name="m",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "simulate_secure_sums",
        False,
        "Compute secure sums in the clear where sites cannot mask them.",
        flag_values=values,
    )
    entry.run(lambda argv: _run(argv, values), values, __doc__, takes_arguments=True)


def _run(argv: list[str], values: flags.FlagValues) -> int:
    if not argv:
        raise errors.Error("Name a script to run, or a module with -m. See --help.")
    program = argv[0]
    if values.module:
        folder = os.getcwd()
        _check_module(program, folder)
    elif os.path.exists(program):
        folder = os.path.dirname(os.path.realpath(program))
    else:
        raise errors.Error(f"There is no script {program}.")

    secure = values.simulate_secure_sums
    with cluster_flags.open_cluster(values, simulate_secure_sums=secure) as cluster:
        from tffrun.driver import takeover

        takeover.redirect_stock_contexts(cluster.executor_factory)
        sys.argv, sys.path[0] = argv, folder
        try:
            if values.module:
                runpy.run_module(program, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(program, run_name="__main__")
        except Exception as error:
            _report(error)
            if hint := hints.for_error(error):
                print(f"tffrun: {hint}", file=sys.stderr)
            return 1
    return 0


def _check_module(name: str, folder: str) -> None:
    """Finds a slip before any worker starts, and so imports nothing."""
    package = name.partition(".")[0]
    if not package or not (
        importlib.machinery.PathFinder.find_spec(package, [folder])
        or importlib.util.find_spec(package)
    ):
        raise errors.Error(f"There is no module {name}.")


def _report(error: Exception) -> None:
    """Prints the traceback that Python would have, which starts in the program."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
