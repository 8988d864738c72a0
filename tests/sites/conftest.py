"""Real workers with made-up patients."""

import contextlib

import numpy as np
import pandas as pd
import portpicker
import pytest

import tffrun
from tests.cluster.proxy import Switch


def patients(seed, count=200):
    """Whether one is admitted follows from age and smoking."""
    rng = np.random.default_rng(seed)
    age, smoker = rng.normal(60, 12, count).round(1), rng.choice(["no", "yes"], count)
    risk = age + 12 * (smoker == "yes") + rng.normal(0, 8, count)
    level = rng.lognormal(0, 0.3, count).round(2)
    label = np.where(risk > 66, "admitted", "home")
    return pd.DataFrame({"age": age, "level": level, "smoker": smoker, "label": label})


class Consortium(contextlib.ExitStack):
    """Sites that dial a switch each, which a test can close or hold."""

    def __init__(self, folder, start_worker):
        super().__init__()
        self.folder, self.switches, self.workers = folder, {}, {}
        self._start_worker = start_worker
        self._address = f"127.0.0.1:{portpicker.pick_unused_port()}"

    def start(self, name, table=None, *flags):
        """Each site's file has the same name, and so has its one client."""
        path = self.folder / name / "records.csv"
        if table is not None:
            path.parent.mkdir(exist_ok=True)
            table.to_csv(path, index=False)
        if name not in self.switches:
            self.switches[name] = Switch(name)
            self.callback(self.switches[name].shut)
        flags = *self.switches[name].flags, f"--data={path}", "--device=cpu", *flags
        self.workers[name] = self._start_worker(*flags)

    def put_through(self, *names):
        for name in names:
            assert self.workers[name].ready_line
            self.switches[name].put_through(self._address)

    @contextlib.contextmanager
    def listen(self, names, *, later=(), **options):
        self.put_through(*names)
        try:
            with tffrun.listen(
                self._address, sites=[*names, *later], **options
            ) as cluster:
                yield cluster
        finally:
            for switch in self.switches.values():
                switch.close()


@pytest.fixture
def consortium(tmp_path, start_worker):
    with Consortium(tmp_path, start_worker) as made:
        yield made
