"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ADAPTER = "workers/tffrun_worker/executor_group.py"

# Each package of the runtime may import only those before it.
LAYERS = ["graphs", "wire", "engine", "planning", "scheduling", "frontend", "launch"]


def imports(folder):
    """Yields each file under `folder` with each name that it imports."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        name = file.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((name, f"{node.module}.{a.name}") for a in node.names)


def importers(folder, *prefixes):
    return {file for file, name in imports(folder) if name.startswith(prefixes)}


def test_driver_never_imports_the_worker():
    assert not importers("tffrun", "tffrun_worker")


@pytest.mark.parametrize(
    "folder", ["workers", "tffrun/graphs", "tffrun/wire", "tffrun/engine"]
)
def test_only_the_adapter_brings_tff_into_a_worker(folder):
    tff = (
        "tensorflow_federated",
        "tffrun.tff_private",
        "tffrun.planning",
        "tffrun.frontend",
    )

    assert importers(folder, *tff) <= {ADAPTER}


def test_one_module_holds_the_imports_of_tffs_private_modules():
    private = "tensorflow_federated."

    assert importers("tffrun", private) | importers("workers", private) == {
        "tffrun/tff_private.py"
    }


@pytest.mark.parametrize("position", range(len(LAYERS) - 1))
def test_a_layer_imports_none_above_it(position):
    above = (f"tffrun.{layer}" for layer in LAYERS[position + 1 :])

    assert not importers(f"tffrun/{LAYERS[position]}", *above)
