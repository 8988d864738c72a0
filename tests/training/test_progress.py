"""Where standard error is no terminal, progress comes as plain lines."""

import re

from tests.workers import wait_until
from tffrun.apps import progress


def test_quick_work_prints_only_where_it_ended(capsys):
    for _ in progress.bar(range(1000), unit="round"):
        pass

    assert re.fullmatch(r"1000/1000 \[[^\r\n]*round/s\]\n", capsys.readouterr().err)


def test_slow_work_prints_a_line_each_time_that_one_is_due(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)

    for _ in progress.bar(range(3), "Reading"):
        pass

    lines = capsys.readouterr().err.split("\n")
    assert [line.partition(" [")[0] for line in lines] == [
        *(f"Reading: {n}/3" for n in (1, 2, 3)),
        "",
    ]


def test_work_of_unknown_length_says_that_it_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)

    with progress.reporting("Reading the data"):
        printed = wait_until(lambda: capsys.readouterr().err)

    assert re.match(r"Reading the data: \d+ s", printed)
