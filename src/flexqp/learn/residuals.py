"""The distance of a point from a solution, in the user's units and independent of the solver's own residuals."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import entry
from flexqp.data.csr import add_transposed_product, multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.problem import Problem
from flexqp.qp.admm.step import update_row
from flexqp.qp.solver import solve
from flexqp.result import Result, Status


def stack_multipliers(result: Result) -> Vector:
    """Return y in the row order of the standard form: bounds, equalities, inequalities."""
    return np.concatenate([result.y_bound, result.y_eq, result.y_ineq])


def solve_reference(problem: Problem) -> Result:
    """Solve `problem` to 1e-10 or, if rounding error prevents that, to the default tolerance."""
    result = solve(problem, eps_abs=1e-10, eps_rel=1e-10)
    return result if result.status in (Status.optimal, Status.infeasible) else solve(problem)


def compute_relative_error(result: Result, reference: Result) -> float:
    """Return min(1, |(x, y) - (x*, y*)| / |(x*, y*)|). Without y* only x counts, and without x* the result is 1."""
    if reference.status not in (Status.optimal, Status.infeasible):
        return 1.0
    actual, expected = (
        np.r_[r.x, stack_multipliers(r)] if reference.status == Status.optimal else r.x for r in (result, reference)
    )
    error_norm, expected_norm = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    return error_norm / expected_norm if error_norm < expected_norm else float(error_norm != 0)


@entry
def compute_kkt_residual(data: StandardForm, x: Vector, y: Vector) -> float:
    """Return the 2-norm of the dual residual and the rows' natural residuals, which is zero exactly at a solution."""
    n, squares, one = x.size, 0.0, np.float64(1.0)
    w, gradient = np.empty(y.size), np.empty(n)
    multiply_vector(data.P, x, gradient)
    add_transposed_product(data.C, y[n:], gradient)
    multiply_vector(data.C, x, w[n:])
    for j in unsigned_range(0, n):
        w[j], squares = x[j], squares + (gradient[j] + data.q[j] + y[j]) ** 2
    for i in unsigned_range(0, y.size):
        _, next_y = update_row(w[i], w[i], y[i], one, one, one, data.penalty[i], data.lower[i], data.upper[i])
        squares += (next_y - y[i]) ** 2
    return np.sqrt(squares)
