"""The ceiling for a compiled engine: FedAvg and its models, written in JAX."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.speed.entries import threaded
from benchmarks.speed.job import Job, Measurement
from benchmarks.speed.workloads import Workload

Weights = Sequence[jax.Array]

# Not those with convolutions of many channels, which XLA is very slow at on a CPU.
_WRITTEN = "logreg", "2nn", "cnn", "lstm"


def measure(job: Job) -> Iterator[Measurement]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    names = [name for name in job.workload_names if name in _WRITTEN]
    return threaded.measure(dataclasses.replace(job, workload_names=names), _trainer)


def _trainer(workload: Workload, clients: threaded.Clients) -> threaded.Trainer:
    pixels, labels, starts = threaded.joined(clients)
    size = workload.batch_size
    data = [jnp.asarray(np.concatenate([x, x[:size]])) for x in (pixels, labels)]

    def loss_of(weights: Weights, batch: Weights, rows: jax.Array) -> jax.Array:
        logits = _logits(workload.name, weights, batch[0])
        losses = -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch[1], 10), 1)
        return jnp.sum(losses, where=jnp.arange(size) < rows) / rows

    @jax.jit
    def train(data: Weights, weights: Weights) -> tuple[Weights, jax.Array]:
        def client(totals: tuple, bounds: Weights) -> tuple[tuple, None]:
            first, end = bounds

            def step(number: jax.Array, carried: tuple) -> tuple:
                start = first + number * size
                batch = [lax.dynamic_slice_in_dim(x, start, size) for x in data]
                rows = jnp.minimum(size, end - start)
                loss, slopes = jax.value_and_grad(loss_of)(carried[0], batch, rows)
                pairs = zip(carried[0], slopes, strict=True)
                moved = [w - workload.learning_rate * slope for w, slope in pairs]
                return moved, carried[1] + loss * rows

            own, loss = lax.fori_loop(
                0, -((first - end) // size), step, (weights, totals[1])
            )
            sums = [s + (end - first) * w for s, w in zip(totals[0], own, strict=True)]
            return (sums, loss), None

        zero = list(map(jnp.zeros_like, weights)), 0.0
        return lax.scan(client, zero, (starts[:-1], starts[1:]))[0]

    return functools.partial(train, data)


def _logits(name: str, w: Weights, x: jax.Array) -> jax.Array:
    if name == "lstm":
        x = _lstm(*w[:3], x)
    elif name == "cnn":
        x = _dense(*w[2:4], _pool(_convolve(*w[:2], x[..., None])))
    elif name == "2nn":
        x = _dense(*w[2:4], _dense(*w[:2], x))
    return x.reshape(len(x), -1) @ w[-2] + w[-1]


def _dense(kernel: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x.reshape(len(x), -1) @ kernel + bias)


def _convolve(kernel: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    maps = lax.conv_general_dilated(
        x, kernel, (1, 1), "VALID", dimension_numbers=layout
    )
    return jax.nn.relu(maps + bias)


def _pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def _lstm(
    kernel: jax.Array, recurrent: jax.Array, bias: jax.Array, x: jax.Array
) -> jax.Array:
    def turn(state: Weights, row: jax.Array) -> tuple[Weights, None]:
        enter, forget, new, leave = jnp.split(row + state[0] @ recurrent, 4, 1)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
        return (jax.nn.sigmoid(leave) * jnp.tanh(cell), cell), None

    zero = jnp.zeros((len(x), len(recurrent)))
    return lax.scan(turn, (zero, zero), x.swapaxes(0, 1) @ kernel + bias)[0][0]
