"""What a setting names: a path, a function as `module:function`, or an object."""

import contextlib
import dataclasses
import importlib
import numbers
import os
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tffrun import errors

_FUNCTION = re.compile(r"([\w.]+|.+\.py):\w+")
_LIBRARIES = (
    *map(sysconfig.get_path, ["stdlib", "purelib"]),
    str(Path(__file__).parents[1]),
)

_sources: dict[str, tuple[Path, bytes | None]] = {}  # Of the modules that `load` found.


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """Holds an object itself, such as a DataFrame or a Keras model."""

    value: Any


def is_object(value: object) -> bool:
    """Whether it is a thing itself. Keras's models and losses can be called too."""
    if isinstance(value, Given | str | os.PathLike | numbers.Number | type | None):
        return False
    return hasattr(value, "get_config") or not callable(value)


def is_function(value: object) -> bool:
    if not isinstance(value, str):
        return callable(value)
    return bool(_FUNCTION.fullmatch(value)) and not os.path.exists(value)


def describe(value: Any) -> str:
    """Returns a path or a function as a flag would name it, or an object's type."""
    if isinstance(value, Given):
        is_pair = isinstance(value.value, tuple | list) and value.value
        return f"<{type(value.value[0] if is_pair else value.value).__name__}>"
    if not callable(value):
        return os.fspath(value)
    if is_object(value):
        return f"<{type(value).__name__}>"
    return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"


@contextlib.contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Makes a `tffrun.Error` of any other, with the user's line that raised it."""
    try:
        yield
    except errors.Error:
        raise
    except Exception as error:  # The user's code and Keras may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f" At {frame.filename}, line {frame.lineno}: {frame.line}"
            for frame in frames
            if not frame.filename.startswith(_LIBRARIES)
            and "__autograph_generated" not in frame.filename
        ]
        text = re.sub(r"\x1b\[\d+m", "", errors.describe(error))  # Keras's bold type.
        cause = textwrap.shorten(text, 600)
        lines = [f"{what}. {cause}", *own[-1:], advice]
        raise errors.Error("\n".join(filter(None, map(str.strip, lines)))) from error


def load(value: Any) -> Callable[..., Any]:
    """Imports `module:function` from the working folder, or `path.py:function`."""
    if callable(value):
        return value
    module_name, _, name = value.rpartition(":")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().absolute()
        folder, module_name = file.parent, file.stem
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    try:
        module = _imported(module_name, folder)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The user's module is there, and its traceback helps.
        raise errors.Error(
            f"{value}: no module {module_name!r} is installed or in {folder}."
        ) from None
    if not callable(getattr(module, name, None)):
        raise errors.Error(f"{value}: {module!r} has no function {name!r}.")
    return getattr(module, name)


def _imported(name: str, folder: Path) -> ModuleType:
    """Imports a file of the user's again if it was edited, as it is in a notebook."""
    file = folder / f"{name}.py"
    source = file.read_bytes() if file.is_file() else None
    if _sources.get(name, (file, source)) != (file, source) and name in sys.modules:
        Path(sys.modules.pop(name).__cached__).unlink(missing_ok=True)
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    if getattr(module, "__file__", None) == str(file):
        _sources[name] = file, source
    return module
