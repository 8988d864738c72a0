"""Each workload's model in PyTorch, made from the weights of its Keras twin."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn


def build(name: str, keras_weights: Sequence[np.ndarray]) -> nn.Module:
    *w, kernel, bias = (torch.tensor(weight) for weight in keras_weights)
    match name:
        case "logreg":
            hidden = [nn.Flatten()]
        case "2nn":
            hidden = [nn.Flatten(), _dense(*w[:2]), nn.ReLU()]
            hidden += [_dense(*w[2:]), nn.ReLU()]
        case "cnn":
            hidden = [_ConvolveAndPool(w[:2]), _dense(*w[2:]), nn.ReLU()]
        case "cifar":
            hidden = [_ConvolveAndPool(w[:2], w[2:4]), nn.Dropout(0.25)]
            hidden += [_dense(*w[4:]), nn.ReLU(), nn.Dropout(0.5)]
        case "lstm":
            hidden = [_LastLstmOutput(*w)]
        case _:
            raise KeyError(name)
    return nn.Sequential(*hidden, _dense(kernel, bias))


def _dense(kernel: torch.Tensor, bias: torch.Tensor) -> nn.Module:
    layer = nn.Linear(*kernel.shape)
    layer.load_state_dict({"weight": kernel.T, "bias": bias})
    return layer


class _ConvolveAndPool(nn.Module):
    """Keeps channels last: that is Keras's order, and PyTorch's faster one on a CPU."""

    def __init__(self, *layers: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for kernel, bias in layers:
            conv = nn.Conv2d(kernel.shape[2], len(bias), len(kernel))
            conv.load_state_dict({"weight": kernel.permute(3, 2, 0, 1), "bias": bias})
            self.layers.extend([conv, nn.ReLU(inplace=True)])
        self.layers.to(memory_format=torch.channels_last)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2)
        maps = nn.functional.max_pool2d(self.layers(images), 2)
        return maps.permute(0, 2, 3, 1).flatten(1)


class _LastLstmOutput(nn.Module):
    def __init__(
        self, kernel: torch.Tensor, recurrent_kernel: torch.Tensor, bias: torch.Tensor
    ) -> None:
        super().__init__()
        self.lstm = nn.LSTM(len(kernel), len(recurrent_kernel), batch_first=True)
        self.lstm.load_state_dict(
            {
                "weight_ih_l0": kernel.T,
                "weight_hh_l0": recurrent_kernel.T,
                "bias_ih_l0": bias,
                "bias_hh_l0": torch.zeros_like(bias),
            }
        )
        # Keras has one bias. Training both would double its learning rate.
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        _, (output, _) = self.lstm(pixels)
        return output[0]
