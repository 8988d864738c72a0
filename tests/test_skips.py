import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SKIPS = {
    "in_a_test": "def test(): pytest.skip('no gcc')",
    "by_a_mark": "@pytest.mark.skipif(True, reason='no gcc')\ndef test(): pass",
    "in_a_fixture": (
        "@pytest.fixture\ndef gcc(): pytest.skip('no gcc')\ndef test(gcc): pass"
    ),
    "of_a_whole_file": "pytest.skip('no gcc', allow_module_level=True)",
}


def run_pytest(folder, source, *flags):
    (folder / "test_skipping.py").write_text(f"import pytest\n{source}\n")
    (folder / "test_passing.py").write_text("def test(): pass\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", folder, *flags]
    return subprocess.run(
        command,
        cwd=ROOT,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("kind", SKIPS)
def test_a_skip_fails_only_if_it_is_forbidden(tmp_path, kind):
    allowed = run_pytest(tmp_path, SKIPS[kind])
    forbidden = run_pytest(tmp_path, SKIPS[kind], "--forbid-skips")

    assert allowed.returncode == 0
    assert forbidden.returncode != 0
    assert "no gcc" in forbidden.stdout


def test_a_test_for_a_real_gpu_may_skip(tmp_path):
    source = "@pytest.mark.gpu\ndef test(): pytest.skip('There is no GPU.')"

    result = run_pytest(tmp_path, source, "--forbid-skips")

    assert result.returncode == 0
    assert "1 passed, 1 skipped" in result.stdout
