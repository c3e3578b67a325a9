"""The result of a solve."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.data.solution_layout import CERTIFICATE, METHOD_NAMES, METRIC_COUNT, METRIC_NAMES, RAY, SIZE_COUNT
from flexqp.explanation import explain_result, format_result, format_result_html
from flexqp.names import Names


class Status(StrEnum):
    """The reason why a solve terminated. Each member equals its name as a string."""

    optimal = "optimal"
    infeasible = "infeasible"
    unbounded = "unbounded"
    inaccurate = "inaccurate"
    iteration_limit = "iteration_limit"
    time_limit = "time_limit"
    numerical_error = "numerical_error"


class Certificate(NamedTuple):
    """A Farkas certificate: A'y_eq + G'y_ineq + y_bound = 0 with a negative support value. Its infinity norm is 1."""

    y_eq: Vector
    y_ineq: Vector
    y_bound: Vector


@dataclass(repr=False, eq=False)
class Result:
    """The solution, status and statistics of one solve.

    Attributes:
        x: The primal point. It is finite and within the variable bounds under every status.
        y_eq, y_ineq, y_bound: The multipliers, with Px + q + A'y_eq + G'y_ineq + y_bound = 0.
        violation_eq, violation_ineq, violation: The distance of each row from its bounds, and their sum.
        objective: The objective value, with the offset and without the penalties.
        primal_residual, dual_residual, duality_gap: Absolute values, in the units of the problem.
        method: The method that finished the solve.
        setup_time, solve_time: Seconds.
        certificate: The certificate of infeasibility, or None.
        ray: The direction of unboundedness, or None.
        error: The validation message, if this is a member of a batch whose data was invalid.
    """

    status: Status
    x: Vector
    y_eq: Vector
    y_ineq: Vector
    y_bound: Vector
    violation_eq: Vector
    violation_ineq: Vector
    objective: float
    violation: float
    primal_residual: float
    dual_residual: float
    duality_gap: float
    iterations: int
    factorizations: int
    method: str
    setup_time: float
    solve_time: float
    names: Names
    certificate: Certificate | None = None
    ray: Vector | None = None
    cg_iterations: int = 0
    error: str | None = None

    @classmethod
    def from_invalid_input(
        cls, message: str, sizes: tuple[int, int, int] = (0, 0, 0), lb: Any = 0, ub: Any = 0, names: Names | None = None
    ) -> Result:
        """Return a placeholder with `error=message`. Its x is zero, projected onto the valid entries of `lb`, `ub`."""
        n, equality_count, inequality_count = sizes
        x = np.nan_to_num(np.fmin(np.fmax(np.zeros(n), lb), ub), posinf=0.0, neginf=0.0)
        return cls(
            status=Status.numerical_error,
            x=x,
            y_eq=np.zeros(equality_count),
            y_ineq=np.zeros(inequality_count),
            y_bound=np.zeros(n),
            violation_eq=np.zeros(equality_count),
            violation_ineq=np.zeros(inequality_count),
            objective=np.nan,
            violation=np.nan,
            primal_residual=np.nan,
            dual_residual=np.nan,
            duality_gap=np.nan,
            iterations=0,
            factorizations=0,
            method="flexqp",
            setup_time=0.0,
            solve_time=0.0,
            names=names or Names(),
            error=message,
        )

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        vars(self).update(state[1])

    def __str__(self) -> str:
        return format_result(self)

    def _repr_html_(self) -> str:
        return format_result_html(self)

    def __repr__(self) -> str:
        return (
            f"Result(status={self.status}, objective={self.objective:.10g}, violation={self.violation:.3g}, "
            f"x={np.array2string(self.x, threshold=8, precision=6)}, method={self.method}, "
            f"factorizations={self.factorizations})"
        )

    def explain(self) -> str:
        """Return a short report: the constraints to relax, those in conflict, or the unbounded variables."""
        return explain_result(self)


class _LazyField:
    """A field of `Result` that is decoded from the solver's output array on first access."""

    def __init__(self, name: str, decode: Callable[[Vector, int, int, int], Any]) -> None:
        self.name, self.decode = name, decode

    def __get__(self, result: Result | None, owner: type) -> Any:
        if result is None:
            return self
        values = result.__dict__
        output = values["_output"]
        value = values[self.name] = self.decode(
            output, int(output.item(-3)), int(output.item(-2)), int(output.item(-1))
        )
        return value


def _create_metric_decoder(name: str, convert: Callable[[float], Any]) -> Callable[[Vector, int, int, int], Any]:
    index = METRIC_NAMES.index(name)
    return lambda output, n, equality_count, row_count: convert(output.item(2 * row_count + index))


def _get_evidence(output: Vector, row_count: int, kind: int) -> Vector | None:
    is_present = output[2 * row_count + METRIC_NAMES.index("evidence_kind")] == kind
    return output[2 * row_count + METRIC_COUNT : -SIZE_COUNT] if is_present else None


def _decode_certificate(output: Vector, n: int, equality_count: int, row_count: int) -> Certificate | None:
    y = _get_evidence(output, row_count, CERTIFICATE)
    return None if y is None else Certificate(y[n : n + equality_count], y[n + equality_count :], y[:n])


def _decode_ray(output: Vector, n: int, equality_count: int, row_count: int) -> Vector | None:
    ray = _get_evidence(output, row_count, RAY)
    return None if ray is None else ray[:n]


_STATUSES = tuple(Status)
_DECODERS: dict[str, Callable[[Vector, int, int, int], Any]] = {
    "x": lambda output, n, equality_count, row_count: output[:n],
    "y_bound": lambda output, n, equality_count, row_count: output[n : 2 * n],
    "y_eq": lambda output, n, equality_count, row_count: output[2 * n : 2 * n + equality_count],
    "y_ineq": lambda output, n, equality_count, row_count: output[2 * n + equality_count : n + row_count],
    "violation_eq": lambda output, n, equality_count, row_count: output[n + row_count :][:equality_count],
    "violation_ineq": lambda output, n, equality_count, row_count: output[
        n + row_count + equality_count : 2 * row_count
    ],
    "status": _create_metric_decoder("status", lambda code: _STATUSES[int(code)]),
    "method": _create_metric_decoder("method", lambda code: METHOD_NAMES[int(code)]),
    "certificate": _decode_certificate,
    "ray": _decode_ray,
    **{name: _create_metric_decoder(name, float) for name in METRIC_NAMES[: METRIC_NAMES.index("status")]},
    **{name: _create_metric_decoder(name, int) for name in ("iterations", "factorizations", "cg_iterations")},
}
for _name, _decode in _DECODERS.items():
    setattr(Result, _name, _LazyField(_name, _decode))


def create_result(output: Vector, names: Names, setup_time: float, solve_time: float) -> Result:
    """Return a result that owns `output`, an array of `solution_layout`, and decodes its fields on demand."""
    result = Result.__new__(Result)
    result.__dict__ = {"_output": output, "names": names, "setup_time": setup_time, "solve_time": solve_time}
    return result
