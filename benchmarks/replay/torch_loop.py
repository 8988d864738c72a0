"""FedAvg as people write it in PyTorch: one model, and a loop over the clients."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from benchmarks.replay.recording import Recording
from benchmarks.speed import torch_models
from benchmarks.speed.workloads import WORKLOADS


def round_of(
    name: str, recording: Recording, cohort: Sequence[int], device: str
) -> Callable[[], list[torch.Tensor]]:
    """Returns a function that trains these recorded clients, and gives their mean.

    As in tffrun's round, the records start on the host and the mean ends there.
    """
    workload = WORKLOADS[name]
    model = torch_models.build(name, recording.weights).to(device)
    weights = list(model.parameters())
    start = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.SGD(weights, workload.learning_rate)
    records = {client: _records(recording, client) for client in set(cohort)}

    def one_round() -> list[torch.Tensor]:
        sums, count = [torch.zeros_like(weight) for weight in weights], 0
        for client in cohort:
            with torch.no_grad():
                torch._foreach_copy_(weights, start)
            columns = (x.to(device).split(workload.batch_size) for x in records[client])
            for pixels, labels in zip(*columns, strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(pixels), labels).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(sums, weights, alpha=len(records[client][1]))
            count += len(records[client][1])
        return [(total / count).cpu() for total in sums]

    return one_round


def _records(recording: Recording, client: int) -> list[torch.Tensor]:
    """Returns a client's pixels and labels."""
    runs = next(
        x[client]
        for x in recording.arguments
        if isinstance(x, list) and isinstance(x[client], list)
    )
    parts = (
        [x if run.is_padded else np.concatenate(x) for x in run.data] for run in runs
    )
    return [torch.tensor(np.concatenate(each)) for each in zip(*parts, strict=True)]
