"""The workloads as an ordinary TFF program, which knows nothing of its runtime."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.speed import keras_models
from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import Examples, Workload

ClientData = tff.simulation.datasets.ClientData
Cohort = list[Any]
Wrap = Callable[[ClientData], Any]
Loop = tff.learning.LoopImplementation

_COHORTS_IN_A_GRAPH = 4


@functools.cache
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


def first_state(
    process: tff.learning.templates.LearningProcess, trainable: list[np.ndarray]
) -> tff.learning.templates.LearningAlgorithmState:
    state = process.initialize()
    others = process.get_model_weights(state).non_trainable
    weights = tff.learning.models.ModelWeights(trainable, others)
    return process.set_model_weights(state, weights)


def same_cohorts(workload: Workload, examples: Examples) -> Iterator[Cohort]:
    """Gives the same dataset objects for ever."""
    cohort = [
        tf.data.Dataset.from_tensor_slices(client).batch(workload.batch_size)
        for client in workload.cohort(examples)
    ]
    return itertools.repeat(cohort)


def client_data(workload: Workload, examples: Examples) -> ClientData:
    clients = ((each.images, each.labels) for each in workload.population(examples))
    return tff.simulation.datasets.TestClientData(
        {str(number): client for number, client in enumerate(clients)}
    ).preprocess(_preprocessing(workload))


def client_data_in_a_graph(workload: Workload, examples: Examples) -> ClientData:
    """Its `dataset_computation` holds the records, so there are fewer clients."""
    clients = workload.population(examples)[: _COHORTS_IN_A_GRAPH * workload.clients]
    images = np.concatenate([each.images for each in clients])
    labels = np.concatenate([each.labels for each in clients])
    bounds = np.cumsum([0, *map(len, clients)])

    def records(client_id: tf.Tensor) -> tf.data.Dataset:
        number = tf.strings.to_number(client_id, tf.int32)
        rows = tf.range(tf.gather(bounds, number), tf.gather(bounds, number + 1))
        own = tf.gather(images, rows), tf.gather(labels, rows)
        return tf.data.Dataset.from_tensor_slices(own)

    ids = list(map(str, range(len(clients))))
    data = ClientData.from_clients_and_tf_fn(ids, records)
    return data.preprocess(_preprocessing(workload))


def _preprocessing(workload: Workload) -> Callable[[tf.data.Dataset], tf.data.Dataset]:
    def scale(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(image, tf.float32) / 255, tf.cast(label, tf.int64)

    def preprocess(dataset: tf.data.Dataset) -> tf.data.Dataset:
        shuffled = dataset.map(scale).shuffle(2 * workload.examples_per_client)
        return shuffled.batch(workload.batch_size)

    return preprocess


def fresh_cohorts(
    workload: Workload, ids: Sequence[str], make: Callable[[str], Any]
) -> Iterator[Cohort]:
    """Samples clients and makes their datasets at each step, as real programs do."""
    random = np.random.default_rng(0)
    while True:
        chosen = random.choice(len(ids), workload.clients, replace=False)
        yield [make(ids[number]) for number in chosen]


def prepare(
    workload: Workload, examples: Examples, way: str, loop: Loop, wrap: Wrap | None
) -> tuple[tff.learning.templates.LearningProcess, Iterator[Cohort]]:
    process = fed_avg(workload, loop)
    if way == "same":
        return process, same_cohorts(workload, examples)
    if way == "ids":
        data = client_data_in_a_graph(workload, examples)
        process = tff.simulation.compose_dataset_computation_with_learning_process(
            data.dataset_computation, process
        )
        return process, fresh_cohorts(workload, data.client_ids, str)
    data = client_data(workload, examples)
    if wrap and way == "handles":
        data = wrap(data)
    make = data.create_tf_dataset_for_client
    return process, fresh_cohorts(workload, data.client_ids, make)


def measure(
    job: Job, loop: Loop = Loop.DATASET_REDUCE, wrap: Wrap | None = None
) -> Iterator[Measurement]:
    """Times the job on TFF's current context. `wrap` is `cluster.client_data`."""
    # Stock TFF starts its worker on first use, which is no part of a round.
    tff.tensorflow.computation(lambda: tf.constant(0))()

    for workload, way in itertools.product(job.workloads, job.ways):
        process, cohorts = prepare(workload, job.examples(), way, loop, wrap)
        state = first_state(process, job.initial_weights(workload))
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
