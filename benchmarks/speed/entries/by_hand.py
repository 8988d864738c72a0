"""The ceiling: FedAvg written by hand in TensorFlow, for equal clients in memory.

Each of two threads trains half the cohort in one call, on batches stacked in advance.
"""

import time
from collections.abc import Callable, Iterator
from concurrent import futures

import numpy as np
import tensorflow as tf

from benchmarks.speed import keras_models
from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import LEARNING_RATE, Workload

_THREADS = 2

Weights = list[tf.Tensor]


def measure(job: Job) -> Iterator[Measurement]:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        for workload in job.workloads:
            rounds = list(_train(job, workload, pool))
            yield Measurement(job.entry, workload.name, "same", rounds)


def _train(job: Job, workload: Workload, pool: futures.Executor) -> Iterator[Round]:
    shape = (_THREADS, workload.clients // _THREADS, -1, workload.batch_size)
    pixels, labels = workload.cohort(job.examples()).for_training()
    pixels = tf.unstack(pixels.reshape(*shape, 28, 28))
    labels = tf.unstack(labels.reshape(shape))
    trainers = [_trainer(keras_models.build(workload.name)) for _ in range(_THREADS)]
    weights = [tf.constant(weight) for weight in job.initial_weights(workload)]

    for _ in range(job.rounds):
        start = time.perf_counter()
        calls = [
            pool.submit(trainer, weights, x, y)
            for trainer, x, y in zip(trainers, pixels, labels, strict=True)
        ]
        sums, losses = zip(*(call.result() for call in calls), strict=True)
        weights = [tf.add_n(s) / workload.clients for s in zip(*sums, strict=True)]
        yield Round(time.perf_counter() - start, float(np.mean(losses)))


def _trainer(model: tf.keras.Model) -> Callable[..., tuple[Weights, tf.Tensor]]:
    """Returns a function that sums its clients' trained weights, and averages loss."""
    variables = model.trainable_variables

    def step(pixels: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(pixels, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=LEARNING_RATE, delta=gradient
            )
        return loss

    @tf.function
    def train(
        weights: Weights, pixels: tf.Tensor, labels: tf.Tensor
    ) -> tuple[Weights, tf.Tensor]:
        clients, batches, _ = labels.shape
        sums = [tf.zeros_like(weight) for weight in weights]
        loss = 0.0
        for client in tf.range(clients):
            tf.nest.map_structure(lambda v, w: v.assign(w), variables, weights)
            for batch in tf.range(batches):
                loss += step(pixels[client, batch], labels[client, batch])
            sums = tf.nest.map_structure(tf.add, sums, variables)
        return sums, loss / (clients * batches)

    return train
