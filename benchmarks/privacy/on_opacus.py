"""Prints the seconds of a step of Opacus's on one core, in each of two modes.

Usage: python on_opacus.py MODEL BATCH_SIZE

The batches are ready tensors, so the time of Opacus's data loader is left out.
"""

import json
import statistics
import sys
import time

import opacus
import torch
from torch import nn


def build(name):
    if name == "2nn":
        hidden = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(5408, 64), nn.ReLU(), nn.Linear(64, 10))


def seconds(name, batch_size, mode):
    records = 50 * batch_size
    images, labels = torch.rand(records, 1, 28, 28), torch.randint(10, (records,))
    data = torch.utils.data.TensorDataset(images, labels)
    model, loss = build(name), nn.CrossEntropyLoss()
    model, optimizer, *others = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.05),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(data, batch_size),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss, times = others[0] if mode == "ghost" else loss, []
    for _ in range(20):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss(model(images[:batch_size]), labels[:batch_size]).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[5:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    given = sys.argv[1], int(sys.argv[2])
    print(
        json.dumps({f"Opacus {m} ms": seconds(*given, m) for m in ("hooks", "ghost")})
    )
