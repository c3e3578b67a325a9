"""How to solve: tolerances, limits and the choice of method."""

import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

from flexqp.data.solution_layout import METHOD_NAMES

METHODS = ("auto", *METHOD_NAMES)
KKT_KINDS = ("auto", "dense", "sparse", "cg")


@dataclass(frozen=True, slots=True)
class Settings:
    """The keywords of `Solver`, `solve` and `solve_qp`."""

    eps_abs: float = 1e-8
    eps_rel: float = 1e-8
    time_limit: float | None = None
    max_iterations: int = 100_000
    verbose: bool = False
    policy: str | os.PathLike[str] | Any = None  # The bundled policy, without ruling out the active-set method.
    method: str = "auto"
    kkt: str = "auto"

    def __post_init__(self) -> None:
        for name in ("eps_abs", "eps_rel"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise ValueError(f"{name} is {value!r}, but must be a finite number, zero or more.")
        if self.eps_abs == self.eps_rel == 0:
            raise ValueError("eps_abs and eps_rel are both 0, which no answer can meet. Make one of them positive.")
        if self.time_limit is not None and not (isinstance(self.time_limit, numbers.Real) and self.time_limit >= 0):
            raise ValueError(f"time_limit is {self.time_limit!r}, but must be None or seconds, zero or more.")
        if not (isinstance(self.max_iterations, numbers.Real) and 1 <= self.max_iterations < 2**62):
            raise ValueError(f"max_iterations is {self.max_iterations!r}, but must be a positive integer.")
        for name, choices in (("method", METHODS), ("kkt", KKT_KINDS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}.")
