"""A whole SQP solve of a model that the interpreter evaluates, with its restarts, in compiled code."""

import numpy as np

from flexqp._jit.arrays import to_signed
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record
from flexqp.codegen import error_codes
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import copy_vector
from flexqp.nlp import context as codes
from flexqp.nlp import iteration, multistart
from flexqp.nlp.context import INFEASIBLE, SQPContext
from flexqp.nlp.multistart import Arrays
from flexqp.nlp.state import POINT
from flexqp.qp import stepping
from flexqp.qp.driver import create_driver
from flexqp.qp.options import SolverOptions


class CompiledSQP(Record):
    context: SQPContext
    arrays: Arrays
    max_iterations: int
    iteration_count: int


@entry
def create_sqp(
    context: SQPContext, arrays: Arrays, max_iterations: int
) -> tuple[CompiledSQP, StandardForm, SolverOptions]:
    """Return the solver for a new `context`, and the pattern and the options of its subproblems."""
    sqp = CompiledSQP()
    sqp.context, sqp.arrays, sqp.max_iterations = context, arrays, max_iterations
    return sqp, context.subproblem.problem, context.subproblem.qp.options


@entry
def create_qp_driver(sqp: CompiledSQP) -> None:
    """Create the part that an image omits."""
    subproblem = sqp.context.subproblem
    subproblem.qp.driver = create_driver(subproblem.qp.options)
    stepping.load_step_problem(subproblem.qp.driver, subproblem.problem, 1.0, False)


@kernel
def set_iteration_limit(sqp: CompiledSQP, max_iterations: int) -> int:
    if max_iterations < 1:
        return error_codes.NOT_POSITIVE
    sqp.max_iterations = max_iterations
    return error_codes.OK


@kernel
def is_failure(outcome: int) -> bool:
    return outcome == INFEASIBLE or outcome == codes.INACCURATE


@entry
def _run_iteration(sqp: CompiledSQP, kind: int, factor: float, max_iterations: int) -> int:
    """Run the iteration to an outcome, for at most `max_iterations` more."""
    context, request = sqp.context, to_signed(codes.PAUSED)
    iteration.start_iteration(context, kind, min(sqp.max_iterations, sqp.iteration_count + max_iterations), factor)
    while request < codes.OPTIMAL:
        request = iteration.run_iteration(context, np.inf)
        sqp.iteration_count += int(context.report[codes.LOG_SIZE])
    return request


@kernel
def _get_progress(sqp: CompiledSQP) -> tuple[int, int, float]:
    limit = codes.ITERATION_LIMIT if sqp.iteration_count >= sqp.max_iterations else codes.CONTINUE
    return sqp.iteration_count, limit, sqp.context.report[codes.WEIGHTED_VIOLATION]


@entry
def run_first_attempt(sqp: CompiledSQP, kind: int, factor: float) -> int:
    """Solve from the point in the table or, if the model is undefined there, from a nearby one."""
    start = sqp.arrays[2][-1]
    x, sqp.iteration_count = sqp.context.state.table[POINT][: start.size], 0
    copy_vector(x, start)
    outcome = _run_iteration(sqp, kind, factor, multistart.NO_LIMIT)
    if outcome == codes.UNDEFINED_START:
        outcome = multistart.run_from_nearby_start(sqp, _run_iteration, sqp.arrays, kind, factor)
    if outcome == codes.UNDEFINED_START:
        copy_vector(start, x)
    return outcome


@kernel
def minimize_objective(sqp: CompiledSQP) -> int:
    return multistart.minimize_objective(sqp, _run_iteration, sqp.arrays)


@kernel
def run_restarts(sqp: CompiledSQP, outcome: int) -> int:
    """Try other starts after a cold solve has failed with `outcome`, and return the final outcome."""
    if sqp.context.report[codes.BEST_VIOLATION] > 0.0:
        return multistart.run_multistart(sqp, _run_iteration, _get_progress, sqp.arrays, outcome)
    return multistart.run_from_interior_start(sqp, _run_iteration, sqp.arrays)
