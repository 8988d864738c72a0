"""What a setting names: a path, a function as `module:function`, or an object."""

import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tffrun import errors

_FUNCTION = re.compile(r"([\w.]+|.+\.py):\w+")


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """Holds a DataFrame or the like, which `==` would compare cell by cell."""

    value: Any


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
    return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"


def load(value: Any) -> Callable[..., Any]:
    """Imports `module:function` from the working folder, or `path.py:function`."""
    if callable(value):
        return value
    module_name, _, name = value.rpartition(":")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().absolute()
        folder, module_name = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The user's module is there, and its traceback helps.
        raise errors.Error(
            f"{value}: no module {module_name!r} is installed or in {folder}."
        ) from None
    if not callable(getattr(module, name, None)):
        raise errors.Error(f"{value}: {module!r} has no function {name!r}.")
    return getattr(module, name)
