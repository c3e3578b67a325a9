"""The solve of an auxiliary problem, in a workspace of its own."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.data.csr import compute_row_residual
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import copy_vector
from flexqp.qp import fallback
from flexqp.qp.context import SOLVED
from flexqp.qp.fallback import FallbackState
from flexqp.qp.method import FLEXQP
from flexqp.qp.preprocessing.presolve import change_variables, round_to_powers_of_two
from flexqp.qp.termination.monitor import set_tolerances
from flexqp.qp.workspace import (
    COLD_START,
    PATTERN_CHANGED,
    Workspace,
    begin_solve,
    check_best_point,
    create_workspace,
    load_problem,
    measure_constraints,
    update_scaling,
)


class AuxiliaryOptions(NamedTuple):
    tolerance_reduction: float = 1e-2  # If a solution is too inaccurate for its purpose,
    min_tolerance: float = 5e-14  # down to about the rounding error.
    max_unit_ratio: float = 16.0


OPTIONS = AuxiliaryOptions()


class AuxiliarySolve(Record):
    """Auxiliary problems are in the variables of `change_variables`, which removes fixed variables and offsets."""

    workspace: Workspace
    fallback: FallbackState
    tolerance: float
    origin: Vector
    unit: Vector  # The units of the main problem's scaling, which its objective has informed.
    cost_unit: float


@builder
def create_auxiliary_solve(main: Workspace) -> AuxiliarySolve:
    auxiliary, check = AuxiliarySolve(), main.monitor.check
    update_scaling(main)
    auxiliary.fallback, auxiliary.origin = FallbackState(), np.empty(main.problem.q.size)
    auxiliary.unit = round_to_powers_of_two(check.row_unit)
    auxiliary.cost_unit = np.exp2(np.rint(np.log2(check.cost_unit)))
    reset_origin(auxiliary)
    return auxiliary


@kernel
def reset_origin(auxiliary: AuxiliarySolve) -> None:
    for j in unsigned_range(0, auxiliary.origin.size):
        auxiliary.origin[j] = 0.0


@kernel
def recenter_variables(auxiliary: AuxiliarySolve, problem: StandardForm, x: Vector) -> None:
    """Move the origin to x, and raise the units of the variables and rows that are much larger there."""
    unit, n = auxiliary.unit, x.size
    copy_vector(x, auxiliary.origin)
    for i in range(unit.size):
        magnitude = abs(x[i]) if i < n else compute_row_residual(problem.C, i - n, x, np.float64(0.0))[1]
        if OPTIONS.max_unit_ratio * unit[i] < magnitude < np.inf:
            unit[i] = np.exp2(np.rint(np.log2(magnitude / OPTIONS.max_unit_ratio)))


@kernel
def has_converged(auxiliary: AuxiliarySolve, tolerance: float) -> bool:
    """Return True if the best iterate meets `tolerance`, which may be larger than the one that was asked for."""
    check_best_point(auxiliary.workspace)
    check = auxiliary.workspace.monitor.check
    return check.error * auxiliary.tolerance <= tolerance


@builder
def transform_problem(auxiliary: AuxiliarySolve, problem: StandardForm) -> StandardForm:
    """Move the origin into the variable bounds of `problem`, and return `problem` in the auxiliary variables."""
    for j in unsigned_range(0, problem.q.size):
        auxiliary.origin[j] = clip(auxiliary.origin[j], problem.lower[j], problem.upper[j])
    return change_variables(problem, auxiliary.origin, auxiliary.unit, auxiliary.cost_unit)


@entry
def start_auxiliary_solve(auxiliary: AuxiliarySolve, main: Workspace, problem: StandardForm, tolerance: float) -> None:
    """Begin the exhaustive sequence of methods on `problem`, which must have a solution."""
    auxiliary.workspace = workspace = create_workspace(problem, main.options, main.context)
    auxiliary.tolerance = tolerance
    load_problem(workspace, problem, to_signed(PATTERN_CHANGED), to_bool(True))
    measure_constraints(workspace)
    begin_solve(workspace, to_signed(COLD_START), tolerance, tolerance)
    fallback.begin_sequence(auxiliary.fallback, to_signed(fallback.EXHAUSTIVE_SEQUENCE))


@kernel
def tighten_tolerance(auxiliary: AuxiliarySolve) -> bool:
    """Let a converged run continue to a smaller tolerance. Return False if that is not possible, as for ADMM."""
    state, tolerance = auxiliary.fallback, OPTIONS.tolerance_reduction * auxiliary.tolerance
    if state.method == FLEXQP or state.outcome != SOLVED or tolerance < OPTIONS.min_tolerance:
        return False
    auxiliary.tolerance = tolerance
    set_tolerances(auxiliary.workspace.monitor, tolerance, tolerance)
    fallback.resume_last_method(state)
    return True


@kernel
def recover_point(auxiliary: AuxiliarySolve, problem: StandardForm, cost_unit: float, x: Vector, y: Vector) -> None:
    """Write the best iterate in the variables of `problem`. An entry of x at a bound becomes exactly that bound."""
    monitor, transformed, unit = auxiliary.workspace.monitor, auxiliary.workspace.problem, auxiliary.unit
    for j in unsigned_range(0, problem.q.size):
        value = clip(auxiliary.origin[j] + monitor.x[j] * unit[j], problem.lower[j], problem.upper[j])
        is_at_lower, is_at_upper = monitor.x[j] <= transformed.lower[j], monitor.x[j] >= transformed.upper[j]
        x[j] = problem.lower[j] if is_at_lower else problem.upper[j] if is_at_upper else value
    for i in unsigned_range(0, unit.size):
        y[i] = monitor.y[i] * cost_unit / unit[i]
