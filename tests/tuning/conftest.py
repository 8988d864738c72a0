import contextlib
import socket
import types

import keras_tuner as kt
import pytest

from tffrun.apps.tuning import chief, chief_client, oracles, space
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.ledger import Ledger
from tffrun.apps.tuning.search import Search


@pytest.fixture
def make_search(tmp_path):
    def make(ranges=None, settings=None, **options):
        ranges = {"client_lr": "log:0.001:1"} if ranges is None else ranges
        return Search(
            fixed={"out": tmp_path / "search", **(settings or {})},
            dimensions=tuple(space.parse(*item) for item in ranges.items()),
            **options,
        )

    return make


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def lead():
    """Runs a chief in this process, to which a test plays the tuners."""

    @contextlib.contextmanager
    def lead(search, port=0, host="127.0.0.1", **options):
        hp, folder = kt.HyperParameters(), SearchFolder(search.out)
        for dimension in search.dimensions:
            dimension.declare(hp)

        def join():
            return chief_client.join("127.0.0.1", port, 30, lambda: False)

        def complete(line, trial, score):
            run = folder.run(trial.trial_id)
            run.mkdir(parents=True, exist_ok=True)
            for name in ("model.keras", "encoding.json"):
                (run / name).write_text(f"{name} of {run.name}")
            line.complete(trial, {search.objective: score})

        with folder.claim(search, {}) as record:
            ledger = Ledger(search, oracles.create(search, hp), folder, record)
            with chief.serving(ledger, host, port, **options) as port:
                yield types.SimpleNamespace(
                    ledger=ledger, port=port, join=join, complete=complete
                )

    return lead
