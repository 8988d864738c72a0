"""A build hook that bundles TensorFlow Federated's Python files with tffrun.

TFF 0.87 cannot be a dependency, because it pins a jaxlib that PyPI no longer has.
Its files go to a private folder that comes last on the path, so a TFF that the
user installed wins. For an offline build, set TFFRUN_TFF_WHEEL to a local copy.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

REQUIREMENT = "tensorflow-federated==0.87.0"
SHA256 = "7d6f66b4afb5fdf94fc790fd4610b9e216b2f124a2643d7852ed44e5ed218c56"
FOLDER = "_tffrun_bundled"


class BundleTff(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        wheel = Path(os.environ.get("TFFRUN_TFF_WHEEL") or _download(scratch))
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
            raise RuntimeError(f"{wheel} is not the official wheel of {REQUIREMENT}.")

        _unpack(wheel, scratch / FOLDER)
        (scratch / "path").write_text(f"{FOLDER}\n")
        build_data["force_include"][str(scratch / FOLDER)] = FOLDER
        build_data["force_include"][str(scratch / "path")] = f"{FOLDER}.pth"

    def finalize(self, version: str, build_data: dict[str, Any], path: str) -> None:
        self._scratch.cleanup()


def _download(folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", REQUIREMENT, "--no-deps"]
    command += ["--only-binary=:all:", "--python-version=3.11", "--quiet"]
    command += ["--platform=manylinux_2_31_x86_64", f"--dest={folder}"]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


def _unpack(wheel: Path, folder: Path) -> None:
    package = folder / "tensorflow_federated"
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(".py"):
                archive.extract(name, folder)
        for name in archive.namelist():
            if name.endswith("/LICENSE"):
                (package / "LICENSE").write_bytes(archive.read(name))

    # TFF starts this file when a program sets no context of its own.
    stand_in = package / "data" / "worker_binary"
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_bytes(Path(__file__).with_name("worker_binary").read_bytes())
    stand_in.chmod(0o755)
