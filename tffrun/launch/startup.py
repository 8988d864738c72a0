"""Imports TensorFlow without the lines that it prints on every start."""

import atexit
import contextlib
import functools
import gc
import importlib.metadata
import logging
import os
import re
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tffrun import errors

_log = logging.getLogger(__name__)

_OBJECTS_BETWEEN_COLLECTIONS = 20_000

_BUNDLED = (
    "tensorflow-federated",
    "tensorflow-privacy",
    "tensorflow-model-optimization",
)

_NOISE = re.compile(
    "Unable to register cu[A-Za-z]+ factory"
    "|All log messages before absl::InitializeLog"
    "|Could not find cuda drivers"
    "|Cannot dlopen some GPU libraries"
    "|Skipping registering GPU devices"
    "|failed call to cuInit"
    "|This TensorFlow binary is optimized"
    "|To enable the following instructions"
    "|oneDNN custom operations are on"
    "|SetPriority unimplemented|=== Source Location Trace|cuda_status.cc"
    r"|^$|^I\d{4} "
)


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    """Holds back standard error, then prints all but the known start-up lines.

    TensorFlow logs some of them as errors, so no log level hides them and leaves
    real warnings.
    """
    if "tensorflow" not in sys.modules:  # It reads the level once.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            lines = held.read().decode(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(line for line in lines if not _NOISE.search(line))


def import_tensorflow(*, with_keras: bool = True) -> None:
    """Leaves out slow modules that TensorFlow imports only if they are there.

    Those are Keras's optimisers, and JAX. They can still be imported later, but
    TensorFlow Lite's converter from JAX stays off.
    """
    keras = ["keras.optimizers", "keras.src.optimizers", "tf_keras.src.optimizers"]
    with hiding("jax", *([] if with_keras else keras)):
        import tensorflow  # noqa: F401


@contextlib.contextmanager
def hiding(*names: str) -> Iterator[None]:
    """In this block, those of these modules that are not yet loaded seem absent."""
    absent = set(names) - set(sys.modules)
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(absent))  # None makes an import fail at once.
    try:
        yield
    finally:
        for name in absent:
            del modules[name]


def collect_seldom() -> None:
    """Spares a process of our own the garbage collector's walks through TensorFlow.

    They take an eighth of the time to import it and to trace, and a second on exit.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def check_platform() -> None:
    if sys.platform == "win32":
        raise errors.Error(
            "tffrun does not run on Windows itself. Install it in WSL 2."
        )
    if sys.platform != "linux":
        _warn_of_platform()


@functools.cache
def _warn_of_platform() -> None:
    _log.warning("tffrun is tested on Linux only, and this is %s.", sys.platform)


def finish_installing() -> None:
    """Does what Python does at its start, for one that was running during the install.

    That is usual in a notebook.
    """
    folder = Path(__file__).parents[2]
    bundle = folder / "_tffrun_bundled"
    if bundle.is_dir() and str(bundle) not in sys.path:
        site.addpackage(str(folder), "_tffrun.pth", None)


def hide_gpus() -> bool:
    """Hides the GPUs from this process's TensorFlow. Returns False if it has them.

    It sets no variable, so child processes and other libraries still see them.
    """
    with without_noise():
        import tensorflow as tf

        try:
            tf.config.set_visible_devices([], "GPU")
        except RuntimeError:
            return False
    return True


def load_driver() -> None:
    """Imports TensorFlow and TFF for a driver, which leaves the GPUs to workers."""
    check_platform()
    with without_noise():
        import_tensorflow()
        if not hide_gpus():
            print(
                "tffrun: TensorFlow already holds this host's GPUs, so workers here "
                "may run out of memory. Import tffrun before you make any tensor or "
                "dataset.",
                file=sys.stderr,
            )
        _import_tff()


def _import_tff() -> None:
    """Imports TFF, and says what to remove if a package hides the bundled copy."""
    try:
        import tensorflow_federated  # noqa: F401
    except ImportError as error:
        installed = [
            name
            for name in _BUNDLED
            if any(importlib.metadata.distributions(name=name))
        ]
        if not installed:
            raise
        raise errors.Error(
            f"TFF cannot be imported: {error}\ntffrun has its own copies of TFF and of "
            "what TFF needs, and installed ones hide them. Run: "
            f"pip uninstall {' '.join(installed)}"
        ) from error


def parse_device(text: str) -> tuple[str, int | None]:
    """Returns the kind of device that `text` names, and any GPU number in it."""
    if not (match := re.fullmatch(r"(auto|cpu|xla_cpu|gpu)|gpu:(\d+)", text.lower())):
        raise errors.Error(
            f"The device must be auto, cpu, gpu, gpu:N or xla_cpu, not {text!r}."
        )
    return (match[1], None) if match[1] else ("gpu", int(match[2]))
