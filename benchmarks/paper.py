"""Rounds that FedAvg needs to reach an accuracy, as in McMahan et al. 2017.

The 2NN rows: 100 clients, 10 a round, one epoch, batches of 10, IID and in shards.
Like the paper, it reports the best of several learning rates. Run it again with the
same --out to resume.

  python benchmarks/paper.py --data=mnist
  python benchmarks/paper.py --data=fashion_mnist --target=0.82
"""

from pathlib import Path

from absl import flags

import tffrun
from tffrun.commands import cluster_flags, entry

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", "mnist", "As for tffrun-train.", flag_values=FLAGS)
flags.DEFINE_float("target", 0.97, "The test accuracy to reach.", flag_values=FLAGS)
flags.DEFINE_multi_float(
    "client_lr", [0.1, 0.05], "A learning rate to try. Repeat it.", flag_values=FLAGS
)
flags.DEFINE_integer("rounds", 1500, "When to give up.", 1, flag_values=FLAGS)
flags.DEFINE_string("out", "runs/paper", "For the run folders.", flag_values=FLAGS)
cluster_flags.define(FLAGS)

ROUNDS_A_CALL = 100


def rounds_to_target(
    cluster: tffrun.Cluster, partition: str, client_lr: float, limit: int
) -> int | None:
    """The first round, up to `limit`, whose test accuracy reaches the target."""
    out = Path(FLAGS.out, f"{Path(FLAGS.data).name}-{partition}-{client_lr}")
    metrics = out / "metrics.csv"
    done = len(metrics.read_text().splitlines()) if metrics.exists() else 0
    while True:
        history = tffrun.train(
            cluster,
            data=FLAGS.data,
            model="2nn",
            partition=partition,
            clients=100,
            clients_per_round=10,
            epochs=1,
            batch_size=10,
            client_lr=client_lr,
            eval_every=1,
            rounds=max(done, min(done + ROUNDS_A_CALL, limit)),
            out=out,
        ).history
        for row in history[:limit]:
            if row["eval_accuracy"] >= FLAGS.target:
                return int(row["round"])
        if (done := len(history)) >= limit:
            return None


def main(_: list[str]) -> None:
    lines = [
        f"| Partition | Rounds to {FLAGS.target:.1%} | Client rate |",
        "|---" * 3 + "|",
    ]
    with cluster_flags.open_cluster(FLAGS) as cluster:
        for partition in ("iid", "shards"):
            limit, best = FLAGS.rounds, f"over {FLAGS.rounds} |"
            for client_lr in FLAGS.client_lr:
                if rounds := rounds_to_target(cluster, partition, client_lr, limit):
                    limit, best = rounds, f"{rounds} | {client_lr}"
            lines.append(f"| {partition} | {best} |")
    print("\n".join(lines))


if __name__ == "__main__":
    entry.run(main, FLAGS, __doc__)
