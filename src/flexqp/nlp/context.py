"""The record that holds an SQP solve between calls, and the transitions that all its phases use."""

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.nlp.globalization.line_search import LineSearch, set_trial_point
from flexqp.nlp.globalization.penalty import Penalty
from flexqp.nlp.globalization.stall import StallDetector
from flexqp.nlp.hessian.quasi_newton import QuasiNewton
from flexqp.nlp.optimality import Metrics
from flexqp.nlp.options import SUBPROBLEM
from flexqp.nlp.scaling import load_point, store_point
from flexqp.nlp.state import BEST_MULTIPLIERS, BEST_POINT, State
from flexqp.nlp.subproblem import Subproblem

# What `run_iteration` returns: a request to the caller, or from OPTIMAL on the outcome of the solve.
CONTINUE, NEEDS_VALUES, NEEDS_DERIVATIVES, PAUSED, HAS_STEP = range(5)
OPTIMAL, INFEASIBLE, UNBOUNDED, INACCURATE, ITERATION_LIMIT, TIME_LIMIT, UNDEFINED_START, FEASIBLE = range(5, 13)

# Where it resumes.
EVALUATE_TRIAL, CHECK_VALUES, DIFFERENTIATE_TRIAL, CHECK_DERIVATIVES, CHECK_ITERATE, SOLVE_SUBPROBLEM = range(6)

# The kinds of solve. RESUMED starts at the solution of a neighbouring problem, and uses priorities as soon as a row is
# violated. REAL_TIME also takes one iteration, or a few if rows conflict. The others continue the previous solve, and
# AFTER_CONFLICT lets the objective choose among the points of least violation.
COLD, RESUMED, REAL_TIME, RESTORATION_ONLY, AFTER_RESTORATION, AFTER_CONFLICT = range(6)

# The entries of `SQPContext.report`.
LOG_SIZE, FACTORIZATIONS, OBJECTIVE, WEIGHTED_VIOLATION, BEST_OBJECTIVE, BEST_VIOLATION = range(6)
REPORT_SIZE, LOG_FIELD_COUNT = 6, 8


class SQPContext(Record):
    state: State
    metrics: Metrics
    subproblem: Subproblem
    search: LineSearch
    penalty: Penalty
    detector: StallDetector
    secant: QuasiNewton
    has_exact_hessian: bool
    records_subproblems: bool

    kind: int
    resume_point: int
    is_phase_start: bool  # Whether the trial point begins a phase, and is no step.
    is_off_bounds: bool  # Whether the model is being evaluated just inside the bounds of the trial point.
    penalty_factor: float  # Of the penalty parameter over the gradient, at the start of the next optimality phase.

    iteration_count: int
    max_iterations: int
    initial_factorizations: int  # The count before the current iteration.
    has_new_step: bool  # Whether steering has yet to look at the last step.
    has_multipliers: bool  # Whether a subproblem of this phase has given the multipliers.
    has_conflict: bool  # Whether a subproblem of this solve has left a hard row violated.
    last_shift: float
    is_saddle_excluded: bool  # Whether the current point has been searched for negative curvature.
    refinement_count: int  # Iterations since the absolute test of optimality first passed.
    reference_objective: float  # At that iteration.
    unproductive_step_count: int  # Consecutive steps whose linearisation did not reduce the violation.
    objective_step_count: int  # Steps at the highest penalty.
    restoration_count: int
    retry_count: int
    restoration_target: float

    best_violation: float  # Zero once a feasible point has been seen.
    best_cost: float  # With the penalties of the soft rows.

    log: Array2D  # The fields of `Iteration`, for each iteration since the last return.
    report: Vector


@kernel
def is_resumed(context: SQPContext) -> bool:
    return context.kind == RESUMED or context.kind == REAL_TIME


@kernel
def has_iterations_left(context: SQPContext) -> bool:
    """A real-time solve takes one iteration, or a few if the linearised constraints conflict."""
    limit = context.max_iterations
    if context.kind == REAL_TIME:
        limit = min(limit, SUBPROBLEM.max_real_time_iterations if context.has_conflict else 1)
    return context.iteration_count < limit


@kernel
def record_best_point(context: SQPContext) -> None:
    """The best point is the feasible one of least cost, or else the one of least violation."""
    state, metrics = context.state, context.metrics
    violation, cost = metrics.violation if metrics.primal_error > 1.0 else 0.0, state.objective + metrics.soft_cost
    if violation < context.best_violation or violation == context.best_violation and cost < context.best_cost:
        context.best_violation, context.best_cost, context.report[BEST_OBJECTIVE] = violation, cost, state.objective
        store_point(state, state.table[BEST_POINT], state.table[BEST_MULTIPLIERS])


@kernel
def begin_phase(context: SQPContext, objective_weight: float, multiplier_factor: float) -> int:
    """Evaluate the current x again with this weight and with scaled multipliers, and discard the history."""
    state = context.state
    state.objective_weight = objective_weight
    for i in unsigned_range(0, state.row_count):
        state.step[i] = 0.0
        state.step_y[i] = state.y[i] = multiplier_factor * state.y[i]
    set_trial_point(context.search, state, np.float64(0.0))
    context.is_phase_start, context.is_off_bounds, context.resume_point = True, False, EVALUATE_TRIAL
    return CONTINUE


@kernel
def restart_optimality_phase(context: SQPContext, penalty_factor: float, from_best_point: bool) -> int:
    """Continue with zero multipliers, and with row sizes and penalties that are estimated again."""
    state = context.state
    if from_best_point:
        load_point(state, state.table[BEST_POINT], state.table[BEST_MULTIPLIERS])
    for i in unsigned_range(0, state.row_count):
        state.row_size[i] = min(state.row_size[i], 1.0)  # The tolerances depend on sizes below 1.
    context.penalty_factor, context.subproblem.is_warm = penalty_factor, False
    return begin_phase(context, np.float64(1.0), np.float64(0.0))
