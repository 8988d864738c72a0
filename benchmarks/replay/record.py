"""Lowers each workload's pass, and saves it with a few clients and their answer."""

import gzip
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import assignments
from benchmarks.replay.recording import Recording
from benchmarks.speed import fashion_mnist, keras_models, tff_program
from benchmarks.speed.workloads import WORKLOADS, Examples, Workload
from tffrun.driver.assignment import Assignment
from tffrun.engines.compiled import lowering
from tffrun.engines.compiled.compiler import Compiler
from tffrun.engines.compiled.hlo import Array, Computation
from tffrun.engines.compiled.mapping import Lanes
from tffrun.engines.compiled.program import Program
from tffrun.engines.compiled.rehearsal import NotingLauncher
from tffrun.engines.compiled.store import Store
from tffrun.engines.compiled.tensorflow_host import Given, TensorFlowHost
from tffrun.engines.tensorflow.engine import TensorFlowEngine
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST
from tffrun.execution.feeding import Use
from tffrun.execution.residents import Residents
from tffrun.launch.local import local
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Shared
from tffrun.plan.passes import PLAIN, Options

_CLIENTS, _CHECKED_BATCHES = 3, 2
_BYTES = 2**28


def write(file: Path, names: Sequence[str], data: str | None) -> None:
    file.write_bytes(gzip.compress(pickle.dumps(recordings(names, data)), 3))
    print(f"Wrote {file}, of {file.stat().st_size / 2**20:.0f} MB.")


def recordings(names: Sequence[str], data: str | None = None) -> dict[str, Recording]:
    """`data` is Fashion-MNIST's folder. Without it, the images are noise."""
    random = np.random.default_rng(0)
    noise = (
        random.integers(0, n, s, np.uint8)
        for n, s in [(256, (8000, 28, 28)), (10, 8000)]
    )
    examples, found = fashion_mnist.read(data) if data else Examples(*noise), {}
    with local(device="cpu"):  # To make each process's first state.
        for name in names:
            print(f"Recording {name}.", file=sys.stderr, flush=True)
            found[name] = _record(WORKLOADS[name], examples)
    return found


def _record(workload: Workload, examples: Examples) -> Recording:
    process = tff_program.fed_avg(workload)
    weights = keras_models.initial_weights(workload.name)
    state = tff_program.first_state(process, weights)
    cohort = next(tff_program.same_cohorts(workload, examples))[:_CLIENTS]
    # Over many steps, a ReLU magnifies rounding until it would hide a fault.
    count = 1 if workload.name == "resnet20" else _CHECKED_BATCHES  # It has twenty.
    brief = [each.skip(len(each) - count) for each in cohort]
    given, whole = (
        assignments.first_assignment(process.next, state, c) for c in (brief, cohort)
    )
    clients, pass_ = assignments.keyed_clients(given), given.pass_
    assert pass_.fold

    cache, cancel = Cache(_BYTES), Cancellation()
    caller = Caller(cache, cancel, Options())
    work, fold = (
        caller.executable(r.graph, HOST, keyed=True).draft
        for r in (pass_.work, pass_.fold)
    )
    program = Program(work, fold, Store())
    assert program.fold and not program.obstacle, program.obstacle
    (loop,) = program.script.loops()
    host = TensorFlowHost(
        caller, cache, cancel, frozenset([workload.batch_size]), _BYTES
    )

    datasets = [client.values[0] for client in (*clients, *whole.clients)]
    arguments: list[Any] = pass_.work.select([*given.shared, datasets])
    at = program.script.parameters.index(loop.dataset)
    arguments[at] = [list(host.read(0, loop, Given(each, Use()))) for each in datasets]
    if work.takes_key:
        arguments.append([np.frombuffer(client.key, "<i8") for client in clients] * 2)
    script, call = program.fold
    positions = dict(zip(script.parameters, pass_.fold.inputs, strict=True))
    sources = [positions[name] - len(given.shared) for name in call.inputs]
    assert min(sources) >= 0, "The fold takes a shared value."
    recording = Recording(
        program.script,
        arguments,
        _CLIENTS,
        call.graph,
        sources,
        *_zero_and_answer(given),
        weights,
        {},
    )

    def lower(graph: Blob, types: Sequence[Array]) -> Computation:
        module = recording.modules[graph.digest, tuple(types)] = lowering.lower(
            graph, types
        )
        return module

    # A rehearsal asks for all the modules that a real run would.
    compiler = Compiler(lower, Store())
    lanes = Lanes(2 * _CLIENTS, is_vectorised=True, on_cpu=True)
    recording.play(compiler, NotingLauncher(compiler), lanes, range(2 * _CLIENTS))
    return recording


def _zero_and_answer(given: Assignment) -> tuple[Any, Any]:
    cache, clients = Cache(_BYTES), assignments.keyed_clients(given)
    plain = TensorFlowEngine(cache, Residents(cache), PLAIN).prepare(
        given.pass_, Shared(given.shared), HOST, Cancellation()
    )
    totals, _ = plain.fold(plain.zero(), clients, plain.work(clients, HOST))
    return plain.export(plain.zero()), plain.export(totals)
