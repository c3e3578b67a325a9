"""A nonlinear program with its start, and the check of an answer, which shares no code with any solver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import casadi as ca
import numpy as np


class Task(NamedTuple):
    """A trajectory problem as `flexqp.control` takes it."""

    ocp: Callable[..., Any]  # From the settings to the `OCP`.
    stage: ca.Function  # (s, u) -> the next state, the cost and the path constraints.
    start: np.ndarray
    s_guess: np.ndarray
    u_guess: np.ndarray

    def create_solve_call(self, **settings: Any) -> Callable[[], Any]:
        return partial(self.ocp(**settings).solve, self.start, s_guess=self.s_guess, u_guess=self.u_guess)


@dataclass(frozen=True)
class Case:
    name: str
    nlp: dict[str, Any]
    x0: np.ndarray
    lbx: np.ndarray
    ubx: np.ndarray
    lbg: np.ndarray
    ubg: np.ndarray
    optimum: float | None = None  # The least objective; for an infeasible problem, the least violation.
    task: Task | None = None

    @classmethod
    def from_arguments(cls, name: str, nlp: dict[str, Any], arguments: dict[str, Any]) -> Case:
        """Convert the arguments of `casadi.nlpsol`. The value of a parameter is substituted into the model."""
        x, f, g = (nlp[key] for key in "xfg")
        if "p" in nlp:
            f, g = ca.substitute([f, g], [nlp["p"]], [type(x)(ca.DM(arguments["p"]))])
        defaults = {"x0": (x, 0.0), "lbx": (x, -np.inf), "ubx": (x, np.inf), "lbg": (g, -np.inf), "ubg": (g, np.inf)}
        vectors = (
            np.full(part.numel(), arguments.get(key, default), float) for key, (part, default) in defaults.items()
        )
        return cls(name, {"x": x, "f": f, "g": g}, *vectors)

    @property
    def arguments(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, key) for key in ("x0", "lbx", "ubx", "lbg", "ubg")}

    @cached_property
    def _conditions(self) -> ca.Function:
        x, f, g = (self.nlp[key] for key in "xfg")
        lam_g = type(x).sym("lam_g", g.numel())
        return ca.Function("conditions", [x, lam_g], [f, g, ca.gradient(f, x), ca.gradient(ca.dot(lam_g, g), x)])

    def compute_objective(self, x: Any) -> float:
        return float(self._conditions(x, 0)[0])

    def find_error(self, x: Any, lam_g: Any, lam_x: Any, tolerance: float = 1e-6) -> str:
        """Name the first-order condition that fails, if any. All but feasibility are relative to the gradient."""
        x, lam_g, lam_x = (np.asarray(part, float).ravel() for part in (x, lam_g, lam_x))
        _, g, gradient, constraint_gradient = (part.full().ravel() for part in self._conditions(x, lam_g))
        value, lam = np.r_[x, g], np.r_[lam_x, lam_g]
        lower, upper = np.r_[self.lbx, self.lbg], np.r_[self.ubx, self.ubg]
        # With the gap capped at 1, a multiplier on an infinite bound counts as a sign error.
        gap = np.clip(np.where(lam > 0, upper - value, value - lower), 0, 1) * (lower != upper)
        scale = max(1.0, abs(gradient).max())
        residuals = {
            "violation": np.max(np.r_[lower - value, value - upper, 0]),
            "stationarity": abs(gradient + constraint_gradient + lam_x).max() / scale,
            "complementarity": (abs(lam) * gap).max() / scale,
        }
        return next((f"{name} {size:.1e}" for name, size in residuals.items() if not size <= tolerance), "")
