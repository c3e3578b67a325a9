"""The matrix-free back end: Jacobi-preconditioned conjugate gradients on one of the two Schur complements of K.

A variable is eliminated if that causes no fill-in. D (`inverse_diagonal`) is 1 / (P_jj + shift_j) for an eliminated
variable and zero otherwise. With t = C D r1 - r2 and effective_rho = 1 / (inverse_rho + C² D):

    for the multipliers:   (inverse_rho + C D C') y = t
    for the variables:     (P + shift + C' effective_rho C) x = r1 - C' effective_rho t

The first form requires a diagonal P, and eliminates every variable. The second eliminates the singleton columns, which
have at most one entry in C and none off the diagonal of P. Both cancel most of the ill-conditioning that a wide range
of rho causes.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record, erase_type
from flexqp.data.csr import Matrix, add_transposed_product, multiply_vector
from flexqp.kkt.deadline import Deadline
from flexqp.kkt.system import CG, MAX_CG_ITERATIONS, KKTSystem

MIN_RELATIVE_RESIDUAL = 1e-13  # Relative to the norm of the right-hand side.
MIN_RESIDUAL_REDUCTION = 0.1  # Each solve reduces its initial residual by this factor, at any tolerance.
CONVEXITY_TOLERANCE = 5e-6  # Negative curvature below this fraction of P's diagonal is accepted.


class CGSystem(Record):
    P: Matrix
    C: Matrix
    solves_for_multipliers: bool
    is_convex: bool  # Whether P is positive semidefinite.
    tolerance: Vector  # Shared with the `KKTSystem`.
    is_eliminated: Vector  # One or zero. This and the next four fields have one entry per variable.
    P_diagonal: Vector
    shift: Vector
    inverse_diagonal: Vector
    variable_scratch: Vector
    inverse_rho: Vector  # This and the next three fields have one entry per row.
    effective_rho: Vector
    row_scratch: Vector
    t: Vector
    preconditioner: Vector  # This and the remaining fields have one entry per unknown of the Schur complement.
    solution: Vector
    solution_product: Vector  # The Schur complement times `solution`.
    rhs: Vector
    residual: Vector
    direction: Vector
    product: Vector


@kernel
def estimate_iteration_work(P: Matrix, C: Matrix) -> float:
    return 100.0 + 0.5 * (P.value.size + 2 * C.value.size) + 4.0 * (P.rows + C.rows)


@entry
def analyze_pattern(P: Matrix, C: Matrix) -> KKTSystem:
    """Select the Schur complement, allocate the vectors, and estimate the work per iteration."""
    S, system, n, m = CGSystem(), KKTSystem(), P.rows, C.rows
    S.P, S.C, S.is_eliminated = P, C, np.zeros(n)
    for k in unsigned_range(0, C.column.size):
        S.is_eliminated[C.column[k]] += 1.0
    diagonal, remaining_count = True, 0
    for j in range(n):
        entries = P.start[j + 1] - P.start[j]
        is_diagonal = entries == 0 or entries == 1 and P.column[P.start[j]] == j
        S.is_eliminated[j] = is_diagonal and S.is_eliminated[j] <= 1.0
        diagonal = diagonal and is_diagonal
        remaining_count = remaining_count + (S.is_eliminated[j] == 0.0)
    S.solves_for_multipliers = diagonal and m < remaining_count
    for j in range(n * S.solves_for_multipliers):
        S.is_eliminated[j] = 1.0
    size = m if S.solves_for_multipliers else n
    S.P_diagonal = np.zeros(n)
    S.shift = np.zeros(n)
    S.inverse_diagonal = np.zeros(n)
    S.variable_scratch = np.zeros(n)
    S.inverse_rho = np.zeros(m)
    S.effective_rho = np.zeros(m)
    S.row_scratch = np.zeros(m)
    S.t = np.zeros(m)
    S.preconditioner = np.zeros(size)
    S.solution = np.zeros(size)
    S.solution_product = np.zeros(size)
    S.rhs = np.zeros(size)
    S.residual = np.zeros(size)
    S.direction = np.zeros(size)
    S.product = np.zeros(size)
    system.back_end = CG
    system.state = erase_type(S)
    system.residual_tolerance = np.zeros(1)
    S.tolerance = system.residual_tolerance
    system.iteration_work = estimate_iteration_work(P, C)
    system.factor_work = 2.0 * system.iteration_work
    system.solve_work = 20.0 * system.iteration_work
    return system


@kernel
def _fill_vector(vector: Vector, value: float) -> None:
    for k in unsigned_range(0, vector.size):
        vector[k] = value


@kernel
def _multiply_schur_complement(S: CGSystem, v: Vector, out: Vector) -> None:
    """Write the product of the Schur complement and `v` to `out`."""
    variable_scratch = S.variable_scratch
    row_scratch = S.row_scratch
    inverse_diagonal = S.inverse_diagonal
    effective_rho = S.effective_rho
    if S.solves_for_multipliers:
        _fill_vector(variable_scratch, np.float64(0.0))
        add_transposed_product(S.C, v, variable_scratch)
        for j in unsigned_range(0, inverse_diagonal.size):
            variable_scratch[j] *= inverse_diagonal[j]
        multiply_vector(S.C, variable_scratch, out)
        for i in unsigned_range(0, v.size):
            out[i] += S.inverse_rho[i] * v[i]
        return
    multiply_vector(S.P, v, out)
    multiply_vector(S.C, v, row_scratch)
    for i in unsigned_range(0, row_scratch.size):
        row_scratch[i] *= effective_rho[i]
    add_transposed_product(S.C, row_scratch, out)
    shift, is_eliminated = S.shift, S.is_eliminated
    for j in unsigned_range(0, v.size):
        out[j] = (out[j] + shift[j] * v[j]) * (1.0 - is_eliminated[j])


@kernel
def _run_conjugate_gradients(S: CGSystem, tolerance: float) -> int:
    """Solve for `S.rhs`, starting from the multiple of the previous solution with the least energy-norm error.

    Returns the iteration count, negated if a direction had non-positive curvature.
    """
    x = S.solution
    solution_product = S.solution_product
    b = S.rhs
    r = S.residual
    p = S.direction
    product = S.product
    preconditioner = S.preconditioner
    x_dot_b = energy = rhs_norm_squared = residual_norm_squared = r_dot_z = 0.0
    for k in unsigned_range(0, b.size):
        x_dot_b += x[k] * b[k]
        energy += x[k] * solution_product[k]
        rhs_norm_squared += b[k] * b[k]
    initial_scale = x_dot_b / energy if 0.0 < energy < np.inf else 0.0
    for k in unsigned_range(0, b.size):
        x[k], r[k] = (
            (initial_scale * x[k], b[k] - initial_scale * solution_product[k]) if initial_scale != 0.0 else (0.0, b[k])
        )
        p[k] = preconditioner[k] * r[k]
        residual_norm_squared += r[k] * r[k]
        r_dot_z += r[k] * p[k]
    threshold = max(
        min(tolerance**2, MIN_RESIDUAL_REDUCTION**2 * residual_norm_squared),
        MIN_RELATIVE_RESIDUAL**2 * rhs_norm_squared,
    )
    iteration_count = 0
    while residual_norm_squared > threshold and 0 <= iteration_count < MAX_CG_ITERATIONS:
        _multiply_schur_complement(S, p, product)
        curvature = 0.0
        previous_r_dot_z = r_dot_z
        iteration_count = iteration_count + 1
        for k in unsigned_range(0, b.size):
            curvature += p[k] * product[k]
        if not curvature > 0.0:
            iteration_count = -iteration_count
            continue
        step_length = previous_r_dot_z / curvature
        residual_norm_squared = 0.0
        r_dot_z = 0.0
        for k in unsigned_range(0, b.size):
            x[k], r[k] = x[k] + step_length * p[k], r[k] - step_length * product[k]
            residual_norm_squared += r[k] * r[k]
            r_dot_z += r[k] * r[k] * preconditioner[k]
        beta = r_dot_z / previous_r_dot_z
        for k in unsigned_range(0, b.size):
            p[k] = preconditioner[k] * r[k] + beta * p[k]
    for k in unsigned_range(0, b.size):
        solution_product[k] = b[k] - r[k]
    return iteration_count


@kernel
def _is_positive_definite(S: CGSystem) -> bool:
    """Solve for a pseudo-random right-hand side: CG cannot converge on it without detecting negative curvature."""
    for j in unsigned_range(0, S.rhs.size):
        S.rhs[j] = (
            np.sin(0.7 * np.float64(j + 1) ** 2) / np.sqrt(S.preconditioner[j]) if S.preconditioner[j] > 0.0 else 0.0
        )
        S.solution[j] = 0.0
    is_positive = _run_conjugate_gradients(S, np.float64(0.0)) >= 0
    _fill_vector(S.solution, np.float64(0.0))
    return is_positive


@entry
def reload_values(S: CGSystem) -> int:
    """Read the diagonal of P, and test whether P is positive semidefinite."""
    P, is_dominant, has_valid_diagonal = S.P, True, True
    for j in unsigned_range(0, P.rows):
        diagonal = magnitude = 0.0
        for k in unsigned_range(P.start[j], P.start[j + to_unsigned(1)]):
            diagonal = diagonal + P.value[k] * (P.column[k] == j)
            magnitude = magnitude + abs(P.value[k])
        S.P_diagonal[j] = diagonal
        is_dominant = is_dominant and magnitude <= 2.0 * diagonal
        has_valid_diagonal = has_valid_diagonal and (diagonal > 0.0 or magnitude == 0.0)
    S.is_convex = is_dominant
    if has_valid_diagonal and not is_dominant:
        _fill_vector(S.effective_rho, np.float64(0.0))
        for j in unsigned_range(0, P.rows):
            S.shift[j] = CONVEXITY_TOLERANCE * S.P_diagonal[j]
            S.preconditioner[j] = (1.0 - S.is_eliminated[j]) / S.P_diagonal[j] if S.P_diagonal[j] > 0.0 else 0.0
        S.is_convex = _is_positive_definite(S)
    return 0


@entry
def factorize(S: CGSystem, shift: Vector, inverse_rho: Vector, deadline: Deadline) -> int:
    """Compute the preconditioner. Return 1 if the Schur complement and the eliminated block are positive definite."""
    start = S.C.start
    column = S.C.column
    value = S.C.value
    inverse_diagonal = S.inverse_diagonal
    diagonal = S.variable_scratch
    is_positive = True
    for j in unsigned_range(0, inverse_diagonal.size):
        S.shift[j], diagonal[j] = shift[j], S.P_diagonal[j] + shift[j]
        inverse_diagonal[j] = 1.0 / diagonal[j] if S.is_eliminated[j] else 0.0
        is_positive &= diagonal[j] > 0.0 or not S.is_eliminated[j]
    for i in unsigned_range(0, S.C.rows):
        schur_diagonal = S.inverse_rho[i] = inverse_rho[i]
        for k in unsigned_range(start[i], start[i + to_unsigned(1)]):
            schur_diagonal += value[k] ** 2 * inverse_diagonal[column[k]]
        S.effective_rho[i] = effective_rho = 1.0 / schur_diagonal
        if S.solves_for_multipliers:
            S.preconditioner[i] = effective_rho
        else:
            for k in unsigned_range(start[i], start[i + to_unsigned(1)]):
                diagonal[column[k]] += effective_rho * value[k] ** 2
    for j in unsigned_range(0, 0 if S.solves_for_multipliers else inverse_diagonal.size):
        S.preconditioner[j] = (1.0 - S.is_eliminated[j]) / diagonal[j]
        is_positive &= 0.0 < diagonal[j] < np.inf
    _fill_vector(S.solution, np.float64(0.0))
    return int(is_positive and (S.solves_for_multipliers or S.is_convex or _is_positive_definite(S)))


@entry
def solve_system(S: CGSystem, vector: Vector) -> int:
    n = S.P.rows
    m = S.C.rows
    inverse_diagonal = S.inverse_diagonal
    t = S.t
    variable_scratch = S.variable_scratch
    rhs = S.rhs
    solution = S.solution
    x, y = vector[:n], vector[n : n + m]
    for j in unsigned_range(0, n):
        variable_scratch[j] = inverse_diagonal[j] * x[j]
    multiply_vector(S.C, variable_scratch, t)
    for i in unsigned_range(0, m):
        t[i] -= y[i]
        y[i] = -t[i] * S.effective_rho[i]
    for k in unsigned_range(0, rhs.size):
        rhs[k] = t[k] if S.solves_for_multipliers else x[k]
    if not S.solves_for_multipliers:
        add_transposed_product(S.C, y, rhs)
        for j in unsigned_range(0, n):
            rhs[j] *= 1.0 - S.is_eliminated[j]
    iteration_count, S.tolerance[0] = _run_conjugate_gradients(S, S.tolerance[0]), 0.0
    if not S.solves_for_multipliers:
        multiply_vector(S.C, solution, y)
    for i in unsigned_range(0, m):
        y[i] = solution[i] if S.solves_for_multipliers else (y[i] + t[i]) * S.effective_rho[i]
    _fill_vector(variable_scratch, np.float64(0.0))
    add_transposed_product(S.C, y, variable_scratch)
    for j in unsigned_range(0, n):
        x[j] = inverse_diagonal[j] * (x[j] - variable_scratch[j]) if S.is_eliminated[j] else solution[j]
    return abs(iteration_count) + 1  # The products before and after the loop cost about one iteration.
