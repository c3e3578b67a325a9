"""A line-search SQP method (Nocedal and Wright, algorithm 18.3) whose subproblem solver is an argument.

`flexqp.SQP` is compiled together with its QP methods, so it cannot run on another solver.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import casadi as ca
import numpy as np
import scipy.sparse as sp

from flexqp import Problem

TOLERANCE = 1e-4  # For the l1 violation, and for the predicted decrease relative to the objective.
_ARMIJO_FRACTION = 1e-4
_STEP_LENGTHS = 0.5 ** np.arange(20)
_MIN_DAMPING = 1e-2
_DAMPING_FACTOR = 3.0


class Limits(NamedTuple):
    lbx: np.ndarray
    ubx: np.ndarray
    lbg: np.ndarray
    ubg: np.ndarray


SubproblemSolver = Callable[[Problem], np.ndarray | None]
"""Maps a QP with hard constraints to a step, or to None if the solver has no point to return."""


class LineSearchSQP:
    """Minimises a convex `nlp["f"]` within `limits`, on the l1 merit function.

    The Hessian is that of the objective, with Levenberg-Marquardt damping.
    """

    def __init__(self, nlp: dict[str, Any], limits: Limits) -> None:
        is_equality = limits.lbg == limits.ubg
        order = np.argsort(~is_equality, kind="stable")
        self.limits = limits._replace(lbg=limits.lbg[order], ubg=limits.ubg[order])
        self.equality_count = int(is_equality.sum())
        x, p, f, g = nlp["x"], nlp.get("p", ca.SX(0, 1)), nlp["f"], nlp["g"][order.tolist()]
        self._evaluate = ca.Function("evaluate", [x, p], [f, g], {"cse": True})
        derivatives = [*ca.hessian(f, x), ca.jacobian(g, x)]
        self._differentiate = ca.Function("differentiate", [x, p], derivatives, {"cse": True})

    def _compute_violation(self, g: np.ndarray) -> float:
        return float(abs(g - g.clip(self.limits.lbg, self.limits.ubg)).sum())

    def _evaluate_point(self, x: np.ndarray, p: Any) -> tuple[float, np.ndarray]:
        f, g = self._evaluate(x, p)
        return float(f), g.full().ravel()

    def _build_subproblem(self, x: np.ndarray, g: np.ndarray, gradient: Any, jacobian: Any, hessian: Any) -> Problem:
        lbx, ubx, lbg, ubg = self.limits
        lower, upper, p = lbg - g, ubg - g, self.equality_count
        rows = {"A": jacobian[:p], "b": upper[:p], "G": jacobian[p:], "h": upper[p:], "h_lower": lower[p:]}
        return Problem(hessian, gradient, lb=lbx - x, ub=ubx - x, **rows)

    def solve(
        self, x: np.ndarray, solve_subproblem: SubproblemSolver, max_iterations: int, p: Any = ()
    ) -> tuple[np.ndarray, bool]:
        """Return the last iterate from the start `x` for the parameters `p`, and whether it has converged."""
        x = x.clip(self.limits.lbx, self.limits.ubx)
        penalty, damping = 1.0, _MIN_DAMPING
        f, g = self._evaluate_point(x, p)
        for _ in range(max_iterations):
            hessian, gradient, jacobian = self._differentiate(x, p)
            gradient, jacobian = gradient.full().ravel(), jacobian.sparse().tocsr()
            hessian = hessian.sparse() + damping * sp.eye_array(x.size)
            step = solve_subproblem(self._build_subproblem(x, g, gradient, jacobian, hessian))
            if step is None:
                break
            violation, curvature = self._compute_violation(g), step @ (hessian @ step)
            if violation <= TOLERANCE and (1.0 + damping) * curvature <= TOLERANCE * max(1.0, abs(f)):
                return x, True

            # The least penalty that makes the step a descent direction (their equation 18.36), decreased gradually.
            violation_reduction = violation - self._compute_violation(g + jacobian @ step)
            if violation_reduction > 0.01 * TOLERANCE:
                penalty = max(0.5 * penalty, 1.0, (gradient @ step + 0.5 * curvature) / (0.5 * violation_reduction))
            slope = min(gradient @ step - penalty * violation_reduction, 0.0)
            for length in _STEP_LENGTHS:
                trial_x = (x + length * step).clip(self.limits.lbx, self.limits.ubx)
                trial_f, trial_g = self._evaluate_point(trial_x, p)
                merit_change = trial_f - f + penalty * (self._compute_violation(trial_g) - violation)
                if merit_change <= _ARMIJO_FRACTION * length * slope:
                    break
            else:
                break
            x, f, g = trial_x, trial_f, trial_g
            damping = damping * _DAMPING_FACTOR if length < 1.0 else max(damping / _DAMPING_FACTOR, _MIN_DAMPING)
        return x, False
