"""Two safety filters of the usual kind: up to five Gauss-Newton steps on the inputs, from the shifted plan."""

from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np
import osqp
import piqp
import scipy.sparse as sp

from flexqp.demos.driving import DECAY, HORIZON, U_MAX, U_MIN, Course, Filter, step

_WEIGHTS = np.r_[1.0, 1.0, np.full(2 * HORIZON - 2, 0.1)]

Array = np.ndarray
StepSolver = Callable[[Array, Array, Array, Array, Array], Array | None]
"""From (q, the CSC values of J, row_lower, lower, upper) to a step with J step >= row_lower, or None on failure."""


def _create_sqp_filter(course: Course, create_solver: Callable[[Any], StepSolver]) -> Filter:
    """One solver, created for the Jacobian's pattern, serves all steps. Where it fails, the plan is kept."""
    inputs, start = ca.SX.sym("inputs", 2 * HORIZON), ca.SX.sym("s", 3)
    s, conditions = start, []
    for u in ca.vertsplit(inputs, 2):
        next_state = step(s, u)
        conditions.append(course.barrier(next_state) - (1 - DECAY) * course.barrier(s))
        s = next_state
    g = ca.vertcat(*conditions)
    jacobian = ca.jacobian(g, inputs)
    linearise = ca.Function("linearise", [inputs, start], [g, ca.vertcat(*jacobian.nonzeros())], {"cse": True})
    evaluate_margin = ca.Function("margin", [inputs, start], [ca.mmin(g)], {"cse": True})
    solve = create_solver(ca.DM.ones(jacobian.sparsity()).sparse())
    lower, upper, plan = np.tile(U_MIN, HORIZON), np.tile(U_MAX, HORIZON), None

    def filter_input(state: np.ndarray, nominal: np.ndarray) -> np.ndarray:
        nonlocal plan
        target = np.r_[nominal, np.tile([nominal[0], 0.0], HORIZON - 1)]
        plan = target if plan is None else np.r_[plan[2:], plan[-2:]]
        for candidate in (np.r_[nominal, plan[2:]], target):  # As in flexqp's filter, a safe nominal needs no solve.
            if float(evaluate_margin(candidate, state)) >= 0.0:
                plan = candidate
                return nominal
        for _ in range(5):
            value, jacobian_values = (output.full().ravel() for output in linearise(plan, state))
            step_direction = solve(_WEIGHTS * (plan - target), jacobian_values, -value, lower - plan, upper - plan)
            if step_direction is None:
                break
            plan = plan + step_direction
            if abs(step_direction).max() < 1e-3:
                break
        return plan[:2]

    return filter_input


def _create_hard_row_solver(pattern: Any) -> StepSolver:
    m, n = pattern.shape
    rows = sp.vstack([pattern, sp.eye(n)], format="csc")
    is_jacobian_entry, solver = rows.indices < m, osqp.OSQP(algebra="builtin")
    solver.setup(sp.diags(_WEIGHTS, format="csc"), np.zeros(n), rows, -np.ones(m + n), np.ones(m + n), verbose=False)
    values, row_upper = rows.data.copy(), np.full(m, np.inf)

    def solve(q: Array, jacobian_values: Array, row_lower: Array, lower: Array, upper: Array) -> Array | None:
        values[is_jacobian_entry] = jacobian_values
        solver.update(q=q, l=np.concatenate([row_lower, lower]), u=np.concatenate([row_upper, upper]), Ax=values)
        result = solver.solve(raise_error=False)
        if result.info.status == "solved":
            return result.x
        solver.warm_start(x=np.zeros(n), y=np.zeros(m + n))  # A diverged iterate would be a poor start.
        return None

    return solve


def _create_slack_solver(pattern: Any) -> StepSolver:
    (m, n), solver = pattern.shape, piqp.SparseSolver()
    rows = sp.hstack([pattern, sp.eye(m)], format="csc")
    cost, x_lower, x_upper = np.full(n + m, 1e3), np.zeros(n + m), np.r_[np.ones(n), np.full(m, np.inf)]
    P = sp.diags(np.r_[_WEIGHTS, np.zeros(m)], format="csc")
    solver.setup(P, cost, None, None, rows, np.zeros(m), None, x_lower, x_upper)

    def solve(q: Array, jacobian_values: Array, row_lower: Array, lower: Array, upper: Array) -> Array | None:
        cost[:n], rows.data[: pattern.nnz], x_lower[:n], x_upper[:n] = q, jacobian_values, lower, upper
        solver.update(c=cost, G=rows, h_l=row_lower, x_l=x_lower, x_u=x_upper)
        return solver.result.x[:n].copy() if solver.solve() == piqp.PIQP_SOLVED else None

    return solve


BASELINES: dict[str, Callable[[Course], Filter]] = {
    "osqp": lambda course: _create_sqp_filter(course, _create_hard_row_solver),
    "piqp": lambda course: _create_sqp_filter(course, _create_slack_solver),
}
