"""Validate a solution from the problem data alone, independently of the solver's own residuals."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp.problem import Problem

TOLERANCE = 1e-5


class Solution(NamedTuple):
    """A point and the multipliers of the rows of `StackedQP.C`, with Px + q + C'y = 0."""

    x: np.ndarray
    y: np.ndarray


def _compute_max_norm(*vectors: Any) -> float:
    return float(np.max([np.abs(vector).max(initial=0.0) for vector in vectors]))


class StackedQP:
    """A problem as min ½x'Px + q'x with l ≤ Cx ≤ u, where C stacks A, G and the identity."""

    def __init__(self, problem: Problem) -> None:
        def to_sparse(M: Any, rows: int = 0) -> sp.csc_matrix:
            return sp.csc_matrix((rows, problem.n) if M is None else M, dtype=float)

        self.problem, self.n = problem, problem.n
        self.P, self.A, self.G = to_sparse(problem.P, self.n), to_sparse(problem.A), to_sparse(problem.G)
        self.p, self.m = self.A.shape[0], self.G.shape[0]
        self.q, self.lb, self.ub = problem.q, problem.lb, problem.ub
        self.b, self.h_lower, self.h = (
            np.empty(0) if v is None else v for v in (problem.b, problem.h_lower, problem.h)
        )
        self.l, self.u = np.r_[self.b, self.h_lower, self.lb], np.r_[self.b, self.h, self.ub]

    @cached_property
    def C(self) -> sp.csr_matrix:
        return sp.vstack([self.A, self.G, sp.eye(self.n)], format="csr")

    def compute_objective(self, x: np.ndarray) -> float:
        return float(0.5 * x @ (self.P @ x) + self.q @ x)

    def compute_violations(self, x: np.ndarray) -> np.ndarray:
        Cx = self.C @ x
        return abs(Cx - np.clip(Cx, self.l, self.u))

    def compute_residuals(self, solution: Solution) -> dict[str, float]:
        """Return the primal residual, dual residual and duality gap, each relative to max(1, its terms)."""
        # A multiplier of an infinite bound is set to zero, so that it appears in the dual residual.
        x, y = solution.x, np.where(np.isfinite(np.where(solution.y > 0, self.u, self.l)), solution.y, 0.0)
        Px, Cy = self.P @ x, self.C.T @ y
        support = self.u[y > 0] @ y[y > 0] + self.l[y < 0] @ y[y < 0]
        gap_terms = np.array([x @ Px, self.q @ x, support])
        return {
            "primal": _compute_max_norm(self.compute_violations(x)) / _compute_max_norm(1.0, self.C @ x),
            "dual": _compute_max_norm(Px + self.q + Cy) / _compute_max_norm(1.0, Px, self.q, Cy),
            "gap": abs(gap_terms.sum()) / _compute_max_norm(1.0, gap_terms),
        }

    def validate_solution(self, solution: Solution) -> str:
        """Return the residuals that exceed `TOLERANCE` as an error message, or "" if there are none."""
        with np.errstate(all="ignore"):
            compute_residuals = self.compute_residuals(solution)
        return ", ".join(f"{name} {error:.0e}" for name, error in compute_residuals.items() if not error <= TOLERANCE)
