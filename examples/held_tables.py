"""Trains on two clinics' tables, each of which stays on its own worker.

python examples/held_tables.py --write=tables    # two made-up tables
tffrun-worker --port=8001 --data=tables/north.csv &
tffrun-worker --port=8002 --data=tables/south.csv &
python examples/held_tables.py --workers=localhost:8001,localhost:8002
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import tffrun


def write_tables(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for clinic, usual_age in [("north", 45), ("south", 60)]:
        age = rng.normal(usual_age, 12, 500).round()
        smoker = rng.choice(["no", "yes"], 500)
        risk = age + 15 * (smoker == "yes") + rng.normal(0, 3, 500)
        outcome = np.where(risk > 60, "admitted", "sent home")
        table = pd.DataFrame({"age": age, "smoker": smoker, "outcome": outcome})
        table.to_csv(folder / f"{clinic}.csv", mode="x", index=False)


def train(workers: str | None, out: str) -> None:
    with tffrun.connect(workers) as cluster:
        print("Records at each clinic:", dict(cluster.client_data().sizes))
        result = tffrun.train(
            cluster, data="workers", label_column="outcome", rounds=10, out=out
        )
    print(result)

    patients = pd.DataFrame({"age": [70], "smoker": ["yes"]})
    (chances,) = result.model.predict(dict(patients), verbose=0)
    classes = json.loads((result.out / "encoding.json").read_text())["classes"]
    print("A smoker of 70 is", classes[chances.argmax()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--write", type=Path, help="write the tables here, and stop")
    parser.add_argument("--workers")
    parser.add_argument("--out", default="runs/held_tables")
    arguments = parser.parse_args()
    if arguments.write:
        write_tables(arguments.write)
    else:
        train(arguments.workers, arguments.out)
