"""Saves the tests' outcomes as they come, so that a run that is cut short still reports them."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from .runner import save

_FAILURE_CHARACTERS = 2500


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._result: dict[str, Any] = {"selected": 0, "passed": 0, "skipped": 0, "running": None}
        self._result |= {"failed": {}, "missing_packages": {}}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        missing = re.search(r"(?:No module named|could not import) '(\w+)", str(report.longrepr))
        if missing and missing[1] not in ("symmcomm", "tests", "bench"):
            self._result["missing_packages"][report.nodeid] = missing[1]
        elif report.failed:
            self._result["failed"][report.nodeid] = report.longreprtext[-_FAILURE_CHARACTERS:]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """One case of every test before any second case, and the all-reduce ahead of the rest."""
        seen: Counter[str] = Counter()
        turns = {}
        for item in items:
            function = item.nodeid.partition("[")[0]
            seen[function] += 1
            turns[item] = (seen[function] > 1, item.path.name != "test_all_reduce.py")
        items.sort(key=turns.__getitem__)
        self._result["selected"] = len(items)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._result["running"] = nodeid
        save(self._path, self._result)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._result["failed"][report.nodeid] = report.longreprtext[-_FAILURE_CHARACTERS:]
        elif report.skipped or report.when == "call":
            self._result[report.outcome] += 1

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._result["running"] = None
        save(self._path, self._result)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-check-result", type=Path, help="the JSON file that takes the outcomes")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("gpu_check_result")))
