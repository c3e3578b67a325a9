"""SQP as a method of `scipy.optimize.minimize`."""

import inspect
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, OptimizeWarning

from flexqp._jit.arrays import Vector
from flexqp._util.signatures import get_signature
from flexqp.data.conversion import convert_to_floats
from flexqp.interop.scipy_constraints import Constraints, read_bounds, read_step
from flexqp.nlp.models.callable_model import CallableModel, Function
from flexqp.nlp.models.finite_differences import StepSize
from flexqp.nlp.result import Iteration
from flexqp.nlp.settings import SETTING_NAMES, SQPSettings
from flexqp.nlp.solver import SQPSolver, UndefinedStartError
from flexqp.nlp.validation import convert_to_finite_vector
from flexqp.result import Status

_STATUS_CODES = {
    Status.optimal: 0,
    Status.iteration_limit: 1,
    Status.infeasible: 2,
    Status.unbounded: 3,
    Status.inaccurate: 4,
    Status.time_limit: 5,
    Status.numerical_error: 6,
}
_STOPPED_BY_CALLBACK = 99  # SciPy's own code for a callback that raised StopIteration.
_TOLERANCES = ("eps_abs", "eps_rel")
_OPTION_SETTINGS = {"tol": _TOLERANCES, "gtol": _TOLERANCES, "maxiter": ("max_iterations",), "disp": ("verbose",)}
_DIFFERENCE_TOLERANCE = 1e-6  # Finite differences are too noisy for the default tolerance.


class _CountedFunction:
    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self._function, self._args, self.call_count = function, args, 0

    def __call__(self, *leading: Any) -> Any:
        self.call_count += 1
        return self._function(*leading, *self._args)


class _CallbackAdapter:
    """Calls a callback that takes (x), (intermediate_result) or (x, state), which are SciPy's three signatures."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._callback, self.has_stopped, self._iteration_count = callback, False, 0
        try:
            parameters = list(get_signature(callback).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            parameters = []
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._takes_result = [parameter.name for parameter in parameters] == ["intermediate_result"]
        self._takes_state = sum(each.kind in positional and each.default is each.empty for each in parameters) == 2

    def __call__(self, x: Vector, iteration: Iteration) -> bool:
        self._iteration_count += 1
        state = OptimizeResult(
            x=x,
            fun=iteration.objective,
            nit=self._iteration_count,
            constr_violation=iteration.violation,
            optimality=iteration.stationarity,
        )
        try:
            if self._takes_result:
                self._callback(intermediate_result=state)
            elif self._takes_state:
                self.has_stopped = bool(self._callback(x, state))
            else:
                self._callback(x)
        except StopIteration:
            self.has_stopped = True
        return self.has_stopped


def _read_settings(options: dict[str, Any], has_jacobians: bool, has_hessians: bool) -> tuple[SQPSettings, int | None]:
    """Return the settings, and 0 as the iteration limit if `maxiter` is 0, which only SciPy allows."""
    values: dict[str, Any] = {"hessian": "exact" if has_hessians else "quasi-newton"}
    if not has_jacobians:
        values |= dict.fromkeys(_TOLERANCES, _DIFFERENCE_TOLERANCE)
    max_iterations = int(options.pop("maxiter")) if options.get("maxiter") == 0 else None
    for option, names in _OPTION_SETTINGS.items():
        if (value := options.pop(option, None)) is not None:
            values |= dict.fromkeys(names, value)
    if unknown := sorted(options.keys() - SETTING_NAMES):
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=4)
    settings = SQPSettings(**values | {name: options[name] for name in options.keys() & SETTING_NAMES})
    if settings.hessian == "gauss-newton" or settings.hessian == "exact" and not has_hessians:
        raise ValueError(
            f"hessian is {settings.hessian!r}, which these functions cannot supply. Omit it: the Hessian is exact "
            "if the objective and every nonlinear constraint have hess, and quasi-Newton otherwise."
        )
    return settings, max_iterations


def sqp(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    **options: Any,
) -> OptimizeResult:
    """Use as `minimize(..., method=sqp)`, with the arguments that `minimize` documents.

    `options` are `maxiter`, `disp`, `tol`, `gtol`, `eps`, `finite_diff_rel_step` and the settings of `flexqp.SQP`.
    Raises ValueError or TypeError for an invalid argument.
    """
    start_time, start = perf_counter(), convert_to_floats("x0", x0).ravel()
    if not (n := start.size):
        raise ValueError("x0 is empty, but a problem needs at least one variable.")
    lower, upper = read_bounds(bounds, n)
    start = np.clip(convert_to_finite_vector("x0", start, n, "variable"), lower, upper)
    step_size = StepSize(*(read_step(name, options.pop(name, None), n) for name in ("finite_diff_rel_step", "eps")))
    rows = Constraints(constraints, start, step_size)
    value, gradient = _CountedFunction(fun, args), _CountedFunction(jac, args)
    hessian = _CountedFunction(hess if callable(hess) else hessp, args)

    def compute_hessian(x: Vector, weight: Vector) -> Any:
        matrix = hessian(x) if callable(hess) else [hessian(x, unit_vector) for unit_vector in np.eye(n)]
        return weight[0] * (np.array(matrix) if isinstance(matrix, list | tuple) else matrix)

    derivatives = gradient if callable(jac) else None, compute_hessian if callable(hess) or callable(hessp) else None
    objective = Function("the objective", 1, value, *derivatives, step_size)
    functions = [objective, *rows.functions]
    settings, max_iterations = _read_settings(
        options, all(function.jacobian for function in functions), all(function.hessian for function in functions)
    )
    model = CallableModel(objective, rows.functions, rows.matrix, (lower, upper), settings.hessian == "exact")
    model.row_name = rows.names.__getitem__
    adapter = None if callback is None else _CallbackAdapter(callback)
    solver = SQPSolver(model, settings, adapter)
    solver.lower[:], solver.upper[:], solver.w[:n] = np.r_[lower, rows.lower], np.r_[upper, rows.upper], start
    try:
        result = solver.solve(start_time, max_iterations=max_iterations)
    except UndefinedStartError as error:  # Global optimisers such as basinhopping expect a failed result.
        result, message = error.result, str(error)
    else:
        message = result.explain()
        if not np.array_equal(model.point[:n], result.x):
            model.point[:n] = result.x
            model.compute_values()
            model.compute_derivatives()
    has_stopped = adapter is not None and adapter.has_stopped
    return OptimizeResult(
        x=result.x,
        fun=result.objective,
        jac=model.gradient,
        success=result.status == Status.optimal and not has_stopped,
        status=_STOPPED_BY_CALLBACK if has_stopped else _STATUS_CODES[result.status],
        message="The callback stopped the solve." if has_stopped else message,
        nit=result.iterations,
        nfev=value.call_count,
        njev=gradient.call_count,
        nhev=hessian.call_count,
        maxcv=float(result.violation_g.max(initial=0.0)),
        v=[result.lam_g[indices] for indices in rows.slices] + [result.lam_x] * (bounds is not None),
        details=result,
    )
