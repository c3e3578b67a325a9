"""The counters and limits of one solve, shared by its main problem and its auxiliary problems."""

from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record

# The outcome of running a method.
PAUSED = 0  # The work limit was reached. The run can be resumed.
SOLVED = 1  # The best iterate passed the optimality test.
ELASTIC_SOLVED = 2  # The best iterate solves the elastic problem, and violates hard rows.
STALLED = 3
NUMERICAL_ERROR = 4
ITERATION_LIMIT = 5
CONFLICT_DETECTED = 6  # The hard rows seem to conflict, but the method has not found the least violation.


class SolveContext(Record):
    iterations: int
    max_iterations: int
    factorizations: int
    cg_iterations: int
    work: float  # Estimated nanoseconds since the driver was last resumed. No decision reads the clock.
    work_limit: float
    pauses_each_round: bool  # Pause after each ADMM round or interior-point iteration, for logging.
    method: int  # The index of the method that ran last.

    # Python reads the clock only between runs of the driver, so a long factorisation has to read it too.
    clock_address: int  # Zero unless this solve has a `factorization_timeout`.
    factorization_timeout: int  # Nanoseconds.
    has_timed_out: bool  # A factorisation was abandoned, so whatever this solve concludes is void.


@kernel
def reset_counters(context: SolveContext, max_iterations: int) -> None:
    context.iterations = context.factorizations = context.cg_iterations = 0
    context.max_iterations = max_iterations


@kernel
def set_work_limit(context: SolveContext, work_limit: float) -> None:
    """Allow `work_limit` estimated nanoseconds until the next pause. Zero pauses after one round."""
    context.work = 0.0
    context.pauses_each_round = work_limit == 0.0
    context.work_limit = work_limit


@kernel
def should_pause(context: SolveContext, is_round_complete: bool) -> bool:
    return context.work > context.work_limit and (is_round_complete or not context.pauses_each_round)


@kernel
def is_at_iteration_limit(context: SolveContext) -> bool:
    return context.iterations >= context.max_iterations
