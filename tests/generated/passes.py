"""Traces a program as a federated computation, and makes its argument."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import at_clients, type_of
from tests.generated import stages, states
from tests.generated.learner import Learner
from tests.generated.programs import Part, Program
from tests.generated.states import State
from tests.generated.steps import Scope

Cohort = list[tuple[tf.data.Dataset, tf.data.Dataset]]


def cohort(program: Program) -> Cohort:
    """Returns two datasets for each client. Clients of one size have the same two."""

    def dataset(first: int, size: int) -> tf.data.Dataset:
        keys = tf.constant(first + np.arange(size) ** 2)
        records = tf.data.Dataset.from_tensor_slices(states.element(keys, 2))
        return stages.build(program.stages, records, Scope().run)

    pairs = {n: (dataset(n, n), dataset(50, n + 1)) for n in set(program.sizes)}
    return [pairs[size] for size in program.sizes]


def trace(program: Program, clients: Cohort) -> tff.Computation:
    """The computation gives each client's last state, and the sum of each aggregate."""
    pair = tff.StructType([type_of(dataset) for dataset in clients[0]])

    @tff.federated_computation(at_clients(pair))
    def computation(pairs: tff.Value) -> tuple[tff.Value, list[tff.Value]]:
        first, second, sums = pairs[0], pairs[1], []
        start = tff.tensorflow.computation(lambda: states.start(1))
        state = tff.federated_eval(start, tff.CLIENTS)
        for part in program.passes:
            match part.kind:
                case "work" | "traced_work":
                    work = _work(part)
                    for _ in range(2 if part.n % 5 == 1 else 1):
                        state = tff.federated_map(work, (state, first, second))
                case "transform":
                    first = tff.federated_map(_transform(part), first)
                case "sequence_map":
                    first = _sequence_map(part, first)
                case "sequence_reduce":
                    state = _sequence_reduce(part, first, state)
                case "aggregate":
                    sums.append(tff.federated_sum(tff.federated_map(_numbers, state)))
                    total = tff.federated_broadcast(sums[-1][0])
                    state = tff.federated_map(_absorb, (state, total))
        return state, sums

    return computation


_numbers = tff.tensorflow.computation(lambda state: tuple(state[:4]))
_absorb = tff.tensorflow.computation(lambda state, total: states.absorb(state, total))


def _work(part: Part) -> tff.Computation:
    @tff.tensorflow.computation
    def work(state: State, first: tf.data.Dataset, second: tf.data.Dataset) -> State:
        if part.kind == "work":
            return Scope((first, second)).run(part.steps, state)
        learner = Learner(part)

        @tf.function(autograph=False)
        def run(state: State, *datasets: tf.data.Dataset) -> State:
            learner.load_weights()
            return Scope(datasets, learner).run(part.steps, state)

        return run(state, first, second)

    return work


def _transform(part: Part) -> tff.Computation:
    def build(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return stages.build(part.stages, dataset, Scope().run)

    traced = tf.function(build, autograph=False) if part.n % 2 else build
    return tff.tensorflow.computation(lambda dataset: traced(dataset))


def _sequence_map(part: Part, datasets: tff.Value) -> tff.Value:
    change = tff.tensorflow.computation(
        lambda element: stages.changed(part, Scope().run, element),
        datasets.type_signature.member.element,
    )
    return tff.sequence_map(change, datasets)


def _sequence_reduce(part: Part, datasets: tff.Value, state: tff.Value) -> tff.Value:
    sequence, zero = datasets.type_signature.member, state.type_signature.member
    read = tff.tensorflow.computation(Scope().reader(part), zero, sequence.element)
    reduce = tff.federated_computation(
        lambda dataset, state: tff.sequence_reduce(dataset, state, read), sequence, zero
    )
    return tff.federated_map(reduce, (datasets, state))
