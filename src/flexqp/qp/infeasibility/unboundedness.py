"""The linear program whose solution is a ray along which the objective falls without bound."""

import numpy as np

from flexqp._jit.arrays import to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.csr import create_empty_matrix, create_matrix
from flexqp.data.standard_form import StandardForm, copy_standard_form
from flexqp.data.vectors import compute_infinity_norm, create_filled


@kernel
def _count_row_nonzeros(problem: StandardForm, row: int) -> int:
    count = 0
    for k in unsigned_range(problem.P.start[row], problem.P.start[row + 1]):
        count += problem.P.value[k] != 0.0
    return count


@entry
def create_ray_problem(problem: StandardForm) -> tuple[StandardForm, bool]:
    """Return min q'd over the recession cone of `problem`, with Pd = 0 and |d| <= 1, and whether q'd can be negative.

    The rows of P follow those of C. A soft row keeps its penalty.
    """
    P, C, n, row_count = problem.P, problem.C, problem.q.size, problem.lower.size
    ray_problem, has_descent_direction = copy_standard_form(problem), False
    lower, upper = create_filled(row_count + n, -np.inf), create_filled(row_count + n, np.inf)
    penalty, q = create_filled(row_count + n, np.inf), np.empty(n)
    for i in range(row_count):
        limit = 1.0 if i < n else np.inf
        lower[i] = 0.0 if problem.lower[i] > -np.inf else -limit
        upper[i] = 0.0 if problem.upper[i] < np.inf else limit
        penalty[i] = problem.penalty[i]
    start, column = np.empty(C.rows + n + 1, np.uint32), np.empty(C.value.size + P.value.size, np.uint32)
    value, hessian_row_count, count = np.empty(column.size), 0, 0
    for j in range(n):
        if _count_row_nonzeros(problem, j) == 1:  # Its own curvature fixes this variable.
            lower[j] = upper[j] = 0.0
        q[j] = problem.q[j] if lower[j] < upper[j] else 0.0
        has_descent_direction |= q[j] * lower[j] < 0.0 or q[j] * upper[j] < 0.0
    start[0] = 0
    for i in range(C.rows + n):
        M, row = (C, i) if i < C.rows else (P, i - C.rows)
        first = count
        for k in unsigned_range(M.start[row], M.start[row + 1]):
            if M.value[k] != 0.0 and lower[M.column[k]] < upper[M.column[k]]:
                column[count], value[count] = M.column[k], M.value[k]
                count += 1
        if i < C.rows:
            start[i + 1] = count
        elif count > first:
            lower[row_count + hessian_row_count] = upper[row_count + hessian_row_count] = 0.0
            hessian_row_count += 1
            start[C.rows + hessian_row_count] = count
    cost_norm, size = max(compute_infinity_norm(q), np.finfo(np.float64).tiny), row_count + hessian_row_count
    for i in range(size):
        penalty[i] /= cost_norm
        if i < n:
            q[i] /= cost_norm
    ray_problem.P = create_empty_matrix(to_signed(n))
    ray_problem.C = create_matrix(n, start[: C.rows + hessian_row_count + 1], column[:count], value[:count])
    ray_problem.q, ray_problem.lower, ray_problem.upper = q, lower[:size], upper[:size]
    ray_problem.penalty, ray_problem.priority = penalty[:size], create_filled(size, np.float64(1.0))
    return ray_problem, has_descent_direction
