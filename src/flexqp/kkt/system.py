"""The KKT system that every method solves, and the interface of its back ends.

    K = [ P + diag(shift)   C'                 ]
        [ C                 -diag(inverse_rho) ]      with inverse_rho > 0

A back end keeps references to P and C. It is called through addresses, so its callers compile once for all back ends.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_signed
from flexqp._jit.calls import call_at
from flexqp._jit.decorators import formula, kernel
from flexqp._jit.native_clock import read_clock
from flexqp._jit.record import Record
from flexqp.kkt.deadline import MIN_TIMED_WORK

IGNORED_ROW_REGULARIZATION = 1e30  # The `inverse_rho` of a row that must not affect the solution.
MAX_CG_ITERATIONS = 2000  # For one solve.

CONDENSED, SIMPLICIAL, SUPERNODAL, CG = range(4)  # The values of `KKTSystem.back_end`.


class KKTSystem(Record):
    back_end: int
    entry_count: int  # The stored entries of the factor.
    state: Record
    reload_address: int
    factor_address: int
    solve_address: int
    factor_work: float  # Estimated nanoseconds, from the pattern alone: no decision may read the clock.
    solve_work: float  # For conjugate gradients, the work of the last solve.
    iteration_work: float  # This and the following fields are zero or empty for a direct back end.
    iterations: int
    residual_tolerance: Vector

    # If CG replaces a factor because of its work, `factorize` calls `reselect_address` once CG has become slower.
    reselect_address: int
    cg_work: float  # Since the last factorisation. Infinite if a solve did not converge.
    min_direct_work: float  # A lower bound on the `factor_work` of a direct back end.
    max_entries: int


@kernel
def reload_values(system: KKTSystem) -> None:
    """Reload the values of P and C after an in-place change. Required before the first `factorize`."""
    call_at(system.reload_address, (system.state,))


@kernel
def factorize(system: KKTSystem, shift: Vector, inverse_rho: Vector) -> bool:
    """Factorise K. Return True if P + diag(shift) + C' diag(1 / inverse_rho) C is positive definite.

    A zero or non-finite pivot gives False. P may be indefinite: the result then tests convexity on the null space of
    the rows with a small `inverse_rho`.
    """
    return factorize_within(system, shift, inverse_rho, to_signed(0), to_signed(0))[0] > 0


@formula
def factorize_within(
    system: KKTSystem, shift: Vector, inverse_rho: Vector, clock_address: int, timeout: int
) -> tuple[int, int]:
    """Like `factorize`, but abandon a long factorisation after `timeout` nanoseconds, unless `clock_address` is 0.

    Returns:
        1 or 0 for the result of `factorize`, or `TIMED_OUT`; and what remains of `timeout`.
    """
    if system.reselect_address and system.cg_work > system.min_direct_work:
        call_at(system.reselect_address, (system, system.state))
    system.cg_work = 0.0
    is_timed = clock_address != 0 and system.factor_work > MIN_TIMED_WORK
    deadline = (clock_address if is_timed else 0), (read_clock(clock_address) + timeout if is_timed else 0)
    outcome = call_at(system.factor_address, (system.state, shift, inverse_rho, deadline))
    return outcome, deadline[1] - read_clock(clock_address) if is_timed else timeout


@kernel
def solve_system(system: KKTSystem, vector: Vector) -> None:
    """Overwrite `vector[:n + m]` with the solution of K x = `vector[:n + m]`."""
    iterations = call_at(system.solve_address, (system.state, vector))
    if iterations:
        system.iterations = system.iterations + iterations
        system.solve_work = iterations * system.iteration_work
        system.cg_work += system.solve_work if iterations <= MAX_CG_ITERATIONS else np.inf


@kernel
def set_residual_tolerance(system: KKTSystem, residual: float) -> None:
    """Allow the next iterative solve to stop at a residual 2-norm of `residual`. A direct back end ignores this."""
    if system.residual_tolerance.size:
        system.residual_tolerance[0] = residual
