"""A build hook that bundles the Python files that `bundle.toml` lists.

They go to a private folder that comes last on the path, so a package that the user
installed wins. For an offline build, set TFFRUN_TFF_WHEEL to a local copy of TFF's
wheel, with the others beside it.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
FOLDER = "_tffrun_bundled"


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        listing = tomllib.loads((HERE / "bundle.toml").read_text())
        _unpack(listing["wheel"], _fetch(listing["wheel"], scratch), scratch / FOLDER)
        for change in listing["change"]:
            apply(change, scratch / FOLDER)
        _use_keras_2(scratch / FOLDER / "tensorflow_federated")
        build_data["force_include"][str(scratch / FOLDER)] = FOLDER

    def finalize(self, version: str, build_data: dict[str, Any], path: str) -> None:
        self._scratch.cleanup()


def apply(change: dict[str, str], folder: Path) -> None:
    file = folder / change["file"]
    text = file.read_text(encoding="utf-8")
    if "keep" in change:
        notice = re.match(r"(#.*\n)*", text)[0]
        kept = [match[0] + "\n" for match in re.finditer(change["keep"], text)]
        applies, text = bool(kept), notice + "".join(kept)
    else:
        applies = text.count(change["old"]) == 1
        text = text.replace(change["old"], change["new"])
    if not applies:
        raise RuntimeError(f"A change to {change['file']} no longer applies: {change}")
    file.write_text(f"# Changed by tffrun: {change['why']}\n{text}", encoding="utf-8")


def _use_keras_2(package: Path) -> None:
    """Lets TFF work in a program whose `tf.keras` is Keras 3."""
    chooser = HERE.parent / "tffrun/launch/keras_2.py"
    notice = "# Changed by tffrun: Keras 2 is imported by its own name.\n"
    for file in package.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        if "tf.keras" in text:
            text = re.sub(r"(?m)^import tensorflow as tf$", r"\g<0>, tf_keras", text)
            text = re.sub(r"\btf\.keras\b", "tf_keras", text)
            file.write_text(notice + text, encoding="utf-8")
    (package / "_keras_2.py").write_bytes(chooser.read_bytes())


def _fetch(wheels: list[dict[str, Any]], folder: Path) -> list[Path]:
    """Returns the official file of each wheel."""
    local = os.environ.get("TFFRUN_TFF_WHEEL")
    files = []
    for wheel in wheels:
        requirement = wheel["requirement"]
        pattern = re.sub(r"\W+", "?", requirement) + "-*.whl"
        if local and wheel is wheels[0]:
            file = Path(local)
        else:
            beside = local and next(Path(local).parent.glob(pattern), None)
            file = beside or next(_download(requirement, folder).glob(pattern))
        if hashlib.sha256(file.read_bytes()).hexdigest() != wheel["sha256"]:
            raise RuntimeError(f"{file} is not the official wheel of {requirement}.")
        files.append(file)
    return files


def _download(requirement: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", requirement, "--no-deps"]
    command += ["--only-binary=:all:", "--python-version=3.11", "--quiet"]
    command += ["--platform=manylinux_2_31_x86_64", f"--dest={folder}"]
    if subprocess.run(command).returncode:
        raise RuntimeError(
            f"Cannot download {requirement}. For an offline build, put its wheel "
            "beside the one that TFFRUN_TFF_WHEEL names."
        )
    return folder


def _unpack(wheels: list[dict[str, Any]], files: list[Path], folder: Path) -> None:
    licence = b""  # All are under Apache 2.0. One wheel lacks its text.
    for wheel, file in zip(wheels, files, strict=True):
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.startswith(tuple(wheel["take"])) and name.endswith(".py"):
                    archive.extract(name, folder)
                elif name.endswith("/LICENSE"):
                    licence = archive.read(name)
        package = folder / wheel["take"][0].partition("/")[0]
        (package / "LICENSE").write_bytes(licence)

    # TFF starts this file when a program sets no context of its own.
    stand_in = folder / "tensorflow_federated/data/worker_binary"
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_bytes((HERE / "worker_binary").read_bytes())
    stand_in.chmod(0o755)
