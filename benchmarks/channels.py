"""Times a round of the 2nn through four sites that dial out, with and without TLS.

Usage: python -m benchmarks.channels [--rounds=200]

It also times one local worker on its Unix socket, beside one on a loopback port. It
exits with 1 if a round with TLS takes over 1.2 times one in plain text.
"""

import argparse
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import portpicker
import tabulate

import tffrun
from tffrun.transport import certificates

LIMIT = 1.2
SITES = "east", "north", "south", "west"
RECORDS, WARM_UP = 300, 20


def images(seed, count):
    pixels = np.random.default_rng(seed).integers(256, size=(count, 28, 28), dtype="u1")
    return pixels, np.arange(count) % 10


def write_files(folder, records=RECORDS):
    for seed, name in enumerate(SITES):
        x, y = images(seed, records)
        np.savez(folder / f"{name}.npz", x=x, y=y)
    with (folder / "roster.pem").open("wb") as roster:
        for name in "driver", *SITES:
            pair = certificates.new_member(name)
            (folder / f"{name}.key").write_bytes(pair.key)
            (folder / f"{name}.pem").write_bytes(pair.certificate)
            roster.write(pair.certificate)


def start_worker(stack, folder, *flags, token=""):
    command = [sys.executable, "-m", "tffrun_worker", "--device=cpu", *flags]
    environment = os.environ | {"TFFRUN_TOKEN": token}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    worker = subprocess.Popen(command, cwd=folder, env=environment, **quiet)
    stack.callback(stack.enter_context(worker).kill)


def open_sites(stack, folder, kind, **options):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    token, own = secrets.token_hex(16) if kind == "token" else None, None
    for name in SITES:
        flags = [f"--connect={address}", f"--name={name}", f"--data={name}.npz"]
        if kind == "roster":
            flags += [f"--tls_cert={name}.pem", f"--tls_key={name}.key"]
            flags += ["--tls_ca=roster.pem"]
            files = "driver.pem", "driver.key", "roster.pem"
            own = tffrun.Certificates(*(folder / each for each in files))
        start_worker(stack, folder, *flags, token=token or "")
    cluster = tffrun.listen(
        address, 4, token=token, credentials=own, timeout=300, **options
    )
    return stack.enter_context(cluster)


def compared(clusters, data, rounds):
    """The kinds take turns, round by round, so a slow spell of the machine hits all."""
    turns = [threading.Semaphore(at == 0) for at in range(len(clusters))]

    def train(at, cluster):
        following = turns[(at + 1) % len(turns)]

        def hand_over(row):
            time.sleep(0.05)  # The next round's clients are prepared meanwhile.
            following.release()
            turns[at].acquire()

        settings = {"rounds": rounds, "checkpoint_every": rounds, "eval_fraction": 0}
        settings |= {"task": "classification", "progress": False, "on_round": hand_over}
        turns[at].acquire()
        try:
            with tempfile.TemporaryDirectory() as out:
                history = tffrun.train(cluster, data=data, out=out, **settings).history
        finally:
            following.release()
        return statistics.median(row["seconds"] for row in history[WARM_UP:])

    with futures.ThreadPoolExecutor(len(clusters)) as threads:
        seconds = np.array(
            list(threads.map(train, range(len(turns)), clusters.values()))
        )
    return list(zip(clusters, seconds, seconds / seconds[0], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    os.environ.pop("TFFRUN_TOKEN", None)

    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch))
        with contextlib.ExitStack() as stack:
            kinds = "plain text", "token", "roster"
            clusters = {kind: open_sites(stack, folder, kind) for kind in kinds}
            sites = compared(clusters, "workers", rounds)
        with contextlib.ExitStack() as stack:
            port = portpicker.pick_unused_port()
            start_worker(stack, folder, f"--port={port}", "--host=127.0.0.1")
            clusters = {
                "a loopback port": stack.enter_context(
                    tffrun.connect(f"127.0.0.1:{port}")
                ),
                "tffrun.local": stack.enter_context(tffrun.local(device="cpu")),
            }
            local = compared(clusters, images(0, 4 * RECORDS), rounds)

    header = ["channel", "seconds a round", "ratio"]
    print(tabulate.tabulate([*sites, *local], header, floatfmt=".3f"))
    return int(any(ratio > LIMIT for _, _, ratio in sites))


if __name__ == "__main__":
    sys.exit(main())
