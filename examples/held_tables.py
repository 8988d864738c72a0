"""Trains on three clinics' tables. Each clinic dials out, and guards its records.

python examples/held_tables.py --write=sites       # three tables that stand for theirs
python examples/held_tables.py --rehearse=sites    # writes sites/approved.txt
export TFFRUN_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(16))')
for site in north south east; do
  tffrun-worker --connect=localhost:9000 --name=$site --data=sites/$site.csv \\
    --approved=sites/approved.txt --audit_log=sites/$site.jsonl &
done
python examples/held_tables.py --listen=localhost:9000
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import tffrun

CLINICS = {"north": 45, "south": 60, "east": 52}  # With their patients' usual age.


def patients(count: int, usual_age: int) -> pd.DataFrame:
    rng = np.random.default_rng(usual_age)
    age = rng.normal(usual_age, 12, count).round()
    smoker = rng.choice(["no", "yes"], count)
    risk = age + 15 * (smoker == "yes") + rng.normal(0, 3, count)
    outcome = np.where(risk > 60, "admitted", "sent home")
    diagnosis = rng.choice(["asthma", "flu"], count).tolist()
    diagnosis[0] = "Fabry disease"  # Only one patient has it, so no clinic reports it.
    return pd.DataFrame(
        {"age": age, "smoker": smoker, "diagnosis": diagnosis, "outcome": outcome}
    )


def write_tables(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for clinic, usual_age in CLINICS.items():
        patients(500, usual_age).to_csv(folder / f"{clinic}.csv", mode="x", index=False)


def study(cluster: tffrun.Cluster, out: str, rounds: int = 10):
    return tffrun.train(
        cluster, data="workers", label_column="outcome", rounds=rounds, out=out
    )


def rehearse(folder: Path) -> None:
    """What a clinic does once it has read `study`: it runs that on made-up records."""
    with tempfile.TemporaryDirectory() as scratch:
        table, approved = Path(scratch, "made_up.csv"), folder / "approved.txt"
        patients(100, 50).to_csv(table, index=False)
        command = [sys.executable, "-m", "tffrun_worker", "--port=0"]
        command += ["--host=127.0.0.1", f"--data={table}", f"--rehearsal={approved}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            try:
                address = worker.stdout.readline().split()[3]  # After "ready on".
                with tffrun.connect(address) as cluster:
                    study(cluster, f"{scratch}/run", rounds=1)
            finally:
                worker.terminate()
    print(f"Wrote each digest, and what it is for, to {approved}")


def train(address: str, out: str) -> None:
    with tffrun.listen(address, sites=list(CLINICS)) as cluster:
        print("Records at each clinic:", dict(cluster.client_data().sizes))
        result = study(cluster, out)
    print(result)

    encoding = json.loads((result.out / "encoding.json").read_text())
    print("The driver has learnt of the diagnoses", encoding["categories"]["diagnosis"])
    patient = pd.DataFrame({"age": [70], "smoker": ["yes"], "diagnosis": ["flu"]})
    (chances,) = result.model.predict_on_batch(dict(patient))
    print("A smoker of 70 is", encoding["classes"][chances.argmax()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--write", type=Path, help="write the tables here, and stop")
    parser.add_argument(
        "--rehearse", type=Path, help="write approved.txt here, and stop"
    )
    parser.add_argument("--listen", default="localhost:9000")
    parser.add_argument("--out", default="runs/held_tables")
    arguments = parser.parse_args()
    if arguments.write:
        write_tables(arguments.write)
    elif arguments.rehearse:
        rehearse(arguments.rehearse)
    else:
        train(arguments.listen, arguments.out)
