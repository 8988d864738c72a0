"""Makes a network's first weights follow a seed, whatever the process did before."""

import contextlib
import random
from collections.abc import Iterator

# Keras 3 imports this, which draws from `random`. Within `following`, the first network
# of a process would then get other weights than the next.
import rich.style  # noqa: F401
from tf_keras.src.backend import _SEED_GENERATOR as _KERAS_2


@contextlib.contextmanager
def following(seed: int) -> Iterator[None]:
    """Seeds `random` for the block, as Keras draws its initialisers' seeds from it.

    After `keras.utils.set_random_seed`, Keras 2 uses a generator of its own instead, so
    that is set aside. TensorFlow's global seed stays as it is.
    """
    state, generator = random.getstate(), getattr(_KERAS_2, "generator", None)
    random.seed(seed)
    _KERAS_2.generator = None
    try:
        yield
    finally:
        random.setstate(state)
        _KERAS_2.generator = generator
