"""The copy of TFF that the build bundles."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

BUNDLE = Path(sysconfig.get_path("purelib"), "_tffrun_bundled")

PROGRAM = """
import numpy as np, tensorflow_federated as tff
numbers = tff.FederatedType(np.int32, tff.CLIENTS)
add_up = tff.federated_computation(lambda values: tff.federated_sum(values), numbers)
print(tff.__file__, add_up([1, 2, 3]))
"""


@pytest.mark.skipif(not BUNDLE.exists(), reason="tffrun is not installed from a build.")
def test_bundled_tff_runs_a_program_that_sets_no_context():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env={**os.environ, "PYTHONPATH": str(BUNDLE), "TFFRUN_TOKEN": "ignored"},
        capture_output=True,
        text=True,
    )

    assert result.stdout.split()[-2:] == [
        f"{BUNDLE}/tensorflow_federated/__init__.py",
        "6",
    ], result.stderr
    assert "Apache License" in (BUNDLE / "tensorflow_federated/LICENSE").read_text()
