"""The elastic QP subproblems. They share one workspace, and each is solved only as accurately as its step needs."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.data.csr import create_matrix
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import MACHINE_EPSILON, copy_vector, create_filled
from flexqp.nlp import qp_solver
from flexqp.nlp.hessian.regularization import (
    Regularization,
    compute_diagonal,
    create_regularization,
    increase_shift,
    is_convex,
    reset_shift,
)
from flexqp.nlp.options import REGULARIZATION
from flexqp.nlp.options import SUBPROBLEM as OPTIONS
from flexqp.nlp.qp_solver import QPSolver
from flexqp.nlp.state import State, create_zeros
from flexqp.nlp.step import Step, analyze_step
from flexqp.qp import stepping
from flexqp.qp.context import NUMERICAL_ERROR, PAUSED, SOLVED, STALLED


class Subproblem(Record):
    problem: StandardForm
    qp: QPSolver
    regularization: Regularization
    step: Step
    initial_y: Vector
    dual_residual: Vector
    row_change: Vector  # A right-hand side for `solve_active_set_system`.

    gradient_norm: float
    forcing_term: float  # Zero demands the full test of optimality, since a scaled residual can hide a variable.
    checks_objective_residual: bool
    is_warm: bool
    scale_drift: float  # The sum of the relative steps since the QP was equilibrated. Infinity forces that.
    has_increased_shift: bool


@builder
def create_problem(state: State) -> StandardForm:
    problem, H, row_count = StandardForm(), state.hessian, state.row_count
    problem.P, problem.C = create_matrix(state.n, H.start, H.column, create_zeros(H.value.size)), state.jacobian
    problem.q, problem.lower, problem.upper = create_zeros(state.n), create_zeros(row_count), create_zeros(row_count)
    problem.penalty, problem.priority = state.row_penalty, create_filled(row_count, np.float64(1.0))
    problem.sense, problem.data_epsilon = 1.0, MACHINE_EPSILON
    return problem


@builder
def create_subproblem(problem: StandardForm, qp: QPSolver) -> Subproblem:
    subproblem, n, row_count = Subproblem(), problem.q.size, problem.lower.size
    subproblem.problem, subproblem.qp = problem, qp
    subproblem.regularization, subproblem.step = create_regularization(n), Step()
    subproblem.initial_y, subproblem.row_change = create_zeros(row_count), create_zeros(row_count)
    subproblem.dual_residual = create_zeros(n)
    return subproblem


@entry
def _start_qp(subproblem: Subproblem, state: State) -> None:
    """Write the subproblem at the current point, with the current shift and penalties, and start its solve."""
    problem, w, P, H, squared_norm = subproblem.problem, state.w, subproblem.problem.P.value, state.hessian.value, 0.0
    copy_vector(H, P)
    shift, diagonal = subproblem.regularization.shift, subproblem.regularization.diagonal
    for j in unsigned_range(0, state.n):
        P[state.diagonal_indices[j]] += shift * diagonal[j]
        problem.q[j], squared_norm = state.objective_weight * state.gradient[j], squared_norm + w[j] ** 2
    for i in unsigned_range(0, state.row_count):
        problem.lower[i], problem.upper[i] = state.lower[i] - w[i], state.upper[i] - w[i]
    for i in unsigned_range(state.n, 0 if state.objective_weight else state.row_count):
        if state.soft_penalty[i] < np.inf:
            problem.lower[i], problem.upper[i] = -np.inf, np.inf
    typical_step = max(1.0, REGULARIZATION.typical_step * np.sqrt(squared_norm / state.n))
    keeps_scales = subproblem.scale_drift < OPTIONS.max_scale_drift
    subproblem.scale_drift = subproblem.scale_drift if keeps_scales else 0.0
    stepping.load_step_problem(subproblem.qp.driver, problem, typical_step, keeps_scales)
    qp_solver.start_solve(subproblem.qp, subproblem.is_warm, subproblem.initial_y, is_convex(subproblem.regularization))


@kernel
def begin_subproblem(subproblem: Subproblem, state: State, initial_y: Vector, gradient_norm: float) -> None:
    copy_vector(initial_y, subproblem.initial_y)
    subproblem.gradient_norm, subproblem.has_increased_shift = gradient_norm, False
    compute_diagonal(subproblem.regularization, state, gradient_norm)
    _start_qp(subproblem, state)


@kernel
def _read_step(subproblem: Subproblem, state: State) -> None:
    stepping.read_iterate(subproblem.qp.driver, state.step, state.step_y, subproblem.dual_residual)
    analyze_step(subproblem.step, state, subproblem.problem, subproblem.dual_residual)


@kernel
def _is_step_accurate(subproblem: Subproblem, is_stalled: bool) -> bool:
    """Return True if the step of an unfinished QP is worth taking."""
    step, max_residual = subproblem.step, OPTIONS.max_objective_residual * subproblem.gradient_norm
    reduction = step.predicted_reduction
    has_small_gap = step.duality_gap <= OPTIONS.max_gap_fraction * (reduction if is_stalled else abs(reduction))
    # A proximal term can shorten the step, and leave the dual residual as it was.
    has_less_residual = (
        subproblem.qp.dual_residual <= OPTIONS.dual_residual_reduction * subproblem.qp.initial_dual_residual
    )
    is_complete = has_less_residual or step.residual_reduction <= OPTIONS.max_residual_fraction * abs(reduction)
    ignores_objective = (
        subproblem.checks_objective_residual and step.saturated_penalty > 0.0 and step.dual_residual >= max_residual
    )
    return has_small_gap and is_complete and not ignores_objective


@kernel
def _run_admm_round(subproblem: Subproblem, state: State) -> int:
    outcome = qp_solver.run_round(subproblem.qp, subproblem.forcing_term, subproblem.checks_objective_residual)
    if outcome == NUMERICAL_ERROR:
        return outcome
    is_converged = subproblem.qp.residual < OPTIONS.tolerance and subproblem.forcing_term > 0.0
    if (
        is_converged
        or outcome == STALLED
        or subproblem.qp.residual <= subproblem.forcing_term * subproblem.qp.step_norm
    ):
        _read_step(subproblem, state)
        if is_converged or _is_step_accurate(subproblem, outcome == STALLED):
            return SOLVED
    if stepping.prepare_next_round(subproblem.qp.driver):
        _read_step(subproblem, state)
        return SOLVED
    return outcome


@kernel
def _finish_fallback(subproblem: Subproblem, state: State, outcome: int) -> int:
    """Use the best iterate of a solve that has ended, unless it is unfinished and the subproblem may be nonconvex."""
    if outcome == NUMERICAL_ERROR or outcome != SOLVED and not is_convex(subproblem.regularization):
        return STALLED
    stepping.restart_rounds_at_best_iterate(subproblem.qp.driver)
    _read_step(subproblem, state)
    return SOLVED


@kernel
def _advance_qp(subproblem: Subproblem, state: State) -> int:
    """Take one round of FlexQP or one iteration of the interior-point method, which is the fallback after a stall."""
    qp, regularization = subproblem.qp, subproblem.regularization
    if qp.is_interior:
        outcome = qp_solver.run_round(qp, subproblem.forcing_term, subproblem.checks_objective_residual)
        return PAUSED if outcome == PAUSED else _finish_fallback(subproblem, state, outcome)
    outcome = _run_admm_round(subproblem, state) if qp.allows_admm else STALLED
    if outcome == STALLED:
        subproblem.scale_drift = np.inf
    # A stall on a Hessian that has needed a shift more probably means that it needs a larger one.
    if outcome == STALLED and (is_convex(regularization) or not regularization.shift or not qp.allows_admm):
        if not qp.allows_interior:
            return _finish_fallback(subproblem, state, outcome)
        qp_solver.start_interior_point(qp)
        return PAUSED
    return outcome


@kernel
def _is_step_usable(subproblem: Subproblem) -> bool:
    """Return True if the step is within the trust region."""
    step, regularization = subproblem.step, subproblem.regularization
    if regularization.shift:
        return step.relative_norm < OPTIONS.max_shifted_step
    is_newton_step = step.is_curvature_limited and regularization.is_dominant and not step.penalty_before
    return step.relative_norm < OPTIONS.max_step or is_newton_step


@entry
def advance_subproblem(subproblem: Subproblem, state: State) -> int:
    """Do one round of work. Return SOLVED if there is a step, STALLED if no shift gives one, and otherwise PAUSED."""
    qp, regularization, step = subproblem.qp, subproblem.regularization, subproblem.step
    outcome = _advance_qp(subproblem, state)
    if outcome == PAUSED:
        return PAUSED
    if outcome == SOLVED and _is_step_usable(subproblem):
        # With short steps the active set is known, and wrong inertia may only mean that its rho is too small.
        if step.relative_norm > OPTIONS.short_step or qp.is_interior:
            qp.inequality_rho = 0.0
        elif subproblem.has_increased_shift:
            qp.inequality_rho = stepping.OPTIONS.active_rho
        subproblem.is_warm = True
        subproblem.scale_drift += step.relative_norm
        return SOLVED
    increase_shift(regularization, outcome == SOLVED)
    subproblem.has_increased_shift = True
    if regularization.shift >= REGULARIZATION.max_shift:
        return STALLED
    _start_qp(subproblem, state)
    return PAUSED


@kernel
def find_convexifying_shift(subproblem: Subproblem, state: State, gradient_norm: float) -> bool:
    """Return True if the Hessian needs a shift to be positive on the active rows. The QP keeps the shifted factor."""
    regularization, subproblem.is_warm = subproblem.regularization, True
    compute_diagonal(regularization, state, gradient_norm)
    if regularization.is_dominant:
        return False
    saved_shifts = regularization.shift, regularization.first_shift
    reset_shift(regularization, np.float64(0.0))
    begin_subproblem(subproblem, state, state.y, gradient_norm)
    while not qp_solver.factorize_active_set(subproblem.qp) and regularization.shift < 1.0:
        increase_shift(regularization, False)
        _start_qp(subproblem, state)
    needs_shift = regularization.shift > 0.0
    regularization.shift, regularization.first_shift = saved_shifts
    return needs_shift
