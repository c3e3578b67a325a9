"""Runs the tests that other packages ship in their wheels, with flexqp substituted for one of their solvers."""

import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pytest


class OutcomeRecorder:
    """A pytest plug-in that records test names by outcome."""

    def __init__(self) -> None:
        self.passed: set[str] = set()
        self.failed: set[str] = set()

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid.rpartition("/")[2]
        if report.failed:
            self.failed.add(name)
        elif report.passed and report.when == "call":
            self.passed.add(name)


def run_test_files(paths: list[Path], *arguments: str) -> OutcomeRecorder:
    """Run pytest on `paths` in this process, without this project's configuration."""
    recorder = OutcomeRecorder()
    with tempfile.TemporaryDirectory() as directory:
        configuration = Path(directory) / "pytest.ini"
        configuration.touch()
        options = [
            "-c",
            str(configuration),
            "--rootdir",
            os.path.commonpath([path.parent for path in paths]),
            "-p",
            "no:cacheprovider",
        ]
        options += ["--import-mode=importlib", "-q", "--tb=no", "-W", "ignore"]
        pytest.main([*options, *arguments, *map(str, paths)], [recorder])
    return recorder


def run_cvxpy_nlp_tests(pattern: str, *arguments: str) -> OutcomeRecorder:
    """Run the files of CVXPY's NLP tests that match the glob `pattern`, with flexqp registered as IPOPT."""
    import cvxpy
    from cvxpy.reductions.solvers import defines

    from flexqp.interop.cvxpy import NonlinearFLEXQP

    paths = sorted((Path(cvxpy.__file__).parent / "tests" / "nlp_tests").glob(pattern))
    with (
        mock.patch.dict(defines.SOLVER_MAP_NLP, IPOPT=NonlinearFLEXQP()),
        mock.patch.object(defines, "INSTALLED_SOLVERS", [*defines.INSTALLED_SOLVERS, "IPOPT"]),
    ):
        return run_test_files(paths, *arguments)
