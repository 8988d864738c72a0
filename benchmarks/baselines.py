"""Times TFF's own baseline tasks with `engine="auto"`, against `engine="tensorflow"`.

Usage: python -m benchmarks.baselines [--tasks=shakespeare,emnist_2nn] [--clients=20]

The tasks' synthetic data has a client or two of a few examples. They take turns to make
up the cohort, and train for from one to five epochs, so that their sizes differ.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from typing import Any

from absl import flags

import tffrun
from tffrun.commands import entry

_TASKS = {
    "emnist_2nn": ("emnist", "create_character_recognition_task", {"model_id": "2nn"}),
    "emnist_cnn": ("emnist", "create_character_recognition_task", {}),
    "emnist_autoencoder": ("emnist", "create_autoencoder_task", {}),
    "shakespeare": ("shakespeare", "create_character_prediction_task", {}),
    "stackoverflow_words": ("stackoverflow", "create_word_prediction_task", {}),
    "stackoverflow_tags": ("stackoverflow", "create_tag_prediction_task", {}),
    "cifar100": ("cifar100", "create_image_classification_task", {}),
}
_BATCH_SIZE, _MOST_EPOCHS = 4, 5

FLAGS = flags.FlagValues()
flags.DEFINE_list("tasks", list(_TASKS), "Which to time.", flag_values=FLAGS)
flags.DEFINE_integer("clients", 20, "In a round.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer(
    "rounds", 3, "With the cold one.", lower_bound=2, flag_values=FLAGS
)
flags.register_validator(
    "tasks",
    lambda chosen: set(chosen) <= _TASKS.keys(),
    f"Choose from {', '.join(_TASKS)}.",
    flag_values=FLAGS,
)


def _benchmark(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache_home:
        os.environ["XDG_CACHE_HOME"] = (
            cache_home  # So that nothing is compiled already.
        )
        with (
            tffrun.local() as auto,
            tffrun.connect(auto.addresses, engine="tensorflow") as plain,
        ):
            print("| Task | Engine | First round | Warm | On TensorFlow | Gain | Why |")
            print("|---|---|--:|--:|--:|--:|---|")
            for name in FLAGS.tasks:
                ours, theirs = _time(name, [auto, plain])
                warm = [statistics.median(each[1:]) for each in (ours, theirs)]
                figures = (f"{x:.2f}" for x in (ours[0], *warm, warm[1] / warm[0]))
                last = auto.timings()[-1]
                cells = name, last.engine, *figures, last.why or ""
                print("|", " | ".join(map(str, cells)), "|", flush=True)


def _time(name: str, clusters: list[tffrun.Cluster]) -> list[list[float]]:
    """Returns each cluster's seconds for each round. They take turns."""
    import tensorflow_federated as tff

    baselines: Any = tff.simulation.baselines
    package, function, options = _TASKS[name]
    task = getattr(getattr(baselines, package), function)(
        baselines.ClientSpec(
            num_epochs=1, batch_size=_BATCH_SIZE, shuffle_buffer_size=1
        ),
        use_synthetic_data=True,
        **options,
    )
    data = task.datasets.train_data.preprocess(task.datasets.train_preprocess_fn)
    datasets = itertools.cycle(map(data.create_tf_dataset_for_client, data.client_ids))
    cohort = [next(datasets).repeat(1 + n % _MOST_EPOCHS) for n in range(FLAGS.clients)]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        task.model_fn, tff.learning.optimizers.build_sgdm(0.01)
    )
    state, seconds = process.initialize(), [list[float]() for _ in clusters]
    for _ in range(FLAGS.rounds):
        for cluster, own in zip(clusters, seconds, strict=True):
            with tff.framework.get_context_stack().install(cluster.context):
                start = time.perf_counter()
                process.next(state, cohort)
                own.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    sys.argv[0] = "benchmarks.baselines"  # The name that messages start with.
    entry.run(_benchmark, FLAGS, __doc__)
