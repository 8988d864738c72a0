"""The workloads as an ordinary TFF program, which knows nothing of its runtime."""

import itertools
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.speed import keras_models
from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import Examples, Workload

Cohort = list[tf.data.Dataset]
Loop = tff.learning.LoopImplementation


def fed_avg(
    workload: Workload, loop: Loop = Loop.DATASET_REDUCE
) -> tff.learning.templates.LearningProcess:
    """Builds the workload's process, by default with TFF's default loop."""
    pixels = tf.TensorSpec([None, *workload.image_shape])

    def model() -> tff.learning.models.VariableModel:
        return tff.learning.models.from_keras_model(
            keras_models.build(workload.name),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=(pixels, tf.TensorSpec([None], tf.int64)),
        )

    return tff.learning.algorithms.build_weighted_fed_avg(
        model,
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(workload.learning_rate),
        loop_implementation=loop,
    )


def same_cohorts(workload: Workload, examples: Examples) -> Iterator[Cohort]:
    """Gives the same dataset objects for ever."""
    cohort = [
        tf.data.Dataset.from_tensor_slices(client).batch(workload.batch_size)
        for client in workload.cohort(examples)
    ]
    return itertools.repeat(cohort)


def fresh_cohorts(workload: Workload, examples: Examples) -> Iterator[Cohort]:
    """Samples clients and makes their datasets at each step, as real programs do."""

    def scale(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(image, tf.float32) / 255, tf.cast(label, tf.int64)

    def preprocess(dataset: tf.data.Dataset) -> tf.data.Dataset:
        shuffled = dataset.map(scale).shuffle(2 * workload.examples_per_client)
        return shuffled.batch(workload.batch_size)

    clients = ((each.images, each.labels) for each in workload.population(examples))
    data = tff.simulation.datasets.TestClientData(
        {str(number): client for number, client in enumerate(clients)}
    ).preprocess(preprocess)
    random = np.random.default_rng(0)

    def sample() -> Cohort:
        chosen = random.choice(data.client_ids, workload.clients, replace=False)
        return [data.create_tf_dataset_for_client(str(name)) for name in chosen]

    return iter(sample, None)


def measure(job: Job, loop: Loop = Loop.DATASET_REDUCE) -> Iterator[Measurement]:
    """Times the job on TFF's current context."""
    # Stock TFF starts its worker on first use, which is no part of a round.
    tff.tensorflow.computation(lambda: tf.constant(0))()

    for workload in job.workloads:
        process = fed_avg(workload, loop)
        weights = tff.learning.models.ModelWeights(job.initial_weights(workload), [])
        state = process.set_model_weights(process.initialize(), weights)
        for way in job.ways:
            make_cohorts = {"same": same_cohorts, "fresh": fresh_cohorts}[way]
            cohorts = make_cohorts(workload, job.examples())
            rounds = list(itertools.islice(_train(process, state, cohorts), job.rounds))
            yield Measurement(job.entry, workload.name, way, rounds)


def _train(
    process: tff.learning.templates.LearningProcess,
    state: tff.learning.templates.LearningAlgorithmState,
    cohorts: Iterator[Cohort],
) -> Iterator[Round]:
    while True:
        start = time.perf_counter()
        cohort = next(cohorts)
        made = time.perf_counter()
        state, metrics = process.next(state, cohort)
        yield Round(
            seconds=time.perf_counter() - made,
            loss=float(metrics["client_work"]["train"]["loss"]),
            making_seconds=made - start,
        )
