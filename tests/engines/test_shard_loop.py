"""The shard loop, over a made-up engine that fails as each test tells it to."""

import contextlib
import threading

import numpy as np
import pytest

from tffrun import errors
from tffrun.engines import host
from tffrun.engines.contract import COMPILED, Declined, Passed
from tffrun.engines.fallbacks import Fallbacks
from tffrun.engines.shard_loop import ClientFailed, ShardLoop
from tffrun.engines.slots import Slots
from tffrun.errors import OutOfMemory
from tffrun.execution.devices import Device
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Pass, Routine

PASS = Pass(Routine(Blob(b"work"), ()), 1)
COUNT = 20
EVERYONE = list(range(COUNT))


class Listing:
    """Its totals list the clients in the order in which they were folded in."""

    def __init__(self, name, hook=lambda method, indices: None, group_size=1):
        self.name, self.hook, self.worked = name, hook, []
        self.group_size = lambda: group_size

    def prepare(self, *_):
        return self.hook("prepare", []) or self

    def zero(self):
        self.hook("zero", [])
        return []

    def work(self, group, device):
        indices = [client.index for client in group]
        self.worked += indices
        return self.hook("work", indices), indices

    def fold(self, totals, group, work):
        self.hook("fold", work[1])
        return totals + work[1], [[-index] for index in work[1]]

    def export(self, totals):
        self.hook("export", totals)
        return totals


def failing(method, client=None, error=ValueError):
    def hook(called, indices):
        if called == method and client in (None, *indices):
            raise error("broken")

    return hook


def run(*engines, slots=None, fallbacks=None):
    slots = slots or Slots([Device(slots=4)])
    loop = ShardLoop(engines, slots, fallbacks or Fallbacks(), PASS, Shared([]), COUNT)
    with contextlib.closing(loop):
        loop.add([Client(index, []) for index in EVERYONE])
        results = loop.wait(COUNT, timeout=60)
    assert loop.totals == EVERYONE
    assert list(results.items()) == [(index, [-index]) for index in EVERYONE]
    return loop


def test_clients_are_folded_in_order_whoever_finishes_first():
    third_is_done = threading.Event()

    def hook(method, indices):
        if (method, indices) == ("work", [0]):
            assert third_is_done.wait(60)
        elif (method, indices) == ("work", [3]):
            third_is_done.set()

    assert not run(Listing("plain", hook)).fallbacks


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "method, client",
    [
        ("prepare", None),
        ("zero", None),
        ("work", 7),
        ("fold", 7),
        ("export", COUNT - 1),
    ],
)
def test_fast_engine_that_fails_is_given_up_for_good_with_one_warning(
    caplog, method, client
):
    fast, fallbacks = Listing("speed", failing(method, client)), Fallbacks()

    first = run(fast, Listing("plain"), fallbacks=fallbacks)
    fast.worked.clear()
    second = run(fast, Listing("plain"), fallbacks=fallbacks)

    warning = "A computation runs without speed from now on: ValueError: broken"
    assert first.fallbacks == second.fallbacks == caplog.messages == [warning]
    assert not fast.worked


@pytest.mark.falls_back
def test_engine_that_declines_is_asked_once():
    asked = []
    fast = Listing(
        "speed", lambda *_: asked.append(1) or Declined("Not today.", warn=True)
    )

    (warning,) = run(fast, Listing("plain")).fallbacks

    assert warning.endswith("Not today.")
    assert asked == [1]


@pytest.mark.parametrize("method", ["work", "fold"])
def test_client_that_fails_on_every_engine_is_named_and_costs_no_engine(method):
    engines = [Listing(name, failing(method, 7)) for name in ("speed", "plain")]
    fallbacks = Fallbacks()

    with pytest.raises(ClientFailed) as failure:
        run(*engines, fallbacks=fallbacks)

    assert (failure.value.index, failure.value.message) == (7, "ValueError: broken")
    assert engines[1].worked == [7]
    assert not fallbacks.of(PASS.identity)


@pytest.mark.parametrize("method", ["work", "fold"])
def test_group_that_fails_where_each_client_succeeds_fails_nothing(method):
    def hook(called, indices):
        if called == method and len(indices) > 1:
            raise ValueError("too many")

    assert not run(Listing("plain", hook, group_size=4)).fallbacks


def test_engine_that_does_not_pay_declines_quietly_and_is_asked_again():
    fallbacks, plain = Fallbacks(), Listing("plain")
    busy = Listing(COMPILED, lambda *_: Declined("Too small."))

    first = run(busy, plain, fallbacks=fallbacks)
    second = run(Listing(COMPILED), plain, fallbacks=fallbacks)

    assert (first.compiled, first.why, first.fallbacks) == (0, "Too small.", [])
    assert (second.compiled, second.why) == (COUNT, "")


def test_client_that_is_passed_on_takes_no_other_with_it():
    def hook(method, indices):
        if method == "work" and 6 in indices:
            raise Passed("Odd.", [6])

    plain = Listing("plain")
    loop = run(Listing(COMPILED, hook, group_size=4), plain)

    assert plain.worked == [6]
    assert (loop.compiled, loop.why, loop.fallbacks) == (COUNT - 1, "Odd.", [])


def test_group_is_not_started_short_while_more_clients_are_coming():
    groups, clients = [], [Client(index, []) for index in EVERYONE]

    def hook(method, indices):
        if method == "work":
            groups.append(indices)

    engines, slots = [Listing("plain", hook, group_size=8)], Slots([Device(slots=2)])
    loop = ShardLoop(engines, slots, Fallbacks(), PASS, Shared([]), COUNT)
    with contextlib.closing(loop):
        loop.add(clients[:11])
        loop.wait(8, timeout=60)
        loop.add(clients[11:18])
        loop.wait(18, timeout=60)  # What is waited for must not wait.
        loop.add(clients[18:])
        loop.wait(COUNT, timeout=60)

    assert [len(group) for group in sorted(groups)] == [8, 8, 2, 2]


def test_a_few_clients_start_with_the_largest_and_are_folded_in_order():
    sizes, engine = [2, 9, 1, 5], Listing("plain")
    slots = Slots([Device(slots=1)])
    loop = ShardLoop([engine], slots, Fallbacks(), PASS, Shared([]), len(sizes))
    with contextlib.closing(loop):
        loop.add([Client(index, [np.zeros(n)]) for index, n in enumerate(sizes)])
        loop.wait(len(sizes), timeout=60)

    assert (engine.worked, loop.totals) == ([1, 3, 0, 2], [0, 1, 2, 3])


def test_groups_are_halved_until_they_fit(caplog):
    sizes = []

    def hook(method, indices):
        if method == "work" and len(indices) > 5:
            raise OutOfMemory("OOM")
        sizes.extend([len(indices)] * (method == "fold"))

    run(Listing("plain", hook, group_size=COUNT))

    assert sizes == [5] * 4
    assert caplog.messages == [
        f"CPU:0 ran out of memory: now groups of {size}." for size in (10, 5)
    ]


def test_error_in_the_totals_is_the_computations():
    with pytest.raises(ClientFailed, match="broken"):
        run(Listing("plain", failing("export")))


def test_error_of_the_loops_own_ends_the_shard(monkeypatch):
    slots = Slots([Device(slots=2)])
    monkeypatch.setattr(slots, "occupy", None)

    with pytest.raises(ClientFailed, match="TypeError"):
        run(Listing("plain"), slots=slots)


@pytest.mark.parametrize("room", [1, 2, 3])
@pytest.mark.parametrize("method", ["zero", "work", "fold"])
def test_window_narrows_until_what_is_under_way_fits(caplog, method, room):
    live, everyone = set(), threading.Barrier(4)
    engine = Listing("plain")

    class Memory:
        def __init__(self):
            live.add(id(self))

        def __del__(self):
            live.remove(id(self))

    def hook(called, indices):
        memory = Memory() if called == "work" else None
        if memory and indices[0] < 4 and engine.worked.count(indices[0]) == 1:
            crowded = everyone.wait(60) >= 0
        else:
            crowded = False
        if called == method and (crowded or len(live) > room):
            raise OutOfMemory("OOM")
        return memory

    engine.hook = hook
    run(engine)

    assert caplog.messages[0] == "CPU:0 ran out of memory: now 2 at once."
    assert room > 1 or caplog.messages[-1].endswith("now 1 at once.")


def test_client_that_does_not_fit_beside_another_shard_is_not_blamed():
    slots, engine = (
        Slots([Device(slots=2)]),
        Listing("plain", failing("work", 3, OutOfMemory)),
    )
    other = ShardLoop([engine], slots, Fallbacks(), PASS, Shared([]), 1)

    with pytest.raises(errors.Full):
        run(engine, slots=slots)
    other.close()
    with pytest.raises(ClientFailed, match="CPU:0 even alone"):
        run(engine, slots=slots)


def test_window_follows_a_gpus_memory_and_not_the_hosts(monkeypatch):
    model = Shared([np.zeros(100, np.uint8)]).nbytes
    monkeypatch.setattr(host, "available_memory", lambda: 1000)

    assert Slots([Device(slots=4)]).window(model, 100) == 2
    assert Slots([Device("GPU", 0, 4, memory=1600)]).window(model, 100) == 4
    assert Slots([Device("GPU", 0, 4, memory=10**6)]).window(model, 100) == 8


def test_client_that_is_put_back_starts_again_only_once_its_slot_is_free():
    """Otherwise it finds its own device busy, and two clients can share another."""
    busy_at_each_start = []

    class Watched(Slots):
        def submit(self, *task):
            busy_at_each_start.append(self.running)
            super().submit(*task)

    slots = Watched([Device(slots=4)])
    loop = ShardLoop([Listing("plain")], slots, Fallbacks(), PASS, Shared([]), 1)
    with contextlib.closing(loop):
        loop.add([Client(0, [])])  # It is put back once the size of a group is known.
        loop.wait(1, timeout=60)

    assert busy_at_each_start == [0, 0]
