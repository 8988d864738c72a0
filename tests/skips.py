"""The option `--forbid-skips`, with which a skipped test fails.

A test skips where the machine lacks something, such as gcc or network namespaces. CI
has all of that, so a skip there means that something goes untested. Only the tests that
are marked `gpu` may still skip.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="Fail a test that skips, unless it needs a real GPU.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)


def _fail_if_skipped(report, node):
    forbidden = node.config.getoption("forbid_skips")
    if report.skipped and forbidden and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"--forbid-skips is set: {report.longrepr}"
    return report
