"""Runs the GPU's tests, where the whole product is installed."""

import os
import re
import tomllib
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.gpu_check.plan import Size
from benchmarks.gpu_check.worker import Report

if TYPE_CHECKING:
    import pytest

_ROOT = Path(__file__).parents[2]
_TESTS = _ROOT / "tests/engine/test_gpu.py"


def run_tests(report: Report, size: Size, tests: Path = _TESTS) -> None:
    lacking = _lacking() if tests.is_file() else "the tests"
    if lacking:
        report(tests.name, {"status": "skipped", "note": f"it needs {lacking}. Run `make install` in a clone"})
        return
    import pytest

    os.environ.pop("TRITON_INTERPRET", None)
    code = pytest.main([str(tests), "--quiet", "-p", "no:cacheprovider"], plugins=[_Outcomes(report)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        report(tests.name, {"status": "failed", "note": f"pytest ended with {pytest.ExitCode(code).name}"})


def _lacking() -> str | None:
    required = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for line in (*required, "pytest", "hypothesis"):
        name = re.split(r"[^\w-]", line)[0]
        if not any(metadata.distributions(name=name)):
            return f"the whole product, which includes {name}"
    return None


class _Outcomes:
    """A plug-in for pytest. Each test counts as left out until it has ended."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        for item in session.items:
            self._report(item.name, {"status": "left out"})

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        if report.when == "call" or not report.passed:
            case: dict[str, Any] = {"status": report.outcome}
            if not report.passed:
                case["reason"] = report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longreprtext
            self._report(report.nodeid.partition("::")[2], case)
