"""Bounds and constraints in each of the forms that `scipy.optimize.minimize` accepts."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeWarning

from flexqp._jit.arrays import Vector
from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.models.callable_model import Function
from flexqp.nlp.models.finite_differences import StepSize
from flexqp.nlp.validation import convert_to_bounds, convert_to_finite_vector


def read_step(name: str, value: Any, n: int) -> Vector | None:
    """Return the magnitude of a finite-difference step for each variable, or None if `value` is None."""
    if value is None:
        return None
    step = abs(convert_to_finite_vector(name, convert_to_floats(name, value).squeeze(), n, "variable"))
    if not step.all():
        raise ValueError(f"{name} must not be zero, got {value!r}.")
    return step


def read_bounds(bounds: Any, n: int) -> tuple[Vector, Vector]:
    """Return the lower and upper bounds of the variables. As in SLSQP, None and NaN are infinite bounds."""
    if bounds is None or isinstance(bounds, Bounds):
        sides: Any = (None, None) if bounds is None else (bounds.lb, bounds.ub)
    else:
        try:
            pairs = [(np.asarray(low).item(), np.asarray(high).item()) for low, high in bounds]
        except TypeError, ValueError:
            message = "bounds must be a scipy.optimize.Bounds, or a (min, max) pair for each variable."
            raise ValueError(message) from None
        sides = tuple(zip(*pairs, strict=True)) if pairs else (None, None)
    names = "the lower bound", "the upper bound"
    lower, upper = (convert_to_floats(name, side).squeeze() for name, side in zip(names, sides, strict=True))
    lower, upper = np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
    return convert_to_bounds(names, lower, upper, n, "variable")


def _convert_dict(name: str, constraint: Mapping[str, Any]) -> NonlinearConstraint:
    if (constraint_type := str(constraint.get("type")).lower()) not in ("eq", "ineq"):
        raise ValueError(f'{name}["type"] is {constraint.get("type")!r}, but must be "eq" or "ineq".')

    def bind_args(function: Any) -> Callable[[Vector], Any] | None:
        return (lambda x: function(x, *constraint.get("args", ()))) if callable(function) else None

    upper = 0 if constraint_type == "eq" else np.inf
    return NonlinearConstraint(bind_args(constraint.get("fun")), 0, upper, bind_args(constraint.get("jac")))


def _create_function(name: str, constraint: NonlinearConstraint, start: Vector, step_size: StepSize) -> Function:
    if not callable(constraint.fun):
        raise ValueError(f"{name} needs a function as its fun.")
    jacobian, hessian = (part if callable(part) else None for part in (constraint.jac, constraint.hess))
    if constraint.finite_diff_rel_step is not None:
        step_size = StepSize(read_step(f"{name}.finite_diff_rel_step", constraint.finite_diff_rel_step, start.size))
    size = convert_to_floats(f"The value of {name}", constraint.fun(start.copy())).size
    return Function(name, size, constraint.fun, jacobian, hessian, step_size)


def _read_matrix(name: str, constraint: LinearConstraint, n: int) -> sp.csr_array:
    matrix = sp.csr_array(constraint.A, dtype=float)
    if matrix.shape[1] != n:
        raise ValueError(f"{name}.A has shape {matrix.shape}, but needs {n} columns, one for each variable.")
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{name}.A has an entry that is NaN or infinite, but all must be finite.")
    return matrix


class Constraints:
    """The rows of g: the nonlinear constraints, then the linear ones. `slices` has the rows of each constraint."""

    def __init__(self, constraints: Any, start: Vector, step_size: StepSize) -> None:
        is_single = isinstance(constraints, Mapping | str) or not isinstance(constraints, Iterable)
        items = [] if constraints is None else [constraints] if is_single else list(constraints)
        self.functions: list[Function] = []
        self.names: list[str] = []
        self.slices = [slice(0)] * len(items)
        matrices, bounds = [sp.csr_array((0, start.size))], [(np.empty(0), np.empty(0))]
        for index in sorted(range(len(items)), key=lambda index: isinstance(items[index], LinearConstraint)):
            name = f"constraints[{index}]"
            constraint = _convert_dict(name, items[index]) if isinstance(items[index], Mapping) else items[index]
            if isinstance(constraint, LinearConstraint):
                matrices.append(_read_matrix(name, constraint, start.size))
                size = matrices[-1].shape[0]
            elif isinstance(constraint, NonlinearConstraint):
                self.functions.append(_create_function(name, constraint, start, step_size))
                size = self.functions[-1].size
            else:
                expected = "a dict, a LinearConstraint or a NonlinearConstraint"
                raise TypeError(f"{name} is {type(constraint).__name__}, but must be {expected}.")
            if np.any(constraint.keep_feasible):
                message = f"keep_feasible of {name} is ignored: only the bounds hold at every iteration."
                warnings.warn(message, OptimizeWarning, stacklevel=4)
            names = f"{name}.lb", f"{name}.ub"  # SciPy stores a scalar bound as an array with one entry.
            lower, upper = (
                convert_to_floats(label, side).squeeze()
                for label, side in zip(names, (constraint.lb, constraint.ub), strict=True)
            )
            bounds.append(convert_to_bounds(names, lower, upper, size, "value of the constraint"))
            self.slices[index] = slice(len(self.names), len(self.names) + size)
            self.names += [f"{name}[{entry}]" if size > 1 else name for entry in range(size)]
        self.matrix = sp.csr_array(sp.vstack(matrices, format="csr"))
        self.lower, self.upper = map(np.concatenate, zip(*bounds, strict=True))
