"""Records each workload's lowered pass, and runs the recording on a GPU.

`record` needs all of tffrun. `run` needs only JAX, NumPy and this repository. It checks
the answer against the CPU's, and times rounds, beside a plain loop in PyTorch if that
is installed. Run only recordings that you trust: they are pickles.
"""

import argparse
import sys
import types
from pathlib import Path

from benchmarks.speed.workloads import ON_A_GPU, WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks.replay", description=__doc__)
    parser.add_argument("action", choices=["record", "run"])
    parser.add_argument("--file", type=Path, default=Path("replay.recording"))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--data", help="Fashion-MNIST's folder. By default, noise.")
    parser.add_argument("--clients", nargs="+", type=int, default=[10, 100, 1000])
    parser.add_argument("--rounds", type=int, default=3, help="How many to time.")
    given = parser.parse_args()
    if min(given.rounds, *given.clients) < 1:
        parser.error("--rounds and --clients must be at least 1.")

    if given.action == "record":
        if not given.file.parent.is_dir():
            parser.error(f"Cannot write {given.file}: its folder does not exist.")
        from tffrun.launch import startup

        startup.load_driver()
        from benchmarks.replay import record

        record.write(given.file, given.workloads or ON_A_GPU, given.data)
        return 0

    if not given.file.is_file():
        parser.error(f"There is no {given.file}. Make it with `record`.")
    # The package's own `__init__` brings in the driver, and with it gRPC.
    sys.modules["tffrun"] = package = types.ModuleType("tffrun")
    package.__path__ = [str(Path(__file__).parents[2] / "tffrun")]
    from benchmarks.replay import run

    return run.report(given.file, given.workloads, given.clients, given.rounds)


if __name__ == "__main__":
    sys.exit(main())
