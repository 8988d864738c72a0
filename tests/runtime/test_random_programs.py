"""Random well-typed computations, against an evaluation in plain Python.

A program is a list of steps. Each makes a new value at the clients or at the server
from earlier ones, which it names by numbers that wrap around.
"""

import contextlib

import hypothesis
import numpy as np
import pytest
import tensorflow_federated as tff
from hypothesis import strategies as st

import tffrun
from tests.computations import INTEGERS, at_clients, at_server, integers, total

PRIME = 10007


def mix(a, b):
    """Tells its arguments apart, so swapped or stale values show."""
    return (3 * a + b * b + 1) % PRIME


def computation(function, *types):
    return tff.tensorflow.computation(function, *types)


MIX = computation(mix, np.int64, np.int64)
ADD = computation(lambda a, b: a + b, np.int64, np.int64)
ADD_SQUARE = computation(lambda a, b: a + b * b, np.int64, np.int64)
REPORT = computation(lambda a: a % PRIME, np.int64)
READ = computation(lambda d, x: mix(total(d), x), INTEGERS, np.int64)
SHIFT = computation(lambda d, x: d.map(lambda y: mix(x, y)), INTEGERS, np.int64)
FOLD = tff.federated_computation(
    lambda d, x: tff.sequence_reduce(d, x, MIX), INTEGERS, np.int64
)


def fold(items, state):
    for item in items:
        state = mix(state, item)
    return state


def each(function):
    return lambda *columns: [function(*row) for row in zip(*columns, strict=True)]


def mapped(function):
    return lambda *values: tff.federated_map(function, values)


# What a step takes and gives (c: clients, s: server, d: datasets), in TFF and Python.
STEPS = [
    ("cc", "c", mapped(MIX), each(mix)),
    ("ss", "s", mapped(MIX), mix),
    (
        "cs",
        "c",
        lambda c, s: tff.federated_map(MIX, (c, tff.federated_broadcast(s))),
        lambda c, s: [mix(x, s) for x in c],
    ),
    (
        "c",
        "s",
        lambda c: tff.federated_map(REPORT, tff.federated_sum(c)),
        lambda c: sum(c) % PRIME,
    ),
    (
        "c",
        "s",
        lambda c: tff.federated_aggregate(c, np.int64(0), ADD_SQUARE, ADD, REPORT),
        lambda c: sum(x * x for x in c) % PRIME,
    ),
    ("dc", "c", mapped(READ), each(lambda d, x: mix(sum(d), x))),
    ("dc", "c", mapped(FOLD), each(fold)),
    ("dc", "d", mapped(SHIFT), each(lambda d, x: [mix(x, y) for y in d])),
]


def evaluate(program, side, clients, server, datasets):
    values = {"c": [clients], "s": [server], "d": [datasets]}
    for step, *choices in program:
        takes, gives, *functions = STEPS[step]
        inputs = [
            values[kind][-1 - choice % len(values[kind])]
            for kind, choice in zip(takes, choices, strict=False)
        ]
        values[gives].append(functions[side](*inputs))
    return values["c"][-2:], values["s"][-2:]


@pytest.fixture(scope="module")
def clusters(addresses):
    """One, two and three workers, and so different shards. One address is an alias."""
    alias = addresses[0].replace("127.0.0.1", "localhost")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(tffrun.connect([*addresses, alias][:count]))
            for count in (1, 2, 3)
        ]


numbers = st.integers(0, 99)
steps = st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 2), st.integers(0, 2))


@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    st.lists(steps, min_size=4, max_size=12),
    st.lists(st.tuples(numbers, st.lists(numbers, max_size=3)), max_size=14),
    numbers,
)
def test_random_program_gives_what_python_gives(clusters, program, cohort, server):
    @tff.federated_computation(
        at_clients(np.int64), at_server(np.int64), at_clients(INTEGERS)
    )
    def traced(clients, server, datasets):
        return evaluate(program, 0, clients, server, datasets)

    clients, data = [c for c, _ in cohort], [d for _, d in cohort]
    expected = evaluate(program, 1, clients, server, data)

    for cluster in clusters:
        with tff.framework.get_context_stack().install(cluster.context):
            assert traced(clients, server, [integers(*d) for d in data]) == expected
