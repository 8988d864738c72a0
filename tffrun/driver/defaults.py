"""Makes a cluster TFF's default context, and later restores the one before."""

import atexit
import dataclasses
import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tffrun.compiler import tff_private


@dataclasses.dataclass(frozen=True)
class _Entry:
    release: weakref.finalize
    has_workers: bool
    cell: tuple[str, int] | None
    earlier: list[Callable[[], Any]]  # The defaults before it, the newest first.


_entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()


def install(
    context: Any, release: weakref.finalize, has_workers: bool
) -> Callable[[], None]:
    """Sets this thread's default context, and returns the function that undoes it.

    Args:
        context: A cluster's.
        release: Closes that cluster, and is dead once it has.
        has_workers: Whether the cluster started its own workers. Setting up such a
            cluster twice should leave no stray ones. So it does not keep another of
            its kind alive, and it closes those from earlier runs of its notebook cell.
    """
    cell = _running_cell() if has_workers else None
    for other in list(_entries.values()):
        if cell and other.cell and other.cell[0] == cell[0] and other.cell != cell:
            other.release()

    previous = tff_private.default_context()
    before = _entries.get(previous)
    expendable = before and before.has_workers and has_workers
    earlier = [weakref.ref(previous) if expendable else lambda: previous]
    _entries[context] = entry = _Entry(
        release, has_workers, cell, earlier + (before.earlier if before else [])
    )
    tff.framework.set_default_context(context)

    def restore() -> None:
        if entry.earlier and tff_private.default_context() is context:
            candidates = (recall() for recall in entry.earlier)
            tff.framework.set_default_context(next(filter(_is_open, candidates)))

    return restore


@atexit.register
def _forget_other_contexts() -> None:
    """TFF's own context prints an error if it is freed any later than this."""
    for entry in _entries.values():
        entry.earlier.clear()
    if tff_private.default_context() not in _entries:
        tff.test.set_no_default_context()


def _is_open(context: Any) -> bool:
    return context is not None and (
        context not in _entries or _entries[context].release.alive
    )


def _running_cell() -> tuple[str, int] | None:
    """Returns what identifies the notebook cell that is running, and this run of it."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not shell:
        return None
    request = getattr(shell, "parent_header", None) or {}
    cell_id = request.get("metadata", {}).get("cellId")
    source = shell.history_manager.input_hist_raw[-1]
    return cell_id or source, shell.execution_count
