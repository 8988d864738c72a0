"""Acting on a module once it has been imported."""

import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from tffrun.launch import import_hook


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Returns a list, which gets the module's `value` each time the action runs."""
    (tmp_path / "watched.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def watch():
        seen = []
        import_hook.after_import(
            "watched", lambda: seen.append(sys.modules["watched"].value)
        )
        return seen

    yield watch
    sys.modules.pop("watched", None)


def test_action_follows_the_import_and_leaves_no_trace(watch):
    finders = list(sys.meta_path)
    first, second = watch(), watch()
    assert importlib.util.find_spec("watched")
    assert first == second == []

    module = importlib.import_module("watched")

    assert first == second == [7]
    assert type(module.__loader__) is importlib.machinery.SourceFileLoader
    assert sys.meta_path == finders


def test_action_runs_at_once_for_a_module_that_is_imported(watch):
    importlib.import_module("watched")

    assert watch() == [7]


def test_failed_import_leaves_the_action_for_the_next(watch, tmp_path):
    seen = watch()
    (tmp_path / "watched.py").write_text("raise ImportError('a missing library')")
    with pytest.raises(ImportError, match="a missing library"):
        importlib.import_module("watched")

    (tmp_path / "watched.py").write_text("value = 8")
    importlib.import_module("watched")

    assert seen == [8]
