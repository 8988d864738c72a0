"""Times rounds of FedAvg on tffrun, stock TFF, Flower, pfl and hand-written loops.

Usage: python -m benchmarks.speed [--peers_python=PATH] [--plot=speed.png]

Each entry runs in a process of its own, in turn, and the whole is repeated. All start
from the same weights and train the same clients, so their losses should agree. A warm
figure is the median of the rounds after the first, and then of the repeats.
"""

import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from benchmarks.speed import fashion_mnist, launch, report
from benchmarks.speed.job import WAYS, Job, Measurement, save_inputs
from benchmarks.speed.workloads import WORKLOADS
from tffrun import errors
from tffrun.commands import entry
from tffrun.launch import startup

FLAGS = flags.FlagValues()


def _define_subset(name: str, choices: Sequence[str], description: str) -> None:
    flags.DEFINE_list(name, list(choices), description, flag_values=FLAGS)
    flags.register_validator(
        name,
        lambda chosen: 0 < len(chosen) == len(set(chosen) & set(choices)),
        f"Choose from {', '.join(choices)}, each at most once.",
        flag_values=FLAGS,
    )


_define_subset("entries", list(launch.ENTRIES), "What to time.")
_define_subset("workloads", list(WORKLOADS), "The models, each with its own cohort.")
_define_subset(
    "ways",
    WAYS,
    "How the TFF program gets its clients: the same dataset objects every round; "
    "a fresh sample of a ClientData with a mapped and shuffled preprocess; that sample "
    "as handles from cluster.client_data, to set against stock's fresh one; or as ids, "
    "for its dataset_computation. Entries that are not TFF have only the first.",
)
flags.DEFINE_integer(
    "rounds", 4, "Rounds a run, with the cold one.", lower_bound=2, flag_values=FLAGS
)
flags.DEFINE_integer(
    "repeats", 3, "Turns for each entry.", lower_bound=1, flag_values=FLAGS
)
flags.DEFINE_string(
    "device", "auto", "tffrun's device. The others use the CPU.", flag_values=FLAGS
)
flags.DEFINE_string(
    "data", fashion_mnist.DEBIAN_FOLDER, "Fashion-MNIST's folder.", flag_values=FLAGS
)
flags.DEFINE_string(
    "peers_python",
    None,
    "The Python of an environment with benchmarks/speed/peers.txt, for flower and pfl.",
    flag_values=FLAGS,
)
flags.DEFINE_string("plot", None, "Draw a bar chart in this file.", flag_values=FLAGS)
flags.DEFINE_string("json", None, "Write every round to this file.", flag_values=FLAGS)


def _benchmark(_: list[str]) -> None:
    for output in filter(None, [FLAGS.plot, FLAGS.json]):
        if not Path(output).parent.is_dir():
            raise errors.Error(f"Cannot write {output}: its folder does not exist.")
    peers_python = _find_peers_python()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To end the entry too.

    runs, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Path(scratch, "inputs.npz")
        jobs = _jobs(inputs)
        _write_inputs(inputs)
        for repeat in range(1, FLAGS.repeats + 1):
            for job in [job for job in jobs if job.entry not in failed]:
                start = time.monotonic()
                try:
                    runs += launch.run(job, peers_python)
                except errors.Error as error:
                    print(error, file=sys.stderr)
                    failed.append(job.entry)
                took = f"{job.entry} took {time.monotonic() - start:.0f} s"
                print(f"Repeat {repeat} of {FLAGS.repeats}: {took}.", file=sys.stderr)

    if runs:
        _publish(runs)
    if failed:
        raise errors.Error(f"These entries failed: {', '.join(failed)}. See above.")


def _find_peers_python() -> str | None:
    if not FLAGS.peers_python:
        return None
    if found := shutil.which(os.path.expanduser(FLAGS.peers_python)):
        return os.path.abspath(found)  # Following its link would leave the environment.
    raise errors.Error(f"--peers_python={FLAGS.peers_python} is not a program.")


def _jobs(inputs: Path) -> list[Job]:
    jobs = []
    for name in FLAGS.entries:
        ways = [way for way in FLAGS.ways if way in launch.ENTRIES[name].ways]
        if not ways:
            print(f"Skipping {name}: it runs in none of these ways.")
        elif launch.ENTRIES[name].is_peer and not FLAGS.peers_python:
            print(f"Skipping {name}: it needs --peers_python.")
        else:
            settings = FLAGS.rounds, FLAGS.device
            jobs.append(Job(name, str(inputs), FLAGS.workloads, ways, *settings))
    if not jobs:
        raise errors.Error("No entry is left to run.")
    return jobs


def _write_inputs(path: Path) -> None:
    examples = fashion_mnist.read(FLAGS.data)
    with startup.without_noise():
        import tensorflow as tf

        from benchmarks.speed import keras_models

        tf.config.set_visible_devices([], "GPU")
    weights = {name: keras_models.initial_weights(name) for name in FLAGS.workloads}
    save_inputs(path, examples, weights)


def _publish(runs: Sequence[Measurement]) -> None:
    ways = [way for way in FLAGS.ways if any(run.way == way for run in runs)]
    settings = {
        "cores": len(os.sched_getaffinity(0)),
        **{name: FLAGS[name].value for name in ("device", "rounds", "repeats")},
    }
    summary = ", ".join(f"{name}={value}" for name, value in settings.items())
    print(f"\nSettings: {summary}", *report.tables(runs, ways), sep="\n\n")
    if FLAGS.json:
        document = settings | {"runs": [dataclasses.asdict(run) for run in runs]}
        Path(FLAGS.json).write_text(json.dumps(document, indent=1) + "\n")
    if FLAGS.plot:
        from benchmarks.speed import plot

        shown = (way for way in ways if way in plot.TITLES)
        seconds = {w: report.medians(runs, w, report.warm_seconds) for w in shown}
        plot.save(seconds, FLAGS.plot)


if __name__ == "__main__":
    sys.argv[0] = "benchmarks.speed"  # The name that messages start with.
    entry.run(_benchmark, FLAGS, __doc__)
