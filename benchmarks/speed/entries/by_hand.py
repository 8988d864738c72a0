"""About the most that TensorFlow's CPU kernels allow: FedAvg as one `tf.function`."""

from collections.abc import Iterator

import tensorflow as tf

from benchmarks.speed import keras_models
from benchmarks.speed.entries import threaded
from benchmarks.speed.job import Job, Measurement
from benchmarks.speed.workloads import Workload


def measure(job: Job) -> Iterator[Measurement]:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    return threaded.measure(job, _trainer)


def _trainer(workload: Workload, clients: threaded.Clients) -> threaded.Trainer:
    model = keras_models.build(workload.name)
    variables = model.trainable_variables

    def step(pixels: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(pixels, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=workload.learning_rate, delta=gradient
            )
        return tf.reduce_sum(losses)

    @tf.function
    def train(
        weights: list[tf.Tensor],
        pixels: tf.Tensor,
        labels: tf.Tensor,
        starts: tf.Tensor,
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        sums, loss = [tf.zeros_like(weight) for weight in weights], 0.0
        for client in tf.range(len(clients)):
            tf.nest.map_structure(lambda v, w: v.assign(w), variables, weights)
            first, end = starts[client], starts[client + 1]
            for start in tf.range(first, end, workload.batch_size):
                stop = tf.minimum(start + workload.batch_size, end)
                loss += step(pixels[start:stop], labels[start:stop])
            count = tf.cast(end - first, tf.float32)
            sums = [s + count * v for s, v in zip(sums, variables, strict=True)]
        return sums, loss

    data = list(map(tf.constant, threaded.joined(clients)))
    return lambda weights: train(list(map(tf.constant, weights)), *data)
