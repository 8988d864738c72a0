"""The networks that --model knows by name. Each is a trunk and one dense layer."""

from typing import Any

from tffrun import errors
from tffrun.modeling import feeds
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.feeds import Feed, Shape
from tffrun.modeling.networks import named_input

_ON_IMAGES = ("cnn", "resnet")


class Builder:
    """Builds them with either version of Keras.

    A trunk takes an input's feed and whether each step is predicted, and gives layers.
    """

    def __init__(self, keras: Any) -> None:
        self._keras, self._layers = keras, keras.layers

    def build(self, name: str, encoding: Encoding) -> Any:
        """With several inputs each has a trunk, and a table has that of the 2nn."""
        keras, layers, target = self._keras, self._layers, encoding.target
        trunk = getattr(self, f"_{name}")
        by_step = target.picks_a_class and bool(target.label_shape)
        if len(encoding.feeds) == 1:
            (feed,) = encoding.feeds
            is_image = name in _ON_IMAGES or (by_step and len(target.label_shape) == 2)
            first = keras.Input((*feed.shape, 1)[:3] if is_image else feed.shape)
            parts = [first, *trunk(feed, by_step), layers.Dense(encoding.outputs)]
            return keras.Sequential(parts)
        inputs, ends = {}, []
        for input_, feed in zip(encoding.inputs, encoding.feeds, strict=True):
            x = inputs[input_] = named_input(keras, input_, feed.shape)
            is_plain = name != "logreg" and isinstance(feed, feeds.Vector)
            is_plain |= name in _ON_IMAGES and len(feed.shape) == 1
            if name in _ON_IMAGES and len(feed.shape) == 2:
                x = layers.Reshape((*feed.shape, 1))(x)
            for layer in (self._2nn if is_plain else trunk)(feed, by_step):
                x = layer(x)
            ends.append(x)
        if len({len(end.shape) for end in ends}) > 1:
            raise errors.Error(
                f"--model={name} takes one input for a label at each step."
            )
        joined = layers.Concatenate()(ends)
        return keras.Model(inputs, layers.Dense(encoding.outputs)(joined))

    def _logreg(self, feed: Feed, by_step: bool) -> list[Any]:
        if isinstance(feed, feeds.Tokens):
            words = self._embedding(_rows(feed), 64, is_padded=False)
            return [words] if by_step else [words, self._layers.GlobalMaxPooling1D()]
        return self._as_steps(feed.shape) if by_step else [self._layers.Flatten()]

    def _2nn(self, feed: Feed, by_step: bool) -> list[Any]:
        start = self._logreg(feed, by_step)
        return [*start, *(self._layers.Dense(200, "relu") for _ in range(2))]

    def _cnn(self, feed: Feed, by_step: bool) -> list[Any]:
        layers = self._layers
        _check_images("cnn", feed.shape)
        if by_step:  # A label for each pixel.
            return [
                layers.Conv2D(32, 3, padding="same", activation="relu"),
                layers.Conv2D(32, 3, padding="same", activation="relu"),
            ]
        return [
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(64, "relu"),
        ]

    def _resnet(self, feed: Feed, by_step: bool) -> list[Any]:
        """He et al.'s ResNet-20 for CIFAR, with group normalisation."""
        layers = self._layers

        def conv(x: Any, filters: int, size: int, stride: int) -> Any:
            x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
            return layers.GroupNormalization(2)(x)

        _check_images("resnet", feed.shape)
        if by_step:
            raise errors.Error("--model=resnet predicts one label for a whole image.")
        image = self._keras.Input((*feed.shape, 1)[:3])
        x = layers.ReLU()(conv(image, 16, 3, 1))
        for filters in [16] * 3 + [32] * 3 + [64] * 3:
            stride = filters // x.shape[-1]
            y = conv(layers.ReLU()(conv(x, filters, 3, stride)), filters, 3, 1)
            shortcut = x if stride == 1 else conv(x, filters, 1, stride)
            x = layers.ReLU()(layers.Add()([shortcut, y]))
        return [self._keras.Model(image, layers.GlobalAveragePooling2D()(x))]

    def _lstm(self, feed: Feed, by_step: bool) -> list[Any]:
        if rows := _rows(feed):
            is_padded = not isinstance(feed, feeds.Whole) or feed.array.is_padded
            start = [self._embedding(rows, 32, is_padded)]
        elif isinstance(feed, feeds.Whole) and len(feed.shape) <= 2:
            start = self._as_steps(feed.shape)
        else:
            raise errors.Error(
                "--model=lstm needs sequences: text with --tokenize, or an array of "
                "shape (steps,) or (steps, features) for each record."
            )
        lstm = self._layers.LSTM(128, return_sequences=by_step)
        lstm.supports_masking = True  # It does, but Keras 3 warns that it does not.
        return [*start, lstm]

    def _embedding(self, rows: int, width: int, is_padded: bool) -> Any:
        """From Keras's small first values, plain SGD hardly gets under way."""
        values = self._keras.initializers.RandomNormal(stddev=0.5)
        return self._layers.Embedding(rows, width, values, mask_zero=is_padded)

    def _as_steps(self, shape: Shape) -> list[Any]:
        return [self._layers.Reshape((*shape, 1))] if len(shape) == 1 else []


def _rows(feed: Feed) -> int:
    """The size of the embedding that a feed needs, or 0."""
    if isinstance(feed, feeds.Tokens):
        return len(feed.text.vocabulary)
    return feed.array.ids if isinstance(feed, feeds.Whole) else 0


def _check_images(name: str, shape: Shape) -> None:
    if len(shape) not in (2, 3) or min(shape[:2]) < 4:
        raise errors.Error(
            f"--model={name} needs images of at least 4x4, but a record has "
            f"shape {shape}."
        )
