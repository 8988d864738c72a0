"""Each workload's model in PyTorch, made from the weights of its Keras twin."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

_KERAS_EPSILON = 1e-3  # Of its normalisations.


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
        case "gru":
            hidden = [_LastGruOutput(*w)]
        case "tabular":
            pairs = zip(w[::2], w[1::2], strict=True)
            hidden = [layer for pair in pairs for layer in (_dense(*pair), nn.Tanh())]
        case "resnet20":
            hidden = [_ResNet20(iter(w))]
        case "transformer":
            hidden = [
                _dense(*w[:2]),
                _Encoder(w[2:18]),
                _Encoder(w[18:]),
                _MeanOfRows(),
            ]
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


class _LastGruOutput(nn.Module):
    def __init__(
        self, kernel: torch.Tensor, recurrent_kernel: torch.Tensor, bias: torch.Tensor
    ) -> None:
        super().__init__()

        def in_torchs_order(gates: torch.Tensor) -> torch.Tensor:
            update, reset, new = gates.chunk(3)
            return torch.cat([reset, update, new])

        names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
        weights = map(in_torchs_order, (kernel.T, recurrent_kernel.T, *bias))
        self.gru = nn.GRU(len(kernel), len(recurrent_kernel), batch_first=True)
        self.gru.load_state_dict(dict(zip(names, weights, strict=True)))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.gru(pixels)[1][0]


class _ResNet20(nn.Module):
    """Its normalisations start as Keras's do, so only the filters are taken over."""

    def __init__(self, weights: Iterator[torch.Tensor]) -> None:
        super().__init__()
        filters = (weight for weight in weights if weight.ndim == 4)
        self.stem = _normalized_convolution(next(filters), 1)
        self.inners, self.skips = nn.ModuleList(), nn.ModuleList()
        for first in filters:
            stride = first.shape[3] // first.shape[2]
            skip = _normalized_convolution(next(filters), 2) if stride == 2 else None
            self.skips.append(nn.Identity() if skip is None else skip)
            self.inners.append(
                nn.Sequential(
                    _normalized_convolution(first, stride),
                    nn.ReLU(inplace=True),
                    _normalized_convolution(next(filters), 1),
                )
            )
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = self.stem(pixels.permute(0, 3, 1, 2)).relu()
        for inner, skip in zip(self.inners, self.skips, strict=True):
            x = (inner(x) + skip(x)).relu()
        return x.mean((2, 3))


def _normalized_convolution(kernel: torch.Tensor, stride: int) -> nn.Module:
    size, _, inputs, outputs = kernel.shape
    padding = size // 2 if stride == 1 else 0
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    conv.load_state_dict({"weight": kernel.permute(3, 2, 0, 1)})
    layers = [conv, nn.BatchNorm2d(outputs, eps=_KERAS_EPSILON)]
    if stride > 1 and size > 1:  # Keras then pads only after the image.
        layers.insert(0, nn.ZeroPad2d((0, 1, 0, 1)))
    return nn.Sequential(*layers)


class _Encoder(nn.TransformerEncoderLayer):
    def __init__(self, w: Sequence[torch.Tensor]) -> None:
        width, heads, _ = w[0].shape
        super().__init__(
            width, heads, len(w[11]), 0, layer_norm_eps=_KERAS_EPSILON, batch_first=True
        )
        self.linear1, self.linear2 = _dense(*w[10:12]), _dense(*w[12:14])
        self.self_attn.load_state_dict(
            {
                "in_proj_weight": torch.cat([x.flatten(1).T for x in w[0:6:2]]),
                "in_proj_bias": torch.cat([x.flatten() for x in w[1:6:2]]),
                "out_proj.weight": w[6].flatten(0, 1).T,
                "out_proj.bias": w[7],
            }
        )


class _MeanOfRows(nn.Module):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.mean(1)
