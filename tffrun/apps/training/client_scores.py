"""Evaluates a model on each client, many clients to a call."""

import collections
from collections.abc import Callable, Generator
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun.apps import progress
from tffrun.apps.training import ahead
from tffrun.apps.training.checkpoints import Row
from tffrun.apps.training.federation import Cohort, Draw
from tffrun.apps.training.learner import Learner

# A call holds the records of this many rounds, and so of at most this many clients.
_COHORTS_A_CALL = 10
_CLIENTS_A_CALL = 500


def rows(
    learner: Learner, weights: Any, shows_progress: bool
) -> Generator[dict, None, None]:
    """Yields each client's metrics on its training records and its held-out ones."""
    federation = learner.federation
    parts = {"train": federation.train, "eval": federation.held_out_by_client}
    members = {part: set(clients.ids) for part, clients in parts.items()}
    ids = list(dict.fromkeys([*parts["train"].ids, *parts["eval"].ids]))
    cohort = learner.settings.clients_per_round or 1
    step = max(min(cohort * _COHORTS_A_CALL, _CLIENTS_A_CALL), cohort)
    groups = [ids[at : at + step] for at in range(0, len(ids), step)]

    def fetch(group: list[str]) -> dict[str, Cohort]:
        return {
            part: clients.for_evaluation([c for c in group if c in members[part]])
            for part, clients in parts.items()
        }

    evaluate = _evaluation(learner.model, weights, federation.batch_spec)
    showing = progress.bar(total=len(ids), unit="client", enabled=shows_progress)
    with showing as bar, ahead.mapping(fetch, groups) as fetched:
        for group, cohorts in zip(groups, fetched, strict=True):
            table: dict[str, Row] = {client: {} for client in group}
            for part, clients in cohorts.items():
                with tffrun.seeded(Draw.EVALUATION.seed(learner.settings.seed)):
                    scores = (
                        evaluate(weights, clients.datasets) if clients.sizes else []
                    )
                for (id_, size), score in zip(
                    clients.sizes.items(), scores, strict=True
                ):
                    table[id_][f"{part}_examples"] = size
                    table[id_] |= learner.predictor.report(score, part)
            yield from ({"client": id_, **row} for id_, row in table.items() if row)
            bar.update(len(group))


def _evaluation(
    model_fn: Callable[[], tff.learning.models.VariableModel],
    weights: Any,
    batch_spec: Any,
) -> tff.Computation:
    """As TFF's `build_fed_eval`, but the clients' metrics are not summed."""
    weights_type = tff.types.tensorflow_to_type(
        tf.nest.map_structure(lambda w: tf.TensorSpec(w.shape, w.dtype), weights)
    )
    dataset_type = tff.SequenceType(tff.types.tensorflow_to_type(batch_spec))

    @tff.tensorflow.computation(weights_type, dataset_type)
    def evaluate_client(weights: Any, dataset: tf.data.Dataset) -> Any:
        model = model_fn()

        def step(count: tf.Tensor, batch: Any) -> tf.Tensor:
            model.forward_pass(batch, training=False)
            return count + 1

        @tf.function(autograph=False)
        def measure(weights: Any, dataset: tf.data.Dataset) -> Any:
            weights.assign_weights_to(model)
            dataset.reduce(0, step)
            return model.report_local_unfinalized_metrics()

        sums = measure(weights, dataset)
        return collections.OrderedDict(
            (name, finalize(sums[name]))
            for name, finalize in model.metric_finalizers().items()
        )

    @tff.federated_computation(
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(dataset_type, tff.CLIENTS),
    )
    def evaluate(weights: Any, datasets: Any) -> Any:
        at_clients = tff.federated_broadcast(weights)
        return tff.federated_map(evaluate_client, (at_clients, datasets))

    return evaluate
