"""Reference solutions of infeasible problems, computed by HiGHS and PIQP on a formulation with explicit slacks."""

from typing import NamedTuple

import numpy as np
import piqp
import scipy.optimize
import scipy.sparse as sp

import flexqp
from benchmarks.baseline_solvers import PIQP
from benchmarks.check import TOLERANCE, StackedQP
from benchmarks.options import Options

_PENALTIES = 10.0 ** np.arange(1, 13)
_EXACT_VIOLATION_ERROR = 1e-9  # An excess violation of 1e-7 can lower the objective by 0.3%.
# An error in the violation changes the objective by the penalty times that error.
_OBJECTIVE_TOLERANCE = 10 * TOLERANCE


class Reference(NamedTuple):
    least_violation: float
    objective: float  # At the least violation.
    penalty: float  # The lowest power of ten that gives the least violation.

    def compute_violation_error(self, qp: StackedQP, x: np.ndarray) -> float:
        return abs(qp.compute_violations(x).sum() - self.least_violation) / max(1.0, self.least_violation)

    def validate_point(self, qp: StackedQP, x: np.ndarray) -> str:
        """Return an error message unless `x` has the least violation, and then the least objective."""
        if not (error := self.compute_violation_error(qp, x)) <= TOLERANCE:
            return f"violation error {error:.0e}"
        error = (qp.compute_objective(x) - self.objective) / max(1.0, abs(self.objective))
        return "" if error <= _OBJECTIVE_TOLERANCE else f"objective too high by {error:.0e}"

    def validate_result(self, qp: StackedQP, result: flexqp.Result) -> str:
        if result.status != "infeasible":
            return str(result.status)
        if not np.all((qp.lb <= result.x) & (result.x <= qp.ub)):
            return "a bound is violated"
        return self.validate_point(qp, result.x)


def add_slacks(qp: StackedQP, penalty: float) -> tuple[StackedQP, np.ndarray]:
    """Return `qp` with a non-negative slack of cost `penalty` on each finite side of a row, and the mask of x in it.

    Each slack follows the last variable of its row, which preserves the stages for PIQP's multistage solver.
    """
    row_count = qp.p + qp.m
    rows, identity = qp.C[:row_count].tocoo(), sp.eye(row_count, format="csc")
    has_upper, has_lower = np.isfinite(qp.u[:row_count]), np.isfinite(qp.l[:row_count])
    last_variable = np.zeros(row_count)
    np.maximum.at(last_variable, rows.row, rows.col)
    order = np.argsort(np.r_[np.arange(qp.n), last_variable[has_upper], last_variable[has_lower]], kind="stable")
    slack_count = order.size - qp.n
    C = sp.hstack([rows, -identity[:, has_upper], identity[:, has_lower]], format="csc")[:, order]
    elastic = flexqp.Problem(
        P=sp.block_diag([qp.P, sp.csc_matrix((slack_count, slack_count))], format="csc")[order][:, order],
        q=np.r_[qp.q, np.full(slack_count, penalty)][order],
        G=C[qp.p :],
        h=qp.h,
        h_lower=qp.h_lower,
        A=C[: qp.p],
        b=qp.b,
        lb=np.r_[qp.lb, np.zeros(slack_count)][order],
        ub=np.r_[qp.ub, np.full(slack_count, np.inf)][order],
    )
    return StackedQP(elastic), order < qp.n


def solve_lp(qp: StackedQP, cost: np.ndarray) -> float:
    """Return the minimum of cost'x over the constraints of `qp`, by HiGHS. Raises `RuntimeError` if HiGHS fails."""
    limits = np.r_[qp.h, -qp.h_lower]
    G = sp.vstack([qp.G, -qp.G], format="csr")[is_finite := np.isfinite(limits)]
    for method in ("highs-ipm", "highs-ds"):  # The simplex method can stall for minutes, so it is the fallback.
        result = scipy.optimize.linprog(cost, G, limits[is_finite], qp.A, qp.b, np.c_[qp.lb, qp.ub], method=method)
        if result.success:
            return float(result.fun)
    raise RuntimeError(f"HiGHS did not solve the reference LP: {result.message}")


def compute_least_violation(qp: StackedQP) -> float:
    lp, is_x = add_slacks(qp, 1.0)
    return solve_lp(lp, np.where(is_x, 0.0, 1.0))


def compute_reference(qp: StackedQP) -> Reference:
    """Raise the penalty on the slacks until both the violation and the objective have converged.

    The objective increases with the penalty, up to its value at the least violation. It can still increase when the
    violation has converged to rounding error, so the violation alone is no stopping criterion.
    """
    reference = Reference(compute_least_violation(qp), -np.inf, np.inf)
    min_error = np.inf
    for penalty in _PENALTIES:
        elastic, is_x = add_slacks(qp, penalty)
        solver = PIQP(elastic, Options(eps=1e-10), piqp.KKTSolver.sparse_ldlt)
        x = solver.get_solution(solver.solve()).x[is_x]
        error, objective = reference.compute_violation_error(qp, x), qp.compute_objective(x)
        if min_error > _EXACT_VIOLATION_ERROR and error < min_error:
            reference, min_error = reference._replace(penalty=penalty), error
        if error <= TOLERANCE:
            increase = (objective - reference.objective) / max(1.0, abs(objective))
            reference = reference._replace(objective=max(objective, reference.objective))
            if min_error <= _EXACT_VIOLATION_ERROR and increase <= 0.01 * _OBJECTIVE_TOLERANCE:
                break
    return reference
