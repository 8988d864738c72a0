"""The manual names what exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tffrun

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "workers/deploy/README.md"]
REFERENCE = (ROOT / "docs/reference.md").read_text()
COMMANDS = [
    f"tffrun.commands.{name}"
    for name in ("compare", "keygen", "predict", "run", "status", "train", "tune")
]


@pytest.mark.parametrize("module", [*COMMANDS, "tffrun_worker.command"])
def test_reference_has_every_flag(module):
    script = f"from {module} import main; main()"
    text = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)

    flags = set(re.findall(r"^  (--\w+)", text, re.MULTILINE))
    assert "--help" in flags
    assert flags <= set(re.findall(r"--\w+", REFERENCE))


def test_reference_has_every_public_name():
    assert set(re.findall(r"\btffrun\.(\w+)", REFERENCE)) == set(tffrun.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]
            assert anchor in slugs
