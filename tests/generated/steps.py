"""What each kind of step does to a client's state. A function is named as its kind."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import tensorflow as tf

from tests.generated import stages, states
from tests.generated.learner import Learner
from tests.generated.programs import Part
from tests.generated.states import Element, State


@dataclasses.dataclass(frozen=True)
class Scope:
    """What steps can reach. In a dataset's function, that is nothing."""

    datasets: tuple[tf.data.Dataset, ...] = ()
    learner: Learner | None = None

    def run(self, steps: Iterable[Part], state: State) -> State:
        for step in steps:
            state = globals()[step.kind](step, state, self)
        return state

    def pipeline(self, step: Part) -> tf.data.Dataset:
        """Builds the step's stages on either dataset, or on the two zipped."""
        first, second = self.datasets
        source = [first, first, second, None][step.n % 4]
        source = stages.zipped(first, second) if source is None else source
        return stages.build(step.stages, source, Scope().run)

    def reader(self, step: Part) -> Callable[[State, Element], State]:
        def read(state: State, element: Element) -> State:
            return self.run(step.steps, states.absorb(state, *element))

        return tf.autograph.experimental.do_not_convert(read)


def arithmetic(step: Part, state: State, scope: Scope) -> State:
    small = state.hash % 17
    return states.absorb(state, state.count, state.flag)._replace(
        count=(state.count * 3 + tf.cast(small, tf.int32) + step.n) % 1009,
        single=0.9 * state.single + tf.sin(tf.cast(small, tf.float32)),
        double=0.9 * state.double + tf.sqrt(tf.cast(small, tf.float64)),
        flag=state.flag ^ (small > 8),
    )


def text(step: Part, state: State, scope: Scope) -> State:
    joined = tf.strings.join([tf.as_string(state.hash), state.text])
    return states.absorb(state, state.text)._replace(
        text=tf.strings.substr(joined, 0, 4 + step.n % 8)
    )


def variable(step: Part, state: State, scope: Scope) -> State:
    held = scope.learner.variables[step.n % 2]
    value = tf.cast(state.hash % 101, held.dtype)
    if step.n % 3 == 0:
        held.assign(value)
    before = held.read_value()
    held.assign_add(value)
    return states.absorb(state, before, held.read_value())


def look_up(step: Part, state: State, scope: Scope) -> State:
    return states.absorb(state, scope.learner.table.lookup(state.hash % 5))


def train(step: Part, state: State, scope: Scope) -> State:
    loss = scope.learner.train(state.hash)
    return state._replace(single=0.9 * state.single + loss)


def seeded_dropout(step: Part, state: State, scope: Scope) -> State:
    return _drop_out(state, seed=step.n + 1)


def unseeded_dropout(step: Part, state: State, scope: Scope) -> State:
    return _drop_out(state, seed=None)


def _drop_out(state: State, seed: int | None) -> State:
    with _in_turn(state):
        kept = tf.keras.layers.Dropout(0.5, seed=seed)(tf.ones([2, 8]), training=True)
    return states.absorb(state, kept)


def seeded_draw(step: Part, state: State, scope: Scope) -> State:
    # Seeds are few, so that equal draws often meet in one graph.
    return _draw(step.n, state, seed=step.n % 2)


def unseeded_draw(step: Part, state: State, scope: Scope) -> State:
    return _draw(step.n, state, seed=None)


def _draw(n: int, state: State, seed: int | None) -> State:
    size = tf.cast(state.hash % 6, tf.int32) if n % 3 == 0 else 3
    sampler = [
        functools.partial(tf.random.uniform, [size]),
        functools.partial(tf.random.uniform, [2, size], dtype=tf.float64),
        functools.partial(tf.random.uniform, [size], 0, 99, tf.int32),
        functools.partial(tf.random.uniform, [size], -9, 2**40, tf.int64),
        functools.partial(tf.random.normal, [size]),
        functools.partial(tf.random.normal, [], dtype=tf.float64),
        functools.partial(tf.random.truncated_normal, [size]),
        functools.partial(tf.random.shuffle, tf.range(size + 3)),
        functools.partial(tf.random.categorical, [[0.0, 1.0, 0.5]], size + 1),
        functools.partial(tf.random.gamma, [size + 1], [0.5, 2.0]),
    ][n // 6]
    with _in_turn(state):
        return states.absorb(state, sampler(seed=seed))


def _in_turn(state: State) -> AbstractContextManager[None]:
    """Draws that wait for nothing race for their generator, on stock too."""
    return tf.control_dependencies([tf.identity(state.hash)])


def loop(step: Part, state: State, scope: Scope) -> State:
    turns = tf.cast(state.hash % 4, tf.int32) if step.n % 2 else 2
    return tf.while_loop(
        lambda turn, _: turn < turns,
        lambda turn, state: (turn + 1, scope.run(step.steps, state)),
        (0, state),
    )[1]


def branch(step: Part, state: State, scope: Scope) -> State:
    otherwise = step.steps[: step.n % 3]
    return tf.cond(
        state.hash % 3 > 0,
        lambda: scope.run(step.steps, state),
        lambda: scope.run(otherwise, states.absorb(state, state.count)),
    )


def switch(step: Part, state: State, scope: Scope) -> State:
    cases = [step.steps, step.steps[-1:], ()]
    return tf.switch_case(
        tf.cast(state.hash % 3, tf.int32),
        [functools.partial(scope.run, steps, state) for steps in cases],
    )


def call(step: Part, state: State, scope: Scope) -> State:
    """Calls a `tf.function`, once or twice."""
    function = tf.function(lambda state: scope.run(step.steps, state), autograph=False)
    return function(function(state)) if step.n % 2 else function(state)


def reduce(step: Part, state: State, scope: Scope) -> State:
    return scope.pipeline(step).reduce(state, scope.reader(step))


def read_twice(step: Part, state: State, scope: Scope) -> State:
    dataset, read = scope.pipeline(step), scope.reader(step)
    return dataset.reduce(dataset.reduce(state, read), read)


def for_loop(step: Part, state: State, scope: Scope) -> State:
    return _for_each(scope.pipeline(step), scope.reader(step), state)


def iterate(step: Part, state: State, scope: Scope) -> State:
    dataset = scope.pipeline(step)
    with _in_turn(state):
        elements = iter(dataset)
    return _for_each(elements, scope.reader(step), state)


@functools.partial(tf.autograph.to_graph, recursive=False)
def _for_each(
    elements: Iterable[Element], read: Callable[[State, Element], State], state: State
) -> State:
    for element in elements:
        state = read(state, element)
    return state
