"""The tutorial's files and commands, as the page has them."""

import os
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


@pytest.mark.timeout(900)
def test_the_page_leads_from_an_empty_folder_to_a_table_and_a_plot(addresses, tmp_path):
    for name, code in re.findall(r"`(\w+\.py)`:\n\n```python\n([^`]*)```", PAGE):
        (tmp_path / name).write_text(code)
    commands = "".join(re.findall(r"```sh\n([^`]*)```", PAGE))
    environment = os.environ | {"TFFRUN_WORKERS": ",".join(addresses)}
    del environment["TF_USE_LEGACY_KERAS"]

    printed = subprocess.check_output(
        ["bash", "-ec", commands], cwd=tmp_path, env=environment, text=True
    )

    table = pd.read_csv(tmp_path / "paper/comparison.csv")
    assert set(table.algorithm) == {"fedavg", "algorithm.py:clipped_momentum"}
    assert table.runs.tolist() == [3, 3]
    assert (table.eval_top2_mean > table.eval_accuracy_mean).all()
    assert table.eval_accuracy_mean.min() > 0.6
    assert (tmp_path / "paper/comparison.png").stat().st_size > 10_000
    assert re.search(r"^\[0 1 \d 3 4\]$", printed, re.MULTILINE)
    assert "algorithm:clipped_momentum" in printed
