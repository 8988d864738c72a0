"""The networks that --model knows by name. Each is a trunk and one dense layer."""

from collections.abc import Callable
from typing import Any

from tensorflow import keras

from tffrun import errors
from tffrun.modeling import feeds
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.feeds import Feed, Shape

layers = keras.layers

_ON_IMAGES = ("cnn", "resnet")

# Takes an input's feed, and whether each step is predicted. Gives the layers.
_Trunk = Callable[[Feed, bool], list[Any]]


def build(name: str, encoding: Encoding) -> keras.Model:
    """With several inputs each has a trunk, and a table has that of the 2nn."""
    target, trunk = encoding.target, _TRUNKS[name]
    is_by_step = bool(target.label_shape) and target.task not in ("regression", "tags")
    if len(encoding.feeds) == 1:
        (feed,) = encoding.feeds
        is_by_pixel = is_by_step and len(target.label_shape) == 2
        shape = (
            (*feed.shape, 1)[:3] if name in _ON_IMAGES or is_by_pixel else feed.shape
        )
        parts = [keras.Input(shape), *trunk(feed, is_by_step)]
        return keras.Sequential([*parts, layers.Dense(target.outputs)])
    inputs, ends = {}, []
    for input_, feed in zip(encoding.inputs, encoding.feeds, strict=True):
        x = inputs[input_] = keras.Input(feed.shape)
        is_plain = name != "logreg" and isinstance(feed, feeds.Vector)
        is_plain |= name in _ON_IMAGES and len(feed.shape) == 1
        if name in _ON_IMAGES and len(feed.shape) == 2:
            x = layers.Reshape((*feed.shape, 1))(x)
        for layer in (_2nn if is_plain else trunk)(feed, is_by_step):
            x = layer(x)
        ends.append(x)
    if len({end.shape.rank for end in ends}) > 1:
        raise errors.Error(f"--model={name} takes one input for a label at each step.")
    return keras.Model(inputs, layers.Dense(target.outputs)(layers.Concatenate()(ends)))


def _rows(feed: Feed) -> int:
    """The size of the embedding that a feed needs, or 0."""
    if isinstance(feed, feeds.Tokens):
        return len(feed.text.vocabulary)
    return feed.array.ids if isinstance(feed, feeds.Whole) else 0


def _logreg(feed: Feed, is_by_step: bool) -> list[Any]:
    if isinstance(feed, feeds.Tokens):
        words = _embedding(_rows(feed), 64, is_padded=False)
        return [words] if is_by_step else [words, layers.GlobalMaxPooling1D()]
    return _by_step(feed.shape) if is_by_step else [layers.Flatten()]


def _2nn(feed: Feed, is_by_step: bool) -> list[Any]:
    return [*_logreg(feed, is_by_step), *(layers.Dense(200, "relu") for _ in range(2))]


def _cnn(feed: Feed, is_by_step: bool) -> list[Any]:
    _check_images("cnn", feed.shape)
    if is_by_step:  # A label for each pixel.
        return [
            layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(2)
        ]
    return [
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(64, "relu"),
    ]


def _resnet(feed: Feed, is_by_step: bool) -> list[Any]:
    """He et al.'s ResNet-20 for CIFAR, with group normalisation."""

    def convolved(x: Any, filters: int, size: int, stride: int) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.GroupNormalization(2)(x)

    _check_images("resnet", feed.shape)
    if is_by_step:
        raise errors.Error("--model=resnet predicts one label for a whole image.")
    image = keras.Input((*feed.shape, 1)[:3])
    x = layers.ReLU()(convolved(image, 16, 3, 1))
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        stride = filters // x.shape[-1]
        y = convolved(layers.ReLU()(convolved(x, filters, 3, stride)), filters, 3, 1)
        shortcut = x if stride == 1 else convolved(x, filters, 1, stride)
        x = layers.ReLU()(layers.Add()([shortcut, y]))
    return [keras.Model(image, layers.GlobalAveragePooling2D()(x))]


def _lstm(feed: Feed, is_by_step: bool) -> list[Any]:
    if rows := _rows(feed):
        is_padded = not isinstance(feed, feeds.Whole) or feed.array.is_padded
        start = [_embedding(rows, 32, is_padded)]
    elif isinstance(feed, feeds.Whole) and len(feed.shape) <= 2:
        start = _by_step(feed.shape)
    else:
        raise errors.Error(
            "--model=lstm needs sequences: text with --tokenize, or an array of shape "
            "(steps,) or (steps, features) for each record."
        )
    return [*start, layers.LSTM(128, return_sequences=is_by_step)]


def _embedding(rows: int, width: int, is_padded: bool) -> Any:
    """From Keras's small first values, plain SGD hardly gets under way."""
    values = keras.initializers.RandomNormal(stddev=0.5)
    return layers.Embedding(rows, width, values, mask_zero=is_padded)


def _by_step(shape: Shape) -> list[Any]:
    return [layers.Reshape((*shape, 1))] if len(shape) == 1 else []


def _check_images(name: str, shape: Shape) -> None:
    if len(shape) not in (2, 3) or min(shape[:2]) < 4:
        raise errors.Error(
            f"--model={name} needs images of at least 4x4, but a record has "
            f"shape {shape}."
        )


_TRUNKS: dict[str, _Trunk] = {
    "logreg": _logreg,
    "2nn": _2nn,
    "cnn": _cnn,
    "resnet": _resnet,
    "lstm": _lstm,
}
NAMES = tuple(_TRUNKS)
