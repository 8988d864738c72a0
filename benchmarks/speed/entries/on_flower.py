"""Flower's FedAvg in PyTorch, simulated on two Ray actors with a thread each.

It is given its best case: actors keep their model and data between messages, nothing
is evaluated, and the server looks for replies every 10 ms instead of every 100.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence

import torch
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed import torch_models
from benchmarks.speed.job import Job, Measurement, Round
from benchmarks.speed.workloads import WORKLOADS, Workload

_BACKEND = {
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
    "init_args": {"num_cpus": 2, "num_gpus": 0, "log_to_driver": False},
}

client = ClientApp()


@client.query()
def wake(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    # PyTorch imports much of itself when the first optimizer is made.
    torch.optim.SGD([torch.zeros(1)], 1.0)
    return Message(RecordDict(), reply_to=message)


@client.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    workload = WORKLOADS[config["workload"]]
    model, clients = _load(config["job"], workload)
    pixels, labels = clients[context.node_config["partition-id"]]

    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), workload.learning_rate)
    losses = []
    size = workload.batch_size
    for x, y in zip(pixels.split(size), labels.split(size), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item() * len(y))

    metrics = {"loss": sum(losses), "num-examples": len(labels)}
    reply = {"arrays": ArrayRecord(model.state_dict()), "train": MetricRecord(metrics)}
    return Message(RecordDict(reply), reply_to=message)


@functools.lru_cache(maxsize=1)
def _load(
    job_json: str, workload: Workload
) -> tuple[torch.nn.Module, list[tuple[torch.Tensor, ...]]]:
    job = Job.from_json(job_json)
    cohort = workload.cohort(job.examples())
    model = torch_models.build(workload.name, job.initial_weights(workload))
    return model, [tuple(map(torch.from_numpy, each)) for each in cohort]


def measure(job: Job) -> Iterator[Measurement]:
    # A simulation has a fixed number of clients, and takes seconds to start.
    for clients, workloads in itertools.groupby(job.workloads, lambda w: w.clients):
        yield from _simulate(job, list(workloads), clients)


def _simulate(
    job: Job, workloads: Sequence[Workload], clients: int
) -> list[Measurement]:
    measurements = []
    server = ServerApp()

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        grid.pull_interval = 0.01
        while len(nodes := list(grid.get_node_ids())) < clients:
            time.sleep(0.1)
        # Starting the actors is no part of a round.
        grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
        for workload in workloads:
            rounds = _train(job, workload, grid)
            measurements.append(Measurement(job.entry, workload.name, "same", rounds))

    run_simulation(server, client, num_supernodes=clients, backend_config=_BACKEND)
    return measurements


def _train(job: Job, workload: Workload, grid: Grid) -> list[Round]:
    def mean_loss(replies: list[RecordDict], weight: str) -> MetricRecord:
        # Flower carries on without a failed client, which would flatter its time.
        if len(replies) != workload.clients:
            raise RuntimeError(f"{len(replies)} of {workload.clients} clients replied.")
        loss, count = (sum(r["train"][k] for r in replies) for k in ("loss", weight))
        return MetricRecord({"loss": loss / count})

    model = torch_models.build(workload.name, job.initial_weights(workload))
    times = []
    result = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=mean_loss).start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=job.rounds,
        train_config=ConfigRecord({"job": job.to_json(), "workload": workload.name}),
        # Flower calls this before the first round and after each.
        evaluate_fn=lambda *_: times.append(time.perf_counter()),
    )
    return [
        Round(end - start, result.train_metrics_clientapp[number]["loss"])
        for number, (start, end) in enumerate(itertools.pairwise(times), start=1)
    ]
