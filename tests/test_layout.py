"""Imports point one way."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ADAPTER = "workers/tffrun_worker/executor_group.py"

# Each package may import only those after it.
LAYERS = [
    *(
        "commands",
        "apps",
        "runs",
        "modeling",
        "records",
        "launch",
        "driver",
        "compiler",
    ),
    *("engines", "execution", "privacy", "graphs", "transport", "plan"),
]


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
    "folder",
    ["workers", *(f"tffrun/{name}" for name in LAYERS[LAYERS.index("engines") :])],
)
def test_only_the_adapter_brings_tff_into_a_worker(folder):
    tff = "tensorflow_federated", "tffrun.compiler", "tffrun.driver"

    assert importers(folder, *tff) <= {ADAPTER}


def test_one_module_holds_the_imports_of_tffs_private_modules():
    private = "tensorflow_federated."

    assert importers("tffrun", private) | importers("workers", private) == {
        "tffrun/compiler/tff_private.py"
    }


def test_nothing_lies_loose():
    found = {path.name for path in (ROOT / "tffrun").iterdir()} - {"__pycache__"}

    assert found == {"__init__.py", "errors.py", *LAYERS}


@pytest.mark.parametrize("position", range(1, len(LAYERS)), ids=LAYERS[1:])
def test_a_layer_imports_none_above_it(position):
    above = (f"tffrun.{layer}" for layer in LAYERS[:position])

    assert not importers(f"tffrun/{LAYERS[position]}", *above)


def test_driver_needs_no_engine():
    assert not importers("tffrun/driver", "tffrun.engines")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside a function, or only for type checking, count too."""
    found = [*imports("tffrun"), *imports("workers")]
    files = {
        file.removeprefix("workers/").removesuffix(".py").replace("/", "."): file
        for file, _ in found
    }
    sorter = graphlib.TopologicalSorter()
    for file, name in found:
        if imported := files.get(name) or files.get(name.rpartition(".")[0]):
            sorter.add(file, imported)

    order = list(sorter.static_order())  # Raises on a circle, and names its files.

    assert order.index("tffrun/errors.py") < order.index("tffrun/commands/entry.py")


def test_apps_reach_nothing_below_launching_but_privacy():
    lower = set(LAYERS[LAYERS.index("launch") + 1 :]) - {"privacy"}
    below = (f"tffrun.{layer}" for layer in lower)

    assert not importers("tffrun/apps", *below)


def test_the_worker_imports_no_app():
    assert importers("workers", "tffrun.records")
    assert not importers("workers", "tffrun.apps")


def test_records_need_no_tensorflow():
    assert not importers("tffrun/records", "tensorflow", "tf_keras", "keras")


@pytest.mark.parametrize("folder", ["plan", "privacy"])
def test_plan_and_privacy_need_no_tensorflow(folder):
    assert not importers(f"tffrun/{folder}", "tensorflow")


def test_translator_and_mapping_need_only_jax_and_numpy():
    script = (
        "import sys, types;"
        "sys.modules['tffrun'] = package = types.ModuleType('tffrun');"
        f"package.__path__ = [{str(ROOT / 'tffrun')!r}];"
        "sys.modules.update(tensorflow=None, grpc=None, absl=None);"
        "import benchmarks.replay.run"
    )

    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_no_module_reads_a_private_field_of_another_object():
    ours, reads = set(), []
    files = [*(ROOT / "tffrun").rglob("*.py"), *(ROOT / "workers").rglob("*.py")]
    for file in (file for file in files if not file.stem.endswith("_pb2")):
        private = [
            node
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        ]
        own = {n.attr for n in private if ast.unparse(n.value) == "self"}
        ours |= own
        reads += [(file.name, n.attr) for n in private if n.attr not in own]

    assert reads  # TensorFlow's and TFF's, so the search does find such reads.
    assert not [read for read in reads if read[1] in ours]
