"""Compiles a round of each workload for an H100, on a machine that has no GPU.

Nothing runs. The engine's own code sizes the groups and makes its calls, and each call
is compiled by XLA's GPU compiler and counted. It needs JAX's CUDA plug-in, which the
`cuda` extra brings. `scripts/test` puts a smaller copy into `.venv-dev`.
"""

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path

from benchmarks.speed.workloads import ON_A_GPU, WORKLOADS

KEPT_APART = Path(sys.prefix, "gpu_compiler")  # Where `scripts/test` has the plug-in.


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks.gpu_compile", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=ON_A_GPU)
    parser.add_argument("--clients", nargs="+", type=int, default=[10, 100, 1000])
    parser.add_argument("--gigabytes", type=int, default=80, help="The card's memory.")
    parser.add_argument("--json", type=Path, help="Write the counts to this file.")
    given = parser.parse_args()
    if min(given.gigabytes, *given.clients) < 1:
        parser.error("--gigabytes and --clients must be at least 1.")
    if given.json and not given.json.parent.is_dir():
        parser.error(f"Cannot write {given.json}: its folder does not exist.")
    sys.path.append(str(KEPT_APART))
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        parser.error("JAX's CUDA plug-in is missing. Install tffrun's `cuda` extra.")

    os.environ["JAX_PLATFORMS"] = "cpu"  # Only the plug-in's compiler is wanted.
    from tffrun.launch import startup

    startup.load_driver()
    from benchmarks.gpu_compile import rounds

    counts = rounds.report(given.workloads, given.clients, given.gigabytes * 2**30)
    if given.json:
        given.json.write_text(json.dumps(counts, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
