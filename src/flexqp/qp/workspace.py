"""All the state for solving one problem. Only this module scales, unscales and invalidates it.

The scaled problem, the KKT system and the dense Hessian factor are created on first use, so a method pays only for the
parts that it needs.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record, RecordArray, is_null, is_same_record, set_array_item
from flexqp.data.csr import Matrix
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import copy_vector, create_filled, fill_vector
from flexqp.kkt.selection import KIND_AUTO, create_system
from flexqp.qp.context import SolveContext
from flexqp.qp.kkt_system import NO_OWNER, KKTSolver, create_kkt_solver, invalidate_factorization, reload_matrices
from flexqp.qp.options import SolverOptions
from flexqp.qp.preprocessing import presolve
from flexqp.qp.preprocessing.equilibration import (
    SCALING_ALTERNATE,
    SCALING_AUTOMATIC,
    SCALING_NEXT_STEP,
    SCALING_STEP,
    scale_problem,
)
from flexqp.qp.preprocessing.hessian_factor import (
    HessianFactor,
    create_hessian_factor,
    factorize_hessian,
    is_safely_nonsingular,
)
from flexqp.qp.preprocessing.scaled_problem import PrimalDualPoint, ScaledProblem, create_scaled_problem
from flexqp.qp.termination import monitor as monitoring
from flexqp.qp.termination.monitor import Monitor
from flexqp.qp.termination.optimality import check_optimality

# How much of a problem has changed. Each value includes those before it.
UNCHANGED, VECTORS_CHANGED, CONSTRAINTS_CHANGED, HESSIAN_CHANGED, PATTERN_CHANGED = range(5)

COLD_START, WARM_START, WARM_START_INFEASIBLE = range(3)


class Workspace(Record):
    options: SolverOptions
    context: SolveContext
    input_problem: StandardForm
    problem: StandardForm  # `input_problem`, with zeros for entries below the rounding error of their row.
    matrix_version: int  # Incremented when P or C changes.
    monitor: Monitor
    start_kind: int
    violation_multipliers: Vector  # After `ELASTIC_SOLVED`, the multipliers of the least-violation problem,
    top_level_multipliers: Vector  # and those for the rows of infinite priority alone, if some of them are violated.

    scaled: ScaledProblem
    kkt: KKTSolver
    change_since_scaling: int
    scaling_mode: int
    step_bound: float
    rejected_entry_count: int  # Nonzero if the factor of the requested back end would not fit in memory.

    hessian_factor: HessianFactor
    has_hessian_factor: bool

    method_states: RecordArray
    iterate_owner: int  # The method whose internal state corresponds to the best iterate, or `NO_OWNER`.


@entry
def create_workspace(problem: StandardForm, options: SolverOptions, context: SolveContext) -> Workspace:
    """Allocate a workspace for problems with the sizes of `problem`. Call `load_problem` next."""
    workspace, row_count = Workspace(), problem.lower.size
    workspace.options, workspace.context = options, context
    workspace.monitor = monitoring.create_monitor(problem.q.size, row_count)
    workspace.violation_multipliers = np.empty(row_count)
    workspace.top_level_multipliers = create_filled(row_count, np.float64(0.0))
    workspace.change_since_scaling, workspace.iterate_owner = PATTERN_CHANGED, NO_OWNER
    return workspace


@kernel
def _compare_matrices(old: Matrix, new: Matrix, value_change: int) -> int:
    if is_same_record(old, new):
        return VECTORS_CHANGED
    if old.column.size != new.column.size:
        return PATTERN_CHANGED
    has_new_pattern, has_new_values, old_value, new_value = False, False, old.value, new.value
    if old_value.size < old.rows * old.columns:
        for old_indices, new_indices in ((old.start, new.start), (old.column, new.column)):
            for k in unsigned_range(0, old_indices.size):
                has_new_pattern |= old_indices[k] != new_indices[k]
    for k in unsigned_range(0, old_value.size):
        has_new_values |= old_value[k] != new_value[k]
    return PATTERN_CHANGED if has_new_pattern else value_change if has_new_values else VECTORS_CHANGED


@kernel
def detect_change(workspace: Workspace, problem: StandardForm) -> tuple[int, bool]:
    """Return how `problem`, which has the workspace's sizes, differs from the loaded one, and whether P does."""
    old = workspace.input_problem
    hessian_change = _compare_matrices(old.P, problem.P, to_signed(HESSIAN_CHANGED))
    constraint_change = _compare_matrices(old.C, problem.C, to_signed(CONSTRAINTS_CHANGED))
    return max(hessian_change, constraint_change), hessian_change > VECTORS_CHANGED


@entry
def _store_problem(workspace: Workspace, problem: StandardForm, keeps_presolved_matrix: bool) -> None:
    if keeps_presolved_matrix and not is_same_record(workspace.problem, workspace.input_problem):
        workspace.problem = presolve.replace_constraint_matrix(problem, workspace.problem.C)
    else:
        workspace.problem = problem
    workspace.input_problem = problem


@kernel
def load_problem(workspace: Workspace, problem: StandardForm, change: int, has_new_hessian: bool) -> None:
    """Replace the problem by one with the same sizes. `change` and `has_new_hessian` are as from `detect_change`."""
    if not (is_same_record(problem, workspace.input_problem) and is_same_record(problem, workspace.problem)):
        _store_problem(workspace, problem, change == VECTORS_CHANGED)
    check = workspace.monitor.check
    if check.cost_unit != 0.0:  # The units belong to the old problem.
        for vector in (check.row_unit, check.column_unit, check.hessian_diagonal):
            fill_vector(vector, np.float64(0.0))
        check.cost_unit = 0.0
    workspace.change_since_scaling = max(workspace.change_since_scaling, change)
    workspace.matrix_version += change > VECTORS_CHANGED
    workspace.monitor.is_best_checked = False
    if has_new_hessian:
        workspace.has_hessian_factor = check.is_strictly_convex = False


@kernel
def measure_constraints(workspace: Workspace) -> float:
    """Record the largest magnitude in C. Return the ratio of the smallest nonzero one to it."""
    min_entry, max_entry = presolve.find_entry_range(workspace.problem.C)
    workspace.monitor.check.max_constraint_entry = max_entry
    return min_entry / max_entry


@kernel
def presolve_constraints(workspace: Workspace) -> None:
    """Remove the entries of C that are below the rounding error of their row. Call this after C has changed."""
    if measure_constraints(workspace) <= presolve.get_drop_tolerance(workspace.problem):
        _drop_negligible_entries(workspace)


@entry
def _drop_negligible_entries(workspace: Workspace) -> None:
    """An entry must also be negligible in the natural units of its variable, which P or the equilibration gives."""
    workspace.problem = presolve.copy_constraint_matrix(workspace.input_problem)
    if workspace.monitor.check.is_strictly_convex:
        column_unit = workspace.hessian_factor.column_unit
    else:
        presolve.drop_unscaled_columns(workspace.problem)
        workspace.change_since_scaling = max(workspace.change_since_scaling, CONSTRAINTS_CHANGED)
        update_scaling(workspace)
        column_unit = workspace.monitor.check.row_unit
    if presolve.drop_negligible_entries(workspace.problem, column_unit):
        workspace.change_since_scaling = max(workspace.change_since_scaling, CONSTRAINTS_CHANGED)


@entry
def drop_equilibrated_entries(workspace: Workspace) -> None:
    """Remove the entries of C that are below the rounding error of their row once C is equilibrated."""
    update_scaling(workspace)
    problem = presolve.copy_constraint_matrix(workspace.problem)
    if presolve.drop_equilibrated_entries(problem.C, workspace.scaled.C, presolve.get_drop_tolerance(problem)):
        workspace.problem, workspace.change_since_scaling = problem, CONSTRAINTS_CHANGED
        workspace.matrix_version += 1


@entry
def _allocate_scaled_problem(workspace: Workspace) -> None:
    options = workspace.options
    workspace.scaled = scaled = create_scaled_problem(workspace.problem)
    system, workspace.rejected_entry_count = create_system(
        scaled.P, scaled.C, options.kkt_kind, options.max_factor_entries
    )
    if workspace.rejected_entry_count:  # The driver reports this for the user's problem, but not for an auxiliary one.
        system, _ = create_system(scaled.P, scaled.C, KIND_AUTO, options.max_factor_entries)
    workspace.kkt = create_kkt_solver(system, workspace.context, scaled.n, scaled.row_count)


@kernel
def _set_tolerance_units(workspace: Workspace) -> None:
    scaled, check = workspace.scaled, workspace.monitor.check
    row_scale, row_unit, column_unit = scaled.row_scale, check.row_unit, check.column_unit
    primal_scale, dual_scale = scaled.primal_scale, scaled.primal_scale / scaled.cost_scale
    for i in unsigned_range(0, scaled.row_count):
        row_unit[i] = primal_scale / row_scale[i]
    diagonal, scaled_diagonal, inverse_cost = check.hessian_diagonal, scaled.hessian_diagonal, 1.0 / scaled.cost_scale
    for j in unsigned_range(0, scaled.n):
        column_unit[j] = dual_scale * row_scale[j]
        diagonal[j] = scaled_diagonal[j] * row_scale[j] ** 2 * inverse_cost
    check.cost_unit = primal_scale * dual_scale
    workspace.monitor.is_best_checked = False


@kernel
def update_scaling(workspace: Workspace) -> None:
    """Make `scaled` and `kkt` match the loaded problem. A change of the vectors alone keeps the factorisation."""
    change = workspace.change_since_scaling
    if change == UNCHANGED:
        return
    if change == PATTERN_CHANGED:
        _allocate_scaled_problem(workspace)
    keeps_matrices = change == VECTORS_CHANGED
    if scale_problem(workspace.problem, workspace.scaled, keeps_matrices, workspace.scaling_mode, workspace.step_bound):
        reload_matrices(workspace.kkt)
    _set_tolerance_units(workspace)
    workspace.change_since_scaling = UNCHANGED


@kernel
def switch_scaling(workspace: Workspace) -> None:
    """Scale the matrices again, by the procedure that the last scaling did not use."""
    update_scaling(workspace)
    mode = workspace.scaling_mode
    workspace.scaling_mode, workspace.change_since_scaling = SCALING_ALTERNATE, CONSTRAINTS_CHANGED
    update_scaling(workspace)
    workspace.scaling_mode = mode


@kernel
def set_step_bound(workspace: Workspace, step_bound: float, keeps_column_scales: bool) -> None:
    """Declare that x is a step from a point, and is unlikely to be longer than `step_bound`. Zero undoes this."""
    step_mode = SCALING_NEXT_STEP if keeps_column_scales else SCALING_STEP
    workspace.scaling_mode = step_mode if step_bound > 0.0 else SCALING_AUTOMATIC
    workspace.step_bound = step_bound


@entry
def cache_initial_factorization(workspace: Workspace) -> None:
    """Keep the first factor of a cold start in a second system, for a batch whose problems share their matrices."""
    update_scaling(workspace)
    scaled, options, solver = workspace.scaled, workspace.options, workspace.kkt
    solver.initial_system, _ = create_system(scaled.P, scaled.C, options.kkt_kind, options.max_factor_entries)
    solver.initial_inverse_rho = np.empty(scaled.row_count)


@entry
def _allocate_hessian_factor(workspace: Workspace) -> None:
    workspace.hessian_factor = create_hessian_factor(workspace.problem.q.size)


@kernel
def update_hessian_factor(workspace: Workspace) -> bool:
    """Compute the dense Cholesky factor of P, unless it is current. Return True if P is positive definite."""
    check = workspace.monitor.check
    if not workspace.has_hessian_factor:
        if is_null(workspace.hessian_factor):
            _allocate_hessian_factor(workspace)
        fill_vector(workspace.hessian_factor.shift, np.float64(0.0))
        factor = workspace.hessian_factor
        check.is_strictly_convex = factorize_hessian(factor, workspace.problem.P) and is_safely_nonsingular(factor)
        workspace.has_hessian_factor = True
    return check.is_strictly_convex


@kernel
def regularize_hessian_factor(workspace: Workspace, regularization: float) -> bool:
    """Factorise P plus a diagonal that is `regularization` in scaled units. Return True on success."""
    update_scaling(workspace)
    check, factor = workspace.monitor.check, workspace.hessian_factor
    for j in unsigned_range(0, factor.n):
        factor.shift[j] = regularization * max(check.hessian_diagonal[j], check.column_unit[j] / check.row_unit[j])
    return factorize_hessian(factor, workspace.problem.P)


@builder
def store_method_state(workspace: Workspace, state: Record) -> None:
    """Store the type-erased state of the method that is starting."""
    set_array_item(workspace, "method_states", workspace.context.method, state)


@kernel
def claim_iterate(workspace: Workspace) -> bool:
    """Register the starting method as the owner of the iterate. Return True if it can continue from its own state."""
    method = workspace.context.method
    is_continuation = workspace.iterate_owner == method and workspace.start_kind != COLD_START
    workspace.iterate_owner = method
    if not (is_continuation or is_null(workspace.kkt)):
        invalidate_factorization(workspace.kkt)
    return is_continuation


@kernel
def set_best_point(workspace: Workspace, x: Vector, y: Vector) -> None:
    """Replace the best iterate, from which a warm start continues, by a point in the user's units."""
    monitoring.set_best_iterate(workspace.monitor, x, y)
    workspace.iterate_owner = NO_OWNER


@kernel
def begin_solve(workspace: Workspace, start_kind: int, eps_abs: float, eps_rel: float) -> None:
    """Reset the termination state. A warm start continues from the best iterate."""
    monitor = workspace.monitor
    workspace.start_kind = start_kind
    monitor.check.is_elastic, monitor.check.data_rounding_error = False, 0.0
    monitor.check.uses_full_row_tolerance = False
    monitoring.set_tolerances(monitor, eps_abs, eps_rel)
    if start_kind == COLD_START:
        fill_vector(monitor.x, np.float64(0.0))
        fill_vector(monitor.y, np.float64(0.0))


@kernel
def set_start_kind(workspace: Workspace, start_kind: int) -> None:
    """Choose how the next method starts, and keep the best iterate."""
    workspace.start_kind = start_kind


@kernel
def scale_point(workspace: Workspace, x: Vector, y: Vector, scaled_x: Vector, scaled_y: Vector) -> None:
    scaled = workspace.scaled
    row_scale, primal_factor = scaled.row_scale, 1.0 / scaled.primal_scale
    for j in unsigned_range(0, scaled.n):
        scaled_x[j] = x[j] * row_scale[j] * primal_factor
    dual_factor = scaled.cost_scale * primal_factor
    for i in unsigned_range(0, scaled.row_count):
        scaled_y[i] = y[i] * dual_factor / row_scale[i]


@kernel
def unscale_multipliers(workspace: Workspace, scaled_y: Vector, y: Vector) -> None:
    """Convert multipliers or penalties to the user's units."""
    scaled = workspace.scaled
    row_scale, dual_scale = scaled.row_scale, scaled.primal_scale / scaled.cost_scale
    for i in unsigned_range(0, scaled.row_count):
        y[i] = scaled_y[i] * row_scale[i] * dual_scale


@kernel
def unscale_gradient(workspace: Workspace, scaled_gradient: Vector, gradient: Vector) -> None:
    unit = workspace.monitor.check.column_unit
    for j in unsigned_range(0, unit.size):
        gradient[j] = scaled_gradient[j] * unit[j]


@kernel
def unscale_variables(workspace: Workspace, scaled_x: Vector, x: Vector) -> None:
    """Convert x to the user's units. An entry at or past a scaled bound becomes exactly the user's bound."""
    scaled, unit = workspace.scaled, workspace.monitor.check.row_unit
    lower, upper, scaled_lower, scaled_upper = (
        workspace.problem.lower,
        workspace.problem.upper,
        scaled.lower,
        scaled.upper,
    )
    for j in unsigned_range(0, scaled.n):
        value = scaled_x[j]
        x[j] = lower[j] if value <= scaled_lower[j] else upper[j] if value >= scaled_upper[j] else value * unit[j]


@kernel
def submit_scaled_iterate(workspace: Workspace, point: PrimalDualPoint, merit: float, max_refinements: int) -> bool:
    """Pass an iterate of the scaled problem to `update_best_and_check_termination`."""
    monitor = workspace.monitor
    unscale_variables(workspace, point.w, monitor.check.point.w)
    unscale_multipliers(workspace, point.y, monitor.check.point.y)
    return monitoring.update_best_and_check_termination(monitor, workspace.problem, merit, max_refinements)


@kernel
def check_best_point(workspace: Workspace) -> None:
    """Make `workspace.monitor.check` hold the best iterate and its errors."""
    monitoring.check_best_iterate(workspace.monitor, workspace.problem)


@kernel
def check_point(workspace: Workspace, problem: StandardForm, x: Vector, y: Vector) -> None:
    """Make `workspace.monitor.check` hold the errors of (x, y) for `problem`, which has the workspace's rows."""
    check = workspace.monitor.check
    copy_vector(x, check.point.w)
    copy_vector(y, check.point.y)
    check_optimality(problem, check)
    workspace.monitor.is_best_checked = False
