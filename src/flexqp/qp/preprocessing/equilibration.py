"""Equilibration: the choice of units in which rows, columns, x and y all have a magnitude of about one."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import approximate_log2, clip
from flexqp.data.csr import Matrix, add_transposed_product, get_diagonal_entry, multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.qp.preprocessing.log_least_squares import fit_log_scales
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem

# The scaling modes.
SCALING_AUTOMATIC = 0  # Start from the user's units, or from a log least-squares fit if they are far from balanced.
SCALING_ALTERNATE = 1  # Use whichever of those two starts the last scaling did not use.
SCALING_STEP = 2  # The variables are a step from a point, so small entries say nothing about the units.
SCALING_NEXT_STEP = 3  # The same for a nearby point: the columns keep their scales, and only the rows are normalised.


class EquilibrationOptions(NamedTuple):
    max_passes: int = 3
    max_step_passes: int = 12  # `SCALING_STEP` has no log fit to remove a large imbalance.
    balanced_norm_ratio: float = 16.0  # Stop once the column norms are within this ratio,
    acceptable_norm_ratio: float = 1e3  # or within this one after `max_passes`.
    max_column_update: float = 64.0  # The limit on the change of a squared column scale in one pass.
    max_log2_spread: float = 6.0  # Past this distance from the typical scale, the user's units are a poor start.
    spread_sample_size: float = 1024.0  # More values than this are expected to have wider extremes.
    min_squared_norm: float = 1e-290  # Smaller norms count as zero, so that reciprocals do not overflow.
    min_primal_scale: float = 1e-2  # The magnitude of x in the user's units, if the bounds are only noise about zero.
    noise_level: float = 1e-12
    max_primal_dual_ratio: float = 1e3  # If an update moves |y| / |x| past this, the matrices are scaled again.


OPTIONS = EquilibrationOptions()


@kernel
def _compute_log2_spread(values: Vector) -> tuple[float, float]:
    """Return the log2 distances from the geometric mean of the nonzero magnitudes to the largest and the smallest."""
    total, count, minimum, maximum = 0.0, 0.0, np.inf, -np.inf
    for j in unsigned_range(0, values.size):
        if values[j] != 0.0:
            exponent = np.float64(approximate_log2(abs(values[j])))
            total, count = total + exponent, count + 1.0
            minimum, maximum = min(minimum, exponent), max(maximum, exponent)
    if count == 0.0:
        return 0.0, 0.0
    allowance = approximate_log2(max(count / OPTIONS.spread_sample_size, 1.0))
    return maximum - total / count - allowance, total / count - minimum - allowance


@kernel
def _equilibrate(problem: StandardForm, scaled: ScaledProblem, max_passes: int, checks_dynamic_range: bool) -> bool:
    """Set `row_scale` and `cost_scale` so that rows have unit 2-norm, and columns, with P's diagonal, equal norms.

    This is Sinkhorn's iteration on the squared entries, which `scaled.C` holds meanwhile. It starts from the logarithms
    in `scaled.scratch` if `uses_log_least_squares` is set, and otherwise from the user's units. With
    `checks_dynamic_range`, it returns False if those units are far from balanced. With `max_passes` zero, the columns
    keep their scales.
    """
    n, row_scale, diagonal = scaled.n, scaled.row_scale, scaled.hessian_diagonal
    squared_entries, entries = scaled.C.value, problem.C.value
    squared_column_scale, squared_row_scale = scaled.scratch[:n], scaled.scratch[n : scaled.row_count]
    column_norms = scaled.scratch[scaled.row_count :]
    max_spread = OPTIONS.max_log2_spread
    if checks_dynamic_range and (
        max(_compute_log2_spread(diagonal)) > 2 * max_spread or _compute_log2_spread(problem.q)[0] > max_spread
    ):
        return False
    for k in unsigned_range(0, entries.size):
        squared_entries[k] = entries[k] * entries[k]
    for j in unsigned_range(0, n if max_passes else 0):
        squared_column_scale[j] = np.exp(2.0 * squared_column_scale[j]) if scaled.uses_log_least_squares else 1.0
    for j in unsigned_range(0, 0 if max_passes else n):
        squared_column_scale[j] = 1.0 / row_scale[j] ** 2
    cost_scale, norm_ratio, curved_count = 1.0, np.inf, 0.0
    for pass_index in range(max_passes + 1):
        checks_this_pass = checks_dynamic_range and pass_index == 0
        multiply_vector(scaled.C, squared_column_scale, squared_row_scale)
        # A row's norm also grows with its length, so rows get two more binary orders of magnitude than columns.
        if checks_this_pass and max(_compute_log2_spread(squared_row_scale)) > 2 * (max_spread + 2):
            return False
        for i in unsigned_range(0, squared_row_scale.size):
            squared_norm = squared_row_scale[i]
            squared_row_scale[i] = 1.0 / squared_norm if squared_norm > OPTIONS.min_squared_norm else 0.0
        trace, curved_count = 0.0, 0.0
        for j in unsigned_range(0, n):
            trace += diagonal[j] * squared_column_scale[j]
            curved_count += diagonal[j] > 0.0
        cost_scale = curved_count / trace if trace > OPTIONS.min_squared_norm else 1.0
        max_ratio = OPTIONS.acceptable_norm_ratio if pass_index >= OPTIONS.max_passes else OPTIONS.balanced_norm_ratio
        if norm_ratio < max_ratio or pass_index == max_passes:
            break
        for j in unsigned_range(0, n):
            column_norms[j] = 0.0
        add_transposed_product(scaled.C, squared_row_scale, column_norms)
        if checks_this_pass and max(_compute_log2_spread(column_norms)) > 2 * max_spread:
            return False
        target_norm, min_norm, max_norm = (squared_row_scale.size + curved_count) / n, np.inf, 0.0
        for j in unsigned_range(0, n):
            norm = (column_norms[j] + cost_scale * diagonal[j]) * squared_column_scale[j]
            if norm > 0.0:
                min_norm, max_norm = min(min_norm, norm), max(max_norm, norm)
                update = clip(target_norm / norm, 1.0 / OPTIONS.max_column_update, OPTIONS.max_column_update)
                squared_column_scale[j] *= update
        norm_ratio = max_norm / min_norm
    for i in unsigned_range(0, scaled.row_count):
        row_scale[i] = np.sqrt(scaled.scratch[i])
        scaled.is_zero_row[i] = scaled.scratch[i] == 0.0
    for j in unsigned_range(0, n):
        row_scale[j] = 1.0 / row_scale[j]
    scaled.cost_scale = cost_scale
    scaled.mean_curvature = 1.0 if curved_count else 0.0
    return True


@kernel
def _compute_matrix_scales(problem: StandardForm, scaled: ScaledProblem, mode: int) -> None:
    for j in range(scaled.n):
        scaled.hessian_diagonal[j] = abs(get_diagonal_entry(problem.P, j))
    max_passes = OPTIONS.max_step_passes if mode == SCALING_STEP else OPTIONS.max_passes
    max_passes *= mode != SCALING_NEXT_STEP
    scaled.uses_log_least_squares = mode == SCALING_ALTERNATE and not scaled.uses_log_least_squares
    while True:
        if scaled.uses_log_least_squares:
            fit_log_scales(problem, scaled)
        if _equilibrate(problem, scaled, max_passes, mode == SCALING_AUTOMATIC and not scaled.uses_log_least_squares):
            return
        scaled.uses_log_least_squares = True


@kernel
def _estimate_bound_distance(problem: StandardForm, scaled: ScaledProblem, step_length: float, cap: float) -> float:
    """Return the root mean square of the nonzero finite bounds, or infinity if there are none.

    Each is limited to `step_length`, and to the larger of `cap` and the smallest bound, so loose bounds do not count.
    """
    lower, upper, row_scale, is_zero_row = problem.lower, problem.upper, scaled.row_scale, scaled.is_zero_row
    min_bound, squared_sum, count = np.inf, 0.0, 0.0
    for i in unsigned_range(0, scaled.row_count):
        for bound in (lower[i], upper[i]):
            min_bound = min(min_bound, row_scale[i] * abs(bound) if bound != 0.0 and not is_zero_row[i] else np.inf)
    if min_bound == np.inf:
        return np.inf
    cap = min(step_length, max(cap, min_bound))
    for i in unsigned_range(0, scaled.row_count):
        for bound in (lower[i], upper[i]):
            if 0.0 < abs(bound) < np.inf and not is_zero_row[i]:
                squared_sum += min(row_scale[i] * abs(bound), cap) ** 2
                count += 1.0
    return np.sqrt(squared_sum / count)


@kernel
def _estimate_solution_norms(problem: StandardForm, scaled: ScaledProblem, step_bound: float) -> tuple[float, float]:
    """Estimate the magnitudes of x^ and y^ for a `primal_scale` of one."""
    lower, upper, q, row_scale, n = problem.lower, problem.upper, problem.q, scaled.row_scale, scaled.n
    gradient_norm, gradient_count, log2_unit = 0.0, 0.0, 0.0
    for j in unsigned_range(0, n):
        gradient_norm += (q[j] / row_scale[j]) ** 2
        gradient_count += q[j] != 0.0
        log2_unit += approximate_log2(row_scale[j])
    gradient_norm = scaled.cost_scale * np.sqrt(gradient_norm / max(gradient_count, 1.0))
    user_unit = 2.0 ** (log2_unit / n)
    violation_norm, violation_count = 0.0, 0.0  # At x = 0.
    for i in unsigned_range(0, scaled.row_count):
        violation = 0.0 if scaled.is_zero_row[i] else row_scale[i] * max(lower[i], -upper[i], 0.0)
        violation_norm += violation * violation
        violation_count += violation > 0.0
    violation_norm = np.sqrt(violation_norm / max(violation_count, 1.0))
    step_length = np.inf if gradient_norm > 0.0 else 0.0  # Of the unconstrained Newton step.
    if scaled.mean_curvature > 0.0:
        step_length = gradient_norm / scaled.mean_curvature
    if step_bound > 0.0:  # The bounds are distances from a point that lies on many of them.
        step_length = min(step_length, max(10.0 * violation_norm, user_unit * step_bound))
    elif step_length > violation_norm:
        distance = _estimate_bound_distance(problem, scaled, step_length, max(10.0 * violation_norm, user_unit))
        if distance < np.inf:  # Tiny bounds may be noise about zero, which leaves only the curvature to limit x.
            min_length = OPTIONS.min_primal_scale * min(step_length, user_unit) if step_length < np.inf else 0.0
            step_length = max(distance, min_length)
    primal = max(violation_norm, step_length)
    if not 0.0 < primal < np.inf:
        primal = user_unit
    elif primal <= OPTIONS.noise_level * user_unit:
        primal = OPTIONS.min_primal_scale * user_unit
    dual = max(gradient_norm, scaled.mean_curvature * primal)
    if dual == 0.0:
        min_penalty, max_penalty = np.inf, 0.0
        for i in unsigned_range(n, scaled.row_count):
            if problem.penalty[i] < np.inf and not scaled.is_zero_row[i]:
                penalty = scaled.cost_scale * problem.penalty[i] / row_scale[i]
                min_penalty, max_penalty = min(min_penalty, penalty), max(max_penalty, penalty)
        dual = max(min_penalty, max_penalty / OPTIONS.max_primal_dual_ratio) if max_penalty > 0.0 else primal
    return primal, dual


@kernel
def scale_matrix(M: Matrix, row_scale: Vector, column_scale: Vector, out: Matrix) -> None:
    """out = diag(row_scale) M diag(column_scale). `out` has the sparsity pattern of M."""
    start, run_end, column, value, scaled_value = M.start, M.run_end, M.column, M.value, out.value
    for i in unsigned_range(0, M.rows):
        first, factor = to_unsigned(start[i]), row_scale[i]
        if run_end[i] > first:
            shift = to_unsigned(column[first]) - first
            for k in unsigned_range(first, run_end[i]):
                scaled_value[k] = factor * value[k] * column_scale[k + shift]
        for k in unsigned_range(run_end[i], start[i + to_unsigned(1)]):
            scaled_value[k] = factor * value[k] * column_scale[column[k]]


@kernel
def _scale_matrices(problem: StandardForm, scaled: ScaledProblem, primal: float, dual: float) -> None:
    n, row_scale = scaled.n, scaled.row_scale
    scaled.cost_scale = scaled.cost_scale * primal / dual
    scaled.mean_curvature = scaled.mean_curvature * primal / dual
    for i in unsigned_range(n, scaled.row_count):
        row_scale[i] += scaled.is_zero_row[i] * primal
    column_scale, hessian_row_scale = scaled.scratch[:n], scaled.scratch[scaled.row_count :]
    for j in unsigned_range(0, n):
        column_scale[j] = 1.0 / row_scale[j]
        hessian_row_scale[j] = scaled.cost_scale * column_scale[j]
        scaled.hessian_diagonal[j] *= hessian_row_scale[j] * column_scale[j]
    scale_matrix(problem.P, hessian_row_scale, column_scale, scaled.P)
    scale_matrix(problem.C, row_scale[n:], column_scale, scaled.C)


@kernel
def _scale_vectors(problem: StandardForm, scaled: ScaledProblem) -> None:
    lower, upper, penalty, q, row_scale = scaled.lower, scaled.upper, scaled.penalty, scaled.q, scaled.row_scale
    user_lower, user_upper, user_penalty, user_q = problem.lower, problem.upper, problem.penalty, problem.q
    primal_factor, dual_factor = 1.0 / scaled.primal_scale, scaled.cost_scale / scaled.primal_scale
    for i in unsigned_range(0, scaled.row_count):
        factor = row_scale[i] * primal_factor
        lower[i], upper[i] = factor * user_lower[i], factor * user_upper[i]
    for i in unsigned_range(0, scaled.row_count):
        penalty[i] = dual_factor * user_penalty[i] / row_scale[i]
    for j in unsigned_range(0, scaled.n):
        q[j] = dual_factor * user_q[j] / row_scale[j]


@entry
def scale_problem(
    problem: StandardForm, scaled: ScaledProblem, keeps_matrices: bool, mode: int, step_bound: float
) -> bool:
    """Fill `scaled` from `problem`, which has the same sparsity pattern. Return True if the matrices were scaled.

    With `keeps_matrices`, only the vectors are scaled, unless that would leave x^ and y^ far out of balance.
    `step_bound` is a length that x is unlikely to exceed in mode `SCALING_STEP`, and zero in the other modes.
    """
    return _scale_problem(problem, scaled, keeps_matrices, mode, step_bound)


@kernel
def _scale_problem(
    problem: StandardForm, scaled: ScaledProblem, keeps_matrices: bool, mode: int, step_bound: float
) -> bool:
    if keeps_matrices:
        primal, dual = _estimate_solution_norms(problem, scaled, step_bound)
        keeps_matrices = 1.0 / OPTIONS.max_primal_dual_ratio < dual / primal < OPTIONS.max_primal_dual_ratio
        scaled.primal_scale = np.sqrt(primal * dual)
    if not keeps_matrices:
        _compute_matrix_scales(problem, scaled, mode)
        primal, dual = _estimate_solution_norms(problem, scaled, step_bound)
        scaled.primal_scale = primal
        _scale_matrices(problem, scaled, primal, dual)
    _scale_vectors(problem, scaled)
    return not keeps_matrices
