"""TFF's own tools work with the versions that tffrun installs."""

import asyncio
import collections

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

STATE = tff.learning.templates.LearningAlgorithmState(
    global_model_weights=tff.learning.models.ModelWeights(
        [np.float32([[1, 2], [3, 4]])], []
    ),
    distributor=(),
    client_work=(),
    aggregator=collections.OrderedDict(value_sum_process=(), weight_sum_process=()),
    finalizer=collections.OrderedDict(learning_rate=np.float32(0.5)),
)


def test_a_learning_state_is_saved_and_loaded(tmp_path):
    manager = tff.program.FileProgramStateManager(tmp_path)
    blank = tf.nest.map_structure(np.zeros_like, STATE)

    asyncio.run(manager.save(STATE, 3))
    loaded, version = asyncio.run(manager.load_latest(blank))

    assert version == 3
    assert loaded.global_model_weights.trainable[0].tolist() == [[1, 2], [3, 4]]
    assert loaded.finalizer == {"learning_rate": 0.5}


def test_a_released_value_is_read_back(tmp_path):
    manager = tff.program.SavedModelFileReleaseManager(tmp_path)
    metrics = {"train": {"loss": 0.25}, "sizes": (3, 4)}

    asyncio.run(manager.release(metrics, key=1))

    assert asyncio.run(manager.get_value(1)) == metrics
