"""Where standard error is no terminal, progress comes as plain lines."""

import re

from tests.workers import wait_until
from tffrun.launch import progress


def test_quick_work_prints_only_where_it_ended(capsys):
    with progress.bar(total=1000, unit="round") as bar:
        for _ in range(1000):
            bar.update()

    assert re.fullmatch(r"1000/1000 \[[^\r\n]*round/s\]\n", capsys.readouterr().err)


def test_one_long_step_prints_lines_while_it_lasts(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)

    with progress.bar(total=3, initial=1):
        printed = wait_until(lambda: capsys.readouterr().err)

    assert re.fullmatch(r"(1/3 \[[^\r\n]*\]\n)+", printed)


def test_work_of_unknown_length_says_that_it_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)

    with progress.reporting("Reading the data"):
        printed = wait_until(lambda: capsys.readouterr().err)

    assert re.match(r"Reading the data: \d+ s", printed)
