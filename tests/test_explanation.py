"""The text of `Result.explain` and `str(result)`."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexqp
from flexqp import Names, Problem
from flexqp.explanation import format_constraint_list, format_violations

WORDS = [first + second for first in "ABCDEFGHIJ" for second in "KLMNOPQRST"]


def test_relaxing_by_the_stated_amounts_gives_a_feasible_problem():
    names = Names(ineq=["large cap", "small cap", "slack"])
    problem = Problem(None, [1, 1], [[1, 0], [0, 1], [1, 1]], [-4e6, -0.5, 9], lb=0, names=names)
    lines = flexqp.solve(problem).explain().splitlines()
    assert lines[:3] == ["Infeasible. To make it feasible, relax:", "  large cap by 4e+06", "  small cap by 0.5"]
    assert flexqp.solve(problem.replace(h=problem.h + [4e6, 0.5, 0])).status == "optimal"


def test_a_large_conflict_fits_on_a_screen():
    n = 500
    names = Names(ineq=[f"buy T{j}" for j in range(n)], eq=["budget"])
    problem = Problem(sp.eye(n), None, -sp.eye(n), -0.004, np.ones(n), 1, priority_eq=np.inf, names=names)
    result = flexqp.solve(problem)
    lines = result.explain().splitlines()
    assert len(lines) == 5
    assert lines[1].startswith("  buy T* (500 rows) by 1 in total")
    assert sorted(lines[3].strip().split("; ")) == ["budget", "buy T* (500)"]
    assert len(str(result).splitlines()) <= 24


@pytest.mark.parametrize(
    ("template", "expected"),
    [("buy {}", "buy * (100)"), ("{}_cap", "*_cap (100)"), ("limit[{}]", "limit[*] (100)")],
)
def test_similar_names_form_a_group(template, expected):
    names = ["sector min", "sector max", *map(template.format, WORDS)]
    assert format_constraint_list(names) == [f"  sector min; sector max; {expected}"]


def test_unrelated_names_are_counted():
    lines = format_violations(WORDS, np.arange(1.0, 101))
    assert (lines[0], lines[-1]) == ("  JT by 100", "  and 94 more, by 4465 in total")


@pytest.mark.parametrize(
    "arguments", [{}, {"G": [[1]], "h": [-1], "lb": 0}, {"G": [[-1]], "h": [0], "penalty_ineq": 0.5}]
)
def test_names_are_escaped(arguments):
    name = "\x1b[2J\n<b>"
    names = Names(variables=[name], ineq=[name] if arguments else None)
    result = flexqp.solve(Problem([[1]] if arguments else None, [1], **arguments, names=names))
    for text in (str(result), result.explain(), result._repr_html_()):
        assert r"\x1b[2J\n" in text and "\x1b" not in text
    assert "<b>" not in result._repr_html_()
    assert result.names.variables == (name,)
