"""A solve that records each round."""

from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.calls import get_entry_point
from flexqp.data.solution_layout import METHOD_NAMES
from flexqp.problem import Problem
from flexqp.qp.driver import Driver
from flexqp.qp.inspection import get_round_state
from flexqp.qp.solver import Solver
from flexqp.result import Result

_MAX_RECORDED_ROWS = 500


class History(NamedTuple):
    """The rounds on the problem itself, along the first axis. An interior-point iteration counts as one."""

    problem: Problem
    result: Result
    methods: list[str]
    residuals: Any  # The primal residual, dual residual and gap of the best iterate so far, in the user's units.
    rows: Any  # Up to 500 of the rows that have a bound, as indices into the bounds, equalities and inequalities.
    rho: Any  # Of those rows, in scaled units. For the interior-point method it is multiplier / slack.


def solve_with_history(problem: Problem, **settings: Any) -> History:
    """Solve `problem` by FlexQP, with its fallback unless `method` says otherwise, and return its `History`."""
    solver = Solver(problem, **{"policy": "default"} | settings)
    standard_form = problem.standard_form
    bounded_rows = np.flatnonzero(np.isfinite(standard_form.lower) | np.isfinite(standard_form.upper))
    rows = bounded_rows[np.linspace(0, bounded_rows.size - 1, min(bounded_rows.size, _MAX_RECORDED_ROWS)).astype(int)]
    methods, residuals, rho_history = [], [], []
    rho, recorded_count = np.empty(sum(problem.sizes)), 0

    def record_round(driver: Driver) -> bool:
        nonlocal recorded_count
        iterate_count, method, *round_residuals = get_entry_point(get_round_state)(driver, rho)
        if iterate_count > recorded_count:  # Otherwise the round was on an auxiliary problem.
            methods.append(METHOD_NAMES[method])
            residuals.append(round_residuals)
            rho_history.append(rho[rows])
        recorded_count = iterate_count
        return False

    result = solver.solve_with_callback(record_round, pauses_each_round=True)
    record_round(solver.driver)
    if residuals:
        residuals[-1] = [result.primal_residual, result.dual_residual, result.duality_gap]
    rho_table = np.reshape(rho_history, (len(methods), rows.size))
    return History(problem, result, methods, np.reshape(residuals, (-1, 3)), rows, rho_table)
