"""Gets the network that --model names: a built-in, a file, a function or an object."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.modeling import built_in, keras_file, networks, seeding, user_code
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.networks import Network
from tffrun.modeling.options import BUILT_IN, ModelOptions
from tffrun.records import limits

_SUFFIXES = (".keras", ".h5", ".hdf5")
# The driver holds the network, the server's weights before and after a round, and the
# clients' sum.
_COPIES = 4


def load(options: ModelOptions, encoding: Encoding) -> Network:
    where = flag(options.model)
    model = _create(options, encoding.as_offered())
    version = networks.version_of(model)
    if not (version and isinstance(model, networks.keras_api(version).Model)):
        kind = type(model).__name__
        raise errors.Error(f"{where} must return a Keras model, not {kind}.")
    network = networks.of(model)
    recurrent = network.keras.layers.RNN
    if any(isinstance(each, recurrent) and each.stateful for each in network.layers):
        raise errors.Error(
            f"{where} carries state from one batch to the next, but records are "
            "shuffled. Build it without stateful=True."
        )
    return network


def flag(model: Any) -> str:
    return f"--model={user_code.describe(model)}"


def is_built_in(model: Any) -> bool:
    return isinstance(model, str) and model in BUILT_IN


@contextlib.contextmanager
def building(model: Any, seed: int) -> Iterator[None]:
    """In this block, layers follow the seed and a failure becomes a `tffrun.Error`.

    The user's module is imported first, so that it cannot shift the draws that follow.
    """
    policies = _policies()
    try:
        with (
            user_code.explained(f"{flag(model)} cannot be built"),
            networks.on_tensorflow(),
            tf.variable_creator_scope(_within_memory(flag(model))),
        ):
            if user_code.is_function(model):
                with seeding.following(seed + 1):  # It may make layers of its own.
                    user_code.load(model)
            with seeding.following(seed):
                yield
    finally:
        for module in _policies():  # The next model need not be one of mixed precision.
            module.set_global_policy(policies.get(module, "float32"))


def _policies() -> dict[Any, Any]:
    loaded = filter(None, map(sys.modules.get, ["keras", "tf_keras"]))
    return {k.mixed_precision: k.mixed_precision.global_policy() for k in loaded}


def _within_memory(where: str) -> Callable[..., tf.Variable]:
    """Refuses a variable before it has memory, or the system would end the process."""
    total = 0

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> Any:
        nonlocal total
        shape, dtype = arguments.get("shape"), arguments.get("dtype") or tf.float32
        size = (tf.TensorShape(shape).num_elements() or 0) * tf.as_dtype(dtype).size
        needed = _COPIES * (total + size) - total
        limits.check_memory(needed, f"Training {where}", "Use a smaller model.")
        total += size
        return next_creator(**arguments)

    return create


def _create(options: ModelOptions, encoding: Encoding) -> Any:
    model = options.model
    if isinstance(model, user_code.Given):
        return model.value
    if user_code.is_function(model):
        return _call(user_code.load(model), encoding, flag(model))
    if is_built_in(model):
        with networks.in_single_precision(keras := networks.keras_api(options.keras)):
            return built_in.Builder(keras).build(model, encoding)
    path = Path(model).expanduser()
    if path.suffix.lower() not in _SUFFIXES and not (path / "saved_model.pb").exists():
        raise errors.Error(
            f"{flag(model)} is not {', '.join(BUILT_IN)}, a .keras or .h5 file, "
            "a SavedModel's folder or module:function."
        )
    if not path.exists():
        raise errors.Error(f"{flag(model)}: there is no such file.")
    with user_code.explained(
        f"{flag(model)}: Keras cannot load it",
        "For weights alone, or a model with layers or a loss of your own, give "
        "module:function, and load it there.",
    ):
        return keras_file.load(path, compiled=options.wants_compiled)


def _call(function: Callable[..., Any], encoding: Encoding, where: str) -> Any:
    signature = inspect.signature(function)
    sizes = [len(text.vocabulary) for text in encoding.texts.values()]
    wants_size = sizes and "vocabulary_size" in signature.parameters
    keywords = {"vocabulary_size": max(sizes)} if wants_size else {}
    for arguments in [(), (encoding.input_shape, encoding.outputs)]:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            continue
        return function(*arguments, **keywords)
    raise errors.Error(
        f"{where} must take no arguments, or (input_shape, outputs). With --tokenize "
        "it may also take vocabulary_size."
    )
