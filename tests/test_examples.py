import runpy
from pathlib import Path

import numpy as np
import pytest

import flexqp
from benchmarks.check import StackedQP
from benchmarks.runners import validate_result

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED_OUTPUT = {
    "first_solve.py": ["optimal [0.5 1.5]", "constraint: [0.5]"],
    "infeasible.py": ["oven_hours", "cake_orders", "priorities: infeasible [12.  4.]", "overtime: optimal [14.  4.]"],
    "mpc.py": ["step 60: optimal, distance from rest 0.0"],
}


@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
def test_scripts(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in EXPECTED_OUTPUT[name] if text not in printed] == []


def test_every_script_is_run_by_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("*.py"))
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in tests] == []


def test_portfolio():
    problem = flexqp.read(EXAMPLES / "portfolio.json")
    assert validate_result(StackedQP(problem), flexqp.solve(problem)) == ""


def test_bakery_violates_the_cake_orders_by_two_thirds():
    result = flexqp.solve(flexqp.read(EXAMPLES / "bakery.qps"))
    assert result.status == "infeasible"
    np.testing.assert_allclose(result.x, [14, 10 / 3], atol=1e-5)
