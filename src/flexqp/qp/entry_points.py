"""The compiled calls of `solve_qp` and `Solver`. Each does all the work of one Python call."""

import numpy as np

from flexqp._jit.arguments import ArrayArgument, ArrayResult, copy_to_python
from flexqp._jit.arrays import to_bool
from flexqp._jit.calls import get_address
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.native_clock import read_nanoseconds
from flexqp._jit.record import Record
from flexqp.data.array_input import Arguments, create_problem_from_blocks, create_updated_problem, overwrite_problem
from flexqp.data.conversion import Block
from flexqp.data.standard_form import StandardForm
from flexqp.qp.driver import (
    LOADED,
    Driver,
    create_driver,
    get_problem,
    load_new_problem,
    load_problem,
    run_driver,
    write_output,
)
from flexqp.qp.options import SolverOptions

NOT_HANDLED = -3  # The arguments need conversion, or are invalid. It differs from the negative status codes.
_MAX_TIMEOUT_SECONDS = 1e9  # Its nanoseconds fit in 64 bits.


class ArraySolver(Record):
    """A driver with a problem of its own, both of which `solve_arrays` reuses."""

    driver: Driver
    problem: StandardForm


@entry
def create_array_solver(options: SolverOptions) -> ArraySolver:
    solver = ArraySolver()
    solver.driver, solver.problem = create_driver(options), StandardForm()
    return solver


@entry
def get_driver(solver: ArraySolver) -> Driver:
    return solver.driver


@entry
def set_factorization_timeout(driver: Driver, seconds: float) -> None:
    """End the next run of `driver` with the status `time_limit` if its long factorisations exceed `seconds`."""
    driver.context.clock_address = get_address(read_nanoseconds)
    driver.context.factorization_timeout = int(1e9 * min(seconds, _MAX_TIMEOUT_SECONDS))


@kernel
def _run_and_copy(driver: Driver, starts_solve: bool, work_limit: float) -> ArrayResult:
    status = run_driver(driver, starts_solve, work_limit)
    return copy_to_python(driver.output, write_output(driver) if status >= 0 else status)


@entry
def solve_loaded(driver: Driver, starts_solve: bool, work_limit: float) -> ArrayResult:
    """Call `run_driver`. Return the array of `solution_layout`, or a negative status code."""
    return _run_and_copy(driver, starts_solve, work_limit)


@kernel
def _solve_new_problem(driver: Driver, problem: StandardForm, is_valid: bool, work_limit: float) -> ArrayResult:
    if is_valid and load_new_problem(driver, problem) == LOADED:
        return _run_and_copy(driver, to_bool(True), work_limit)
    return copy_to_python(driver.output, np.int64(NOT_HANDLED))


@kernel
def _solve_arrays(solver: ArraySolver, arguments: Arguments, work_limit: float) -> ArrayResult:
    return _solve_new_problem(solver.driver, solver.problem, overwrite_problem(arguments, solver.problem), work_limit)


@entry
def solve_arrays(
    solver: ArraySolver,
    work_limit: float,
    P: ArrayArgument,
    q: ArrayArgument,
    G: ArrayArgument,
    h: ArrayArgument,
    A: ArrayArgument,
    b: ArrayArgument,
    lb: ArrayArgument,
    ub: ArrayArgument,
    h_lower: ArrayArgument,
) -> ArrayResult:
    """Validate, load and solve a problem. Return what `solve_loaded` does, or `NOT_HANDLED`."""
    return _solve_arrays(solver, (P, q, G, h, A, b, lb, ub, h_lower), work_limit)


@entry
def solve_blocks(
    solver: ArraySolver,
    work_limit: float,
    P: Block,
    q: ArrayArgument,
    G: Block,
    h: ArrayArgument,
    A: Block,
    b: ArrayArgument,
    lb: ArrayArgument,
    ub: ArrayArgument,
    h_lower: ArrayArgument,
    absent: ArrayArgument,
) -> ArrayResult:
    """Like `solve_arrays`, for matrices of any layout. `absent` must be None."""
    problem, is_valid = create_problem_from_blocks((P, A, G), (absent, q, absent, h, absent, b, lb, ub, h_lower))
    return _solve_new_problem(solver.driver, problem, is_valid, work_limit)


@entry
def update_arrays(
    driver: Driver,
    P: ArrayArgument,
    q: ArrayArgument,
    G: ArrayArgument,
    h: ArrayArgument,
    A: ArrayArgument,
    b: ArrayArgument,
    lb: ArrayArgument,
    ub: ArrayArgument,
    h_lower: ArrayArgument,
) -> bool:
    """Replace the arguments that are not None. Return False, and change nothing, if that needs `Problem.replace`."""
    problem, is_valid = create_updated_problem((P, q, G, h, A, b, lb, ub, h_lower), get_problem(driver))
    return is_valid and load_problem(driver, problem) == LOADED
