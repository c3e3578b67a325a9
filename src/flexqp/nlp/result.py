"""The result of an SQP solve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.explanation import format_largest_entries
from flexqp.result import Status

_HEADLINES = {
    Status.optimal: "Optimal: x meets the conditions for a local minimum.",
    Status.infeasible: "Infeasible: no point near x violates the constraints less. A distant start might.",
    Status.unbounded: "Unbounded: the objective decreases without bound over feasible points.",
    Status.inaccurate: "Inaccurate: no step makes progress. Look for a kink in f or g, or loosen eps_abs and eps_rel.",
    Status.iteration_limit: "Stopped at max_iterations. x is the best point so far; raise the limit to continue.",
    Status.numerical_error: "Numerical error: the model is not finite at the starting point.",
    Status.time_limit: "Stopped at time_limit. x is the best point so far; raise the limit to continue.",
}


class Iteration(NamedTuple):
    """The point that an iteration reached, and the parameters of its step."""

    objective: float
    violation: float
    stationarity: float  # Infinite after a real-time step that did not need the derivatives.
    length: float  # The fraction of the subproblem's step that was taken.
    shift: float  # Of the Hessian: zero is none, and one is convex.
    penalty: float  # Infinite while only the violation is minimised.
    factorizations: int
    method: str  # The one that finished the subproblem.


@dataclass(slots=True, repr=False, eq=False)
class SQPResult:
    """A solution, with CasADi's signs: grad f + J' lam_g + lam_x = 0. `x` is finite and within its bounds."""

    status: Status
    x: Vector
    g: Vector
    lam_x: Vector
    lam_g: Vector
    violation_g: Vector
    objective: float
    violation: float
    iterations: int
    factorizations: int
    history: list[Iteration]
    solve_time: float
    tolerance: float
    row_name: Callable[[int], str]

    def __repr__(self) -> str:
        return (
            f"SQPResult(status={self.status}, objective={self.objective:.10g}, violation={self.violation:.3g}, "
            f"x={np.array2string(self.x, threshold=8, precision=6)}, iterations={self.iterations})"
        )

    def explain(self) -> str:
        """Describe the outcome, and the constraints that conflict or are violated."""
        lines = [
            _HEADLINES[self.status],
            f"Objective {self.objective:.10g}, total violation {self.violation:.6g}, {self.iterations} iterations.",
        ]
        if self.status == Status.infeasible:
            weights = np.r_[self.lam_g, self.lam_x]
            weights[abs(weights) < 1e-5 * abs(self.lam_g).max()] = 0.0
            lines += format_largest_entries(
                "These conflict (multiplier):", weights, lambda i: self._describe_multiplier(i, weights[i])
            )
        violations = np.where(self.violation_g > self.tolerance, self.violation_g, 0.0)
        return "\n".join(
            lines
            + format_largest_entries(
                "Violated at x:", violations, lambda i: f"{self.row_name(i)} by {violations[i]:.6g}"
            )
        )

    def _describe_multiplier(self, i: int, weight: float) -> str:
        name = self.row_name(i) if i < self.g.size else f"x[{i - self.g.size}]"
        return f"{'upper' if weight > 0 else 'lower'} limit of {name}: {weight:+.4g}"
