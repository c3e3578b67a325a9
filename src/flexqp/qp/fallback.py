"""The order in which methods are tried on one problem."""

from typing import NamedTuple

from flexqp._jit.arrays import to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record, is_null
from flexqp.data.standard_form import StandardForm
from flexqp.kkt.system import CG
from flexqp.qp import cost_model
from flexqp.qp.context import CONFLICT_DETECTED, ELASTIC_SOLVED, NUMERICAL_ERROR, STALLED
from flexqp.qp.method import ACTIVE_SET, FLEXQP, INTERIOR, run_method, start_method
from flexqp.qp.options import AUTOMATIC_METHOD, STALL_LIMIT_LONG, STALL_LIMIT_NONE, STALL_LIMIT_SHORT, SolverOptions
from flexqp.qp.termination.monitor import disable_elastic_mode, reset_monitor
from flexqp.qp.workspace import COLD_START, Workspace, set_start_kind, switch_scaling, update_scaling


class FallbackOptions(NamedTuple):
    max_auxiliary_active_set_size: int = 40_000  # n times the row count. The method is exact, so it is worth more.


OPTIONS = FallbackOptions()

# Each attempt is a method, its stall limit, and whether it needs another scaling.
_ATTEMPTS = (
    # The quick sequence: each method continues only while it converges well.
    (ACTIVE_SET, STALL_LIMIT_SHORT, False),
    (FLEXQP, STALL_LIMIT_SHORT, False),
    (INTERIOR, STALL_LIMIT_SHORT, False),
    # The exhaustive sequence, for a problem that is known to have a solution.
    (ACTIVE_SET, STALL_LIMIT_NONE, False),
    (FLEXQP, STALL_LIMIT_NONE, False),
    (INTERIOR, STALL_LIMIT_NONE, False),
    (INTERIOR, STALL_LIMIT_NONE, True),
)
QUICK_SEQUENCE, EXHAUSTIVE_SEQUENCE = 0, 3  # The index of each sequence's first attempt.


class FallbackState(Record):
    next_attempt: int
    end_attempt: int
    method: int
    stall_limit: int
    is_running: bool  # Whether `method` has started and has not returned a final outcome.
    outcome: int  # Of the last attempt.


@kernel
def prefers_active_set(problem: StandardForm, options: SolverOptions) -> bool:
    """Return True if the quick sequence starts with the active-set method."""
    if options.method != AUTOMATIC_METHOD or not options.allows_active_set:
        return options.method == ACTIVE_SET
    n, lower, upper, equality_count = problem.q.size, problem.lower, problem.upper, 0
    for i in unsigned_range(0, lower.size):
        equality_count += lower[i] == upper[i]
    hessian_entry_count, entry_count = problem.P.value.size, problem.C.value.size
    work = cost_model.predict_active_set_work(n, lower.size, equality_count, hessian_entry_count, entry_count)
    return work < cost_model.predict_flexqp_work(n, problem.C.rows, hessian_entry_count, entry_count)


@kernel
def is_last_resort(options: SolverOptions, method: int) -> bool:
    """Return True if `method` takes over an auxiliary problem that is too ill-conditioned for the requested one."""
    return method == INTERIOR and options.method == ACTIVE_SET


@kernel
def _is_enabled(workspace: Workspace, method: int, stall_limit: int) -> bool:
    options, problem = workspace.options, workspace.problem
    if options.method != AUTOMATIC_METHOD:
        return method == options.method or stall_limit == STALL_LIMIT_NONE and is_last_resort(options, method)
    if method != ACTIVE_SET:
        return method == INTERIOR or stall_limit == STALL_LIMIT_SHORT
    if stall_limit == STALL_LIMIT_SHORT:
        return prefers_active_set(problem, options)
    return problem.q.size * problem.lower.size <= OPTIONS.max_auxiliary_active_set_size


@kernel
def begin_sequence(state: FallbackState, sequence: int) -> None:
    state.next_attempt, state.is_running, state.outcome = sequence, False, STALLED
    state.end_attempt = EXHAUSTIVE_SEQUENCE if sequence == QUICK_SEQUENCE else len(_ATTEMPTS)


@kernel
def resume_last_method(state: FallbackState) -> None:
    """Let the method that ran last continue from its state, without a stall limit, and try no other after it."""
    state.next_attempt, state.stall_limit, state.is_running = state.end_attempt, STALL_LIMIT_NONE, True


@kernel
def discard_vertex_solution(workspace: Workspace, state: FallbackState) -> bool:
    """If the active-set method ran last, let the exhaustive sequence continue after it. Return True if so."""
    if state.method != ACTIVE_SET:
        return False
    state.next_attempt, state.is_running = EXHAUSTIVE_SEQUENCE + 1, False
    reset_monitor(workspace.monitor)
    return True


@entry
def _prepare_exhaustive_attempt(workspace: Workspace, switches_scaling: bool) -> None:
    set_start_kind(workspace, to_signed(COLD_START))
    disable_elastic_mode(workspace.monitor)
    if switches_scaling:
        switch_scaling(workspace)
    else:
        update_scaling(workspace)


@kernel
def _start_next_attempt(workspace: Workspace, state: FallbackState) -> None:
    method, stall_limit, switches_scaling = _ATTEMPTS[state.next_attempt]
    state.next_attempt += 1
    if not _is_enabled(workspace, method, stall_limit):
        return
    if stall_limit == STALL_LIMIT_NONE:
        _prepare_exhaustive_attempt(workspace, switches_scaling)
    start_method(workspace, method, stall_limit)
    if method == FLEXQP and stall_limit == STALL_LIMIT_SHORT:
        # There may be no fallback, or one that conjugate gradients make far more expensive.
        uses_cg = not is_null(workspace.kkt) and workspace.kkt.system.back_end == CG
        if uses_cg or workspace.options.method != AUTOMATIC_METHOD:
            stall_limit = STALL_LIMIT_LONG
    state.method, state.stall_limit, state.is_running = method, stall_limit, True


@entry
def run_sequence(workspace: Workspace, state: FallbackState) -> int:
    """Run the attempts until one gives an outcome other than a failure. Return the outcome of the last."""
    return _run_attempts(workspace, state)


@kernel
def _run_attempts(workspace: Workspace, state: FallbackState) -> int:
    while state.is_running or state.next_attempt < state.end_attempt:
        if not state.is_running:
            _start_next_attempt(workspace, state)
            continue
        state.outcome = outcome = run_method(workspace, state.method, state.stall_limit)
        if state.stall_limit == STALL_LIMIT_NONE and (outcome == ELASTIC_SOLVED or outcome == CONFLICT_DETECTED):
            state.outcome = outcome = STALLED  # The problem is feasible, at least to the tolerance.
            disable_elastic_mode(workspace.monitor)
        if outcome != STALLED and outcome != NUMERICAL_ERROR:
            break
        state.is_running = False
    return state.outcome
