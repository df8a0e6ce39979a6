"""With TEST_LISTED_SKIPS=1, as in CI, a skip fails unless tests/skips.toml lists it with its reason."""

import os
import re
import sys
from pathlib import Path

import pytest
import tomli

LISTED = tomli.loads((Path(__file__).parents[1] / "skips.toml").read_text())["skip"]


def is_listed(test, message, environment):
    return any(
        re.search(entry["tests"], test)
        and re.search(entry["says"], message)
        and environment in entry.get("only_in", [environment])
        for entry in LISTED
    )


def _fail_if_unlisted(report):
    if not report.skipped or not os.environ.get("TEST_LISTED_SKIPS"):
        return report
    _, _, message = report.longrepr
    if not is_listed(report.nodeid, message, Path(sys.prefix).name):
        report.outcome = "failed"
        report.longrepr = (
            f"{message}\nMake this test run here, or list the skip with its reason in tests/skips.toml."
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unlisted((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unlisted((yield))
