"""pfl-research's FedAvg in PyTorch. torchrun starts it twice, with a thread each.

It is given its best case: clients that are tensors already, and no evaluation.
"""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks.speed import torch_models
from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import Workload


def measure(job: Job) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    for workload in job.workloads:
        rounds = _train(job, workload)
        if torch.distributed.get_rank() == 0:
            yield Measurement(job.entry, workload.name, "same", rounds)
    torch.distributed.barrier()  # A process that leaves mid-exchange aborts.
    torch.distributed.destroy_process_group()


def _train(job: Job, workload: Workload) -> list[Round]:
    cohort = workload.cohort(job.examples())
    clients = [Dataset(tuple(map(torch.from_numpy, client))) for client in cohort]
    in_turn = itertools.cycle(range(workload.clients))
    data = FederatedDataset(clients.__getitem__, user_sampler=in_turn.__next__)
    module = _WithLoss(torch_models.build(workload.name, job.initial_weights(workload)))
    stopwatch = _Stopwatch()

    _FedAvgWithTrainingLoss().run(
        NNAlgorithmParams(
            central_num_iterations=job.rounds,
            evaluation_frequency=job.rounds,
            train_cohort_size=workload.clients,
            val_cohort_size=0,
        ),
        SimulatedBackend(
            training_data=data, val_data=None, postprocessors=[WeightByDatapoints()]
        ),
        PyTorchModel(
            module,
            local_optimizer_create=torch.optim.SGD,
            central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
        ),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=workload.learning_rate,
            local_batch_size=workload.batch_size,
        ),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    return stopwatch.rounds


class _WithLoss(torch.nn.Module):
    """The interface that pfl asks of a model. It keeps the loss of each step."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        self.losses: list[tuple[float, int]] = []

    def loss(self, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.network(pixels), labels)
        self.losses.append((loss.item() * len(labels), len(labels)))
        return loss

    def metrics(self) -> dict[str, Weighted]:
        """Returns the mean loss of the examples since the last call."""
        loss = Weighted(*map(sum, zip(*self.losses, strict=True)))
        self.losses.clear()
        return {"loss": loss}


class _FedAvgWithTrainingLoss(FederatedAveraging):
    """Reports loss as TFF does, where pfl would make two more passes over the data."""

    def get_next_central_contexts(self, *args: Any) -> tuple[Any, Any, Metrics]:
        contexts, model, metrics = super().get_next_central_contexts(*args)
        if contexts:
            contexts = [dataclasses.replace(c, do_evaluation=False) for c in contexts]
        return contexts, model, metrics

    def train_one_user(
        self, state: Any, model: PyTorchModel, *args: Any
    ) -> tuple[Any, Metrics]:
        update, _ = super().train_one_user(state, model, *args)
        return update, Metrics(model.pytorch_model.metrics().items())


class _Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.rounds: list[Round] = []

    def on_train_begin(self, *, model: PyTorchModel) -> Metrics:
        torch.distributed.barrier()
        self._start = time.perf_counter()
        return Metrics()

    def after_central_iteration(
        self, metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        now = time.perf_counter()
        self.rounds.append(Round(now - self._start, metrics["loss"].overall_value))
        self._start = now
        return False, Metrics()
