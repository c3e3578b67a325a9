"""The compiled products and linear solves of one training problem, on its segment of a batch's vectors."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import entry
from flexqp._jit.record import Record, is_null
from flexqp.data.csr import Matrix, add_transposed_product, multiply_vector
from flexqp.data.vectors import fill_vector
from flexqp.kkt import system as kkt
from flexqp.kkt.selection import KIND_CG, create_system
from flexqp.kkt.system import KKTSystem
from flexqp.qp.driver import Driver
from flexqp.qp.training_access import release_kkt_system

# Relative to the right-hand side. A round solves for a correction, so this does not limit the accuracy of its iterate.
_CG_RELATIVE_TOLERANCE = 1e-6


class HostSystem(Record):
    P: Matrix
    C: Matrix
    offset: int  # Of the problem's first row in the batch.
    system: KKTSystem
    diagonal: Vector  # The magnitudes at the last factorisation.
    is_factorized: bool
    cg_system: KKTSystem  # Created by the first `count_iterations`.


@entry
def create_host_system(driver: Driver, offset: int) -> HostSystem:
    host = HostSystem()
    host.P, host.C, host.system = release_kkt_system(driver)
    host.offset, host.diagonal = offset, np.zeros(host.P.rows + host.C.rows)
    return host


@entry
def multiply_kkt(host: HostSystem, vector: Vector, out: Vector) -> None:
    """Write [P C'; C 0] times the problem's segment of `vector` to that of `out`."""
    n, x, result = host.P.rows, vector[host.offset :], out[host.offset :]
    multiply_vector(host.P, x, result)
    multiply_vector(host.C, x, result[n:])
    add_transposed_product(host.C, x[n:], result)


@entry
def solve_kkt(host: HostSystem, diagonal: Vector, vector: Vector) -> None:
    """Solve with [P C'; C 0] + diag(diagonal) in place, and give NaN if the factorisation fails."""
    n, begin, end = host.P.rows, host.offset, host.offset + host.diagonal.size
    new_diagonal, rhs, has_changed, rhs_squares = diagonal[begin:end], vector[begin:end], False, 0.0
    for i in unsigned_range(0, rhs.size):
        has_changed |= abs(new_diagonal[i]) != host.diagonal[i]
        host.diagonal[i] = abs(new_diagonal[i])
        rhs_squares += rhs[i] ** 2
    if has_changed:
        host.is_factorized = kkt.factorize(host.system, host.diagonal[:n], host.diagonal[n:])
    if host.is_factorized:
        kkt.set_residual_tolerance(host.system, _CG_RELATIVE_TOLERANCE * np.sqrt(rhs_squares))
        kkt.solve_system(host.system, rhs)
    else:
        fill_vector(rhs, np.float64(np.nan))


@entry
def count_iterations(host: HostSystem, diagonal_magnitudes: Vector, vector: Vector) -> None:
    """Overwrite the problem's right-hand side in `vector` with the CG iteration count to a residual norm of one."""
    if is_null(host.cg_system):
        host.cg_system, _ = create_system(host.P, host.C, KIND_CG, 0)
        kkt.reload_values(host.cg_system)
    system, n, begin, end = host.cg_system, host.P.rows, host.offset, host.offset + host.diagonal.size
    system.iterations = 0
    if kkt.factorize(system, diagonal_magnitudes[begin : begin + n], diagonal_magnitudes[begin + n : end]):
        kkt.set_residual_tolerance(system, np.float64(1.0))
        kkt.solve_system(system, vector[begin:end])
    fill_vector(vector[begin:end], np.float64(system.iterations))
