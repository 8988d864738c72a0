"""Times masked sums, and tests what a site sends against uniform bytes.

Usage: python -m benchmarks.privacy.masks [--rounds=200] [--records=300] [--quorum=3]

Four sites with a roster train the 2nn, with masks and without. Then a site's bytes are
read off a plain-text link. Last, one site's and the driver's work are timed for 100
sites and a model of 10 MB, in this process. It exits with 1 if a masked round takes
over 1.25 times an unmasked one, or if the bytes are not uniform and fresh.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import portpicker
import tabulate
from scipy import stats

import tffrun
from benchmarks import channels
from tests.cluster.proxy import Proxy
from tffrun.privacy import masks
from tffrun.privacy.fixed_point import Layout
from tffrun.transport import certificates
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials
from tffrun_worker.guard.held_totals import HeldTotals

LIMIT = 1.25


def rounds(folder, count, quorum):
    with contextlib.ExitStack() as stack:
        kinds = "unmasked", "masked"
        clusters = {
            k: channels.open_sites(stack, folder, "roster", quorum=quorum)
            for k in kinds
        }
        for link in clusters["unmasked"].holders().links():
            link.is_guarded = False  # So this driver asks the same sites for no masks.
        return channels.compared(clusters, "workers", count)


def on_the_wire(folder):
    """Returns a megabyte from the middle of one site's share, in two equal runs."""
    with contextlib.ExitStack() as stack:
        ports, sent = [portpicker.pick_unused_port() for _ in range(2)], []
        for name, port in zip(channels.SITES, ports, strict=False):
            flags = "--host=127.0.0.1", f"--port={port}", f"--data={name}.npz"
            channels.start_worker(stack, folder, *flags)
        addresses = [f"127.0.0.1:{port}" for port in ports]
        tffrun.connect(addresses, timeout=300).close()
        stack.callback((proxy := Proxy(addresses[0])).close)
        cluster = stack.enter_context(tffrun.connect([proxy.address, addresses[1]]))
        for run in "ab":
            settings = {"rounds": 1, "eval_fraction": 0, "task": "classification"}
            start = len(proxy.from_worker)
            tffrun.train(
                cluster, data="workers", out=folder / run, progress=False, **settings
            )
            sent.append(np.frombuffer(payload(proxy.from_worker, start), np.uint8))
    return [each[-1_200_000:-200_000] for each in sent]


def payload(stream, start):
    """Returns the content of the frames of HTTP/2 that have data."""
    content, at = bytearray(), 0
    while at + 9 <= len(stream):
        end = at + 9 + int.from_bytes(stream[at : at + 3])
        if at >= start and stream[at + 3] == 0:
            content += stream[at + 9 : end]
        at = end
    return bytes(content)


def at_scale(count=100, megabytes=10):
    pairs = [certificates.new_member(f"site{at}") for at in range(count)]
    roster = b"".join(pair.certificate for pair in pairs)
    sites = [HeldTotals(Credentials(None, pair, roster), 1) for pair in pairs]
    totals = [np.random.default_rng(0).normal(size=megabytes * 250_000).astype("f")]
    request = pb.Sum(
        offers=[site.offer(totals, pb.Masking(), b"", b"") for site in sites]
    )
    layout, at_sites, at_driver = Layout.of(totals), 0.0, 0.0
    total = np.zeros(layout.words, np.int64)
    for site in sites:
        start = time.perf_counter()
        share = site.share(request)
        middle = time.perf_counter()
        total += share
        at_sites += middle - start
        at_driver += time.perf_counter() - middle
    start = time.perf_counter()
    told = {at: site.seal_parts(request) for at, site in enumerate(sites)}
    middle = time.perf_counter()
    (found,), _ = layout.decode(masks.unseal(total, told))
    at_sites += middle - start
    at_driver += time.perf_counter() - middle
    np.testing.assert_allclose(found, count * totals[0], rtol=2e-7, atol=1e-9)
    return (
        f"{count} sites and {megabytes} MB: {at_sites / count:.2f} s at each site, "
        f"which sends {total.nbytes / 1e6:.1f} MB, and {at_driver:.2f} s at the driver."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--records", type=int, default=300, help="At each site.")
    parser.add_argument("--quorum", type=int)
    flags = parser.parse_args()
    os.environ.pop("TFFRUN_TOKEN", None)

    with tempfile.TemporaryDirectory() as scratch:
        channels.write_files(folder := Path(scratch), flags.records)
        times = rounds(folder, flags.rounds, flags.quorum)
        first, second = on_the_wire(folder)
    print(tabulate.tabulate(times, ["", "seconds a round", "ratio"], floatfmt=".3f"))
    chances = [
        stats.chisquare(np.bincount(x)).pvalue for x in (first, second, first - second)
    ]
    print(
        "Chi-square p of a share, of another run's, and of their difference:",
        np.round(chances, 3),
    )
    print(at_scale())
    return int(times[1][2] > LIMIT or min(chances) < 1e-4)


if __name__ == "__main__":
    sys.exit(main())
