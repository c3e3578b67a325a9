"""Small problems on which solvers commonly fail. Their solutions were verified in exact arithmetic."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_certificate, assert_ray

from flexqp import Problem, solve

CASES = sorted((Path(__file__).parent / "hard_cases").glob("*.json"))
SETTINGS = [{}, {"method": "interior"}, {"method": "active_set"}, {"kkt": "sparse"}, {"policy": "adaptive"}]


def load_case(path, convert):
    case = json.loads(path.read_bytes())
    arrays = {name: np.array(value, float) for name, value in case.items() if name not in ("about", "expect")}
    return {name: convert(value) if value.ndim == 2 else value for name, value in arrays.items()}, case["expect"]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("convert", [np.asarray, sp.csc_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_hard_case(path, convert, settings):
    arrays, expected = load_case(path, convert)
    if expected["status"] == "error":
        with pytest.raises(ValueError, match=expected["mentions"]):
            solve(Problem(**arrays), **settings)
        return
    problem = Problem(**arrays)
    result = solve(problem, **settings)
    assert result.status == expected["status"]
    assert np.all((problem.lb <= result.x) & (result.x <= problem.ub))
    for name in {"x", "objective", "violation"} & expected.keys():
        error = np.abs(getattr(result, name) - np.array(expected[name])).max()
        assert error <= 1e-5 * max(1, np.abs(expected[name]).max()), name
    if result.status == "infeasible":
        assert_certificate(problem, result)
    if result.status == "unbounded":
        assert_ray(problem, result)
