"""Writes a fixture with whichever tffrun this Python imports, however old.

Usage: python write_fixture.py FOLDER

FOLDER holds what a user would have, as README.md lists. It becomes FOLDER.zip.
"""

import contextlib
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import tffrun

# Plots are large, and TensorBoard's files are named for the host.
NEVER_READ = shutil.ignore_patterns("*.png", "tensorboard")


def write_run(cluster, keywords, fixture):
    tffrun.train(cluster, **keywords | {"rounds": keywords["rounds"] // 2})
    shutil.copytree("run", fixture / "run", ignore=NEVER_READ)
    predict("run", fixture / "expected/predictions.csv")
    result = tffrun.train(cluster, **keywords)
    shutil.copy("run/metrics.csv", fixture / "expected")
    numbers = [w for w in result.model.get_weights() if np.asarray(w).dtype.kind == "f"]
    np.savez(fixture / "expected/weights.npz", *numbers)


def write_search(cluster, keywords, fixture):
    hypermodel = None
    if Path("network.py").exists():
        hypermodel = importlib.import_module("network").build
    all_but_one = keywords | {"trials": keywords["trials"] - 1}
    tffrun.Tuner(hypermodel, **all_but_one).search(cluster)
    shutil.copytree("search", fixture / "search", ignore=NEVER_READ)
    predict("search", fixture / "expected/predictions.csv")
    tffrun.Tuner(hypermodel, **keywords).search(cluster)
    shutil.copy("search/trials.csv", fixture / "expected")


def predict(folder, out):
    if hasattr(tffrun, "predict"):
        tffrun.predict(folder, "new" if Path("new").exists() else "new.csv", out)
        return
    from tensorflow import keras

    # Before `tffrun.predict`, users called the saved model, which we have just written.
    own = vars(sys.modules["network"]) if "network" in sys.modules else None
    model = keras.models.load_model(f"{folder}/model.keras", own, safe_mode=False)
    rows = pd.read_csv("new.csv")
    rows = rows.fillna(dict.fromkeys(rows.select_dtypes(exclude="number"), ""))
    outputs = model.predict({name: rows[name] for name in model.input}, verbose=0)
    classes = json.loads(Path(folder, "encoding.json").read_text()).get("classes")
    columns = [f"probability_{name}" for name in classes or ()] or ["prediction"]
    pd.DataFrame(outputs, columns=columns).to_csv(out, index=False)


def import_network():
    """Keras saves a Lambda layer's file name, which must not be an absolute path."""
    module = sys.modules["network"] = type(sys)("network")
    exec(compile(Path("network.py").read_text(), "network.py", "exec"), vars(module))


@contextlib.contextmanager
def workers(data):
    if data != "workers":
        with tffrun.local(device="cpu") as cluster:
            yield cluster
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}"]
    flags += ["--data=visits.csv", "--client_column=site"]
    with subprocess.Popen([sys.executable, "-m", "tffrun_worker", *flags]) as worker:
        try:
            with tffrun.connect(f"127.0.0.1:{port}") as cluster:
                yield cluster
        finally:
            worker.terminate()


def main(folder):
    print("Writing with", Path(tffrun.__file__).parent)
    keywords = json.loads((folder / "keywords.json").read_text())
    write = write_search if keywords["out"] == "search" else write_run
    with tempfile.TemporaryDirectory() as scratch:
        fixture = shutil.copytree(folder, Path(scratch, "fixture"))
        (fixture / "expected").mkdir()
        os.chdir(shutil.copytree(folder, Path(scratch, "work")))
        sys.path.insert(0, os.getcwd())
        if write is write_run and Path("network.py").exists():
            import_network()
        with workers(keywords["data"]) as cluster:
            write(cluster, keywords, fixture)
        with zipfile.ZipFile(f"{folder}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(filter(Path.is_file, fixture.rglob("*"))):
                archive.write(file, file.relative_to(fixture))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
