"""The least-violation point of a CVXPY problem, in terms of its own constraints and variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cvxpy
import cvxpy.settings as keys
import numpy as np
from cvxpy.reductions.solution import Solution

from flexqp.data.conversion import convert_to_floats
from flexqp.explanation import format_infeasibility, format_violations
from flexqp.interop.cvxpy_qp import FLEXQP, convert_errors, create_problem, split_duals
from flexqp.qp.solver import Solver
from flexqp.result import Status

_NEGLIGIBLE_VIOLATION = 1e-6  # Relative to the largest violation, or to one if that is smaller.
_ARRAY_LITERAL = re.compile(r"(?<![\w\])])\[[-+\w.,\s\[\]]{20,}\]")


@dataclass(frozen=True)
class Diagnosis:
    """The result of `least_violation`. The constraints and variables are the problem's own objects.

    Attributes:
        status, objective, violation: As in `flexqp.Result`.
        conflicts: The constraints that cannot all hold.
        conflicting_bounds: The variables whose attributes, such as `nonneg` or `bounds`, are part of the conflict.
        violated: The violation of each violated constraint, entry by entry.
    """

    status: Status
    objective: float
    violation: float
    conflicts: list[Any]
    conflicting_bounds: list[Any]
    violated: dict[Any, Any]

    def __str__(self) -> str:
        summary = f"Status {self.status}, objective {self.objective:.10g}, total violation {self.violation:.6g}."
        names, amounts = _list_violated_entries(self.violated)
        if self.status == Status.infeasible:
            conflicting_names = [_get_constraint_name(constraint) for constraint in self.conflicts]
            conflicting_names += [f"bounds of {variable.format_labeled()}" for variable in self.conflicting_bounds]
            return "\n".join([*format_infeasibility(names, amounts, conflicting_names), summary])
        return "\n".join([summary, "Violated at x:", *format_violations(names, amounts)] if names else [summary])


def _get_constraint_name(constraint: Any) -> str:
    """Return the label of `constraint`, or else its expression on one line and without long array literals."""
    label = getattr(constraint, "label", None)
    return " ".join(_ARRAY_LITERAL.sub("[...]", str(constraint)).split()) if label is None else label


def _list_violated_entries(violated: dict[Any, Any]) -> tuple[list[str], Any]:
    """Return the name and the violation of each violated entry of each constraint."""
    names, amounts = [], []
    for constraint, value in violated.items():
        name, violation = _get_constraint_name(constraint), np.asarray(value)
        for index in np.argwhere(violation > _NEGLIGIBLE_VIOLATION * min(violation.max(), 1.0)).tolist():
            names.append(f"{name} at {index}" if violation.size > 1 else name)
            amounts.append(violation[*index])
    return names, np.array(amounts)


def least_violation(problem: Any, priorities: Mapping[Any, Any] | None = None, **settings: Any) -> Diagnosis:
    """Set the variables to the best point among those that violate the constraints least, and identify the conflict.

    Args:
        problem: A `cvxpy.Problem` that is a linear or quadratic program.
        priorities: The weight of each constraint's violation, as a number or an array of its shape. The default is 1,
            and `inf` satisfies the constraint if possible.
        **settings: The settings of `flexqp.Solver`.

    Raises:
        ValueError: `priorities` has an unknown constraint or a weight that is not positive.
        cvxpy.SolverError: `problem` is not a convex QP.
    """
    adapter = FLEXQP()
    if len(distinct := list(dict.fromkeys(problem.constraints))) < len(problem.constraints):
        problem = cvxpy.Problem(problem.objective, distinct)
    data, chain, inverse_data = problem.get_problem_data(adapter)
    if chain.solver != adapter:
        raise ValueError("problem must have at least one variable.")

    def invert_chain(x: Any, y: Any) -> Any:
        solution = Solution(keys.OPTIMAL, 0.0, {adapter.VAR_ID: x}, split_duals(y, inverse_data[-1]), {})
        for reduction, inverse in reversed(list(zip(chain.reductions, inverse_data, strict=True))[:-1]):
            solution = reduction.invert(solution, inverse)
        return solution

    # Row numbers, passed through the inverse chain as if they were multipliers, map each row to its constraint.
    row_count = data[keys.B].size
    row_numbers = invert_chain(np.zeros(data[keys.Q].size), np.arange(1.0, row_count + 1)).dual_vars
    rows = {
        constraint: _decode_row_indices(row_numbers.get(constraint.id, 0.0), row_count)
        for constraint in problem.constraints
    }
    priority = _create_priority_vector(rows, priorities or {}, row_count)
    with convert_errors():
        result = Solver(create_problem(data, priority), **settings).solve()

    values = invert_chain(result.x, result.y_ineq).primal_vars
    for variable in problem.variables():
        variable.save_value(values[variable.id])
    conflicts, bounds = [], []
    if (certificate := result.certificate) is not None:
        conflicts = [row for row, indices in rows.items() if certificate.y_ineq[indices[indices >= 0]].any()]
        columns = np.flatnonzero(certificate.y_bound)
        bounds = _find_conflicting_bounds(columns, conflicts, problem, data[keys.PARAM_PROB], chain)
    violated = {}
    if result.status not in (Status.optimal, Status.unbounded):
        threshold = _NEGLIGIBLE_VIOLATION * min(result.violation_ineq.max(initial=0.0), 1.0)
        residuals = {constraint: np.abs(constraint.residual) for constraint in problem.constraints}
        violated = {row: residual for row, residual in residuals.items() if np.max(residual, initial=0.0) > threshold}
    return Diagnosis(result.status, float(problem.objective.value), result.violation, conflicts, bounds, violated)


def _decode_row_indices(row_numbers: Any, row_count: int) -> Any:
    """Return the row index of each entry's real and imaginary part, or -1 where it has no row."""
    indices = np.abs([np.real(row_numbers), np.imag(row_numbers)]).round().astype(int) - 1
    return np.where(indices < row_count, indices, -1)


def _create_priority_vector(rows: dict[Any, Any], priorities: Mapping[Any, Any], row_count: int) -> Any:
    """Rows that define atoms such as `abs` get infinite priority, so that violations keep the user's units."""
    priority = np.full(row_count + 1, np.inf)  # The last entry absorbs the index -1.
    for indices in rows.values():
        priority[indices] = 1.0
    for constraint, value in priorities.items():
        name = _get_constraint_name(constraint)
        if constraint not in rows:
            raise ValueError(f"priorities has an entry for {name}, which is not one of the problem's constraints.")
        weight = convert_to_floats(f"The priority of {name}", value)
        if weight.shape not in ((), constraint.shape) or not np.all(weight > 0):
            raise ValueError(f"The priority of {name} must be positive, as a scalar or of shape {constraint.shape}.")
        priority[rows[constraint]] = weight
    return priority[:row_count]


def _find_conflicting_bounds(columns: Any, conflicts: list[Any], problem: Any, program: Any, chain: Any) -> list[Any]:
    """Return the variables of `problem` that cause the bounds on these `columns` of the canonical `program`."""
    variable_ids = sorted(program.var_id_to_col, key=program.var_id_to_col.get)
    starts = [program.var_id_to_col[variable_id] for variable_id in variable_ids]
    conflicting_ids = {variable_ids[index] for index in np.searchsorted(starts, columns, "right") - 1}
    renamed_ids = chain.compose_var_id_map()
    canonical_ids = {variable.id: renamed_ids.get(variable.id, [variable.id]) for variable in problem.variables()}
    source_ids = set()
    # CVXPY derives the bounds of an atom's auxiliary variable from those of the atom's arguments.
    if conflicting_ids.difference(*canonical_ids.values()):
        arguments = (variable for row in conflicts if not row.expr.is_affine() for variable in row.variables())
        source_ids = {variable.id for variable in arguments if np.isfinite(variable.get_bounds()).any()}
    return [
        variable
        for variable in problem.variables()
        if variable.id in source_ids or conflicting_ids.intersection(canonical_ids[variable.id])
    ]
