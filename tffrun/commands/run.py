"""Runs an unchanged TFF program on tffrun's workers.

Usage: tffrun [--workers=a:8000,b:8000 | --local_workers=N] script.py [ARGS]
       tffrun [FLAGS] -m module [ARGS]
"""

import importlib.util
import os
import runpy
import sys

from absl import flags

from tffrun import errors
from tffrun.commands import cluster_flags, entry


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
        "Compute secure sums, in the clear.",
        flag_values=values,
    )
    entry.run(lambda argv: _run(argv, values), values, __doc__, takes_arguments=True)


def _run(argv: list[str], values: flags.FlagValues) -> None:
    if not argv:
        raise errors.Error("Name a script to run, or a module with -m. See --help.")
    program = argv[0]
    if not (values.module or os.path.exists(program)):
        raise errors.Error(f"There is no script {program}.")

    secure = values.simulate_secure_sums
    with cluster_flags.open_cluster(values, simulate_secure_sums=secure) as cluster:
        from tffrun.frontend import takeover

        takeover.redirect_stock_contexts(cluster.executor_factory)
        sys.argv = argv
        if values.module:
            sys.path[0] = os.getcwd()
            _check_module(program)
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(program))
            runpy.run_path(program, run_name="__main__")


def _check_module(name: str) -> None:
    if not importlib.util.find_spec(name.partition(".")[0]):
        raise errors.Error(f"There is no module {name}.")
