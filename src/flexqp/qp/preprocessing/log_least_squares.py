"""Column scales for badly scaled data, by a robust least-squares fit to the logarithms of all its magnitudes.

Norm equilibration stops at the first scaling where each row and column has one large entry, which leaves much of a bad
choice of units in place. This fit gives the same scaled problem for any units.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.elementary import approximate_log2
from flexqp.data.standard_form import StandardForm
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem


class LogFitOptions(NamedTuple):
    """Tolerances are natural logarithms."""

    max_sweeps: int = 40
    unweighted_sweeps: int = 6  # The robust weights need a reasonable fit to start from.
    outlier_check_interval: int = 3  # Better units expose more of the negligible entries.
    cost_weight: float = 0.3  # The weight of an entry of q, where an entry of C or of P's diagonal has weight one.
    bound_weight: float = 0.1
    cauchy_scale: float = 0.1  # A residual r gets the weight 1 / (1 + cauchy_scale r²).
    drop_tolerance: float = -23.0  # About 1e-10. Smaller relative entries are rounding errors.
    hessian_drop_tolerance: float = -13.8  # The same for the square roots of P's diagonal.
    bound_drop_tolerance: float = -28.0
    step_tolerance: float = 0.1  # A column has converged if its step is below this.
    max_unconverged_fraction: float = 0.01


OPTIONS = LogFitOptions()
_MISSING = 1e6  # In place of the logarithm of zero or of infinity.
_LOG_2 = 0.6931
_MIN_WEIGHT = 1e-9  # Keeps a weighted mean of no terms finite.


@formula
def _compute_robust_weight(residual: float, cauchy_scale: float) -> float:
    """Return Cauchy's weight, so that outliers and loose bounds count for little, and `_MISSING` for nothing."""
    return (abs(residual) < 0.5 * _MISSING) / (1.0 + cauchy_scale * residual * residual)


@formula
def _compute_log_magnitude(value: float) -> float:
    """The range is that of single precision, in which the logarithm is approximated."""
    return _LOG_2 * approximate_log2(abs(value)) if 1e-37 < abs(value) < 1e37 else _MISSING


@formula
def _subtract_log(log: float, reference: float) -> float:
    return log - reference if log < _MISSING else -_MISSING


@kernel
def _compute_log_data(problem: StandardForm, scaled: ScaledProblem) -> bool:
    """Store the logarithms of the data for `_sweep`, without negligible entries. Return True if there were any.

    An entry is negligible if it is tiny relative to both its row and its column, under the current column scales.
    q and the square roots of P's diagonal count as two more rows.
    """
    C, start, column, n = problem.C, problem.C.start, problem.C.column, scaled.n
    log_scale, log_entry, log_bound = scaled.scratch, scaled.C.value, scaled.lower
    log_cost, log_curvature = scaled.q, scaled.is_zero_row
    row_maximum, column_maximum = scaled.upper, scaled.penalty  # The latter is relative to each entry's row.
    max_cost, max_curvature, has_negligible_entries = -_MISSING, -_MISSING, False
    for k in unsigned_range(0, log_entry.size):
        log_entry[k] = _compute_log_magnitude(C.value[k])
    for j in unsigned_range(0, n):
        log_cost[j] = _compute_log_magnitude(problem.q[j])
        log_curvature[j] = _compute_log_magnitude(np.sqrt(scaled.hessian_diagonal[j]))
        max_cost = max(max_cost, _subtract_log(log_cost[j], -log_scale[j]))
        max_curvature = max(max_curvature, _subtract_log(log_curvature[j], -log_scale[j]))
    for j in unsigned_range(0, n):
        column_maximum[j] = max(_subtract_log(log_cost[j], max_cost), _subtract_log(log_curvature[j], max_curvature))
    for i in unsigned_range(0, C.rows):
        entries, maximum = unsigned_range(start[i], start[i + to_unsigned(1)]), -_MISSING
        for k in entries:
            maximum = max(maximum, _subtract_log(log_entry[k], -log_scale[column[k]]))
        for k in entries:
            column_maximum[column[k]] = max(column_maximum[column[k]], _subtract_log(log_entry[k], maximum))
        row_maximum[i] = maximum
    for i in unsigned_range(0, C.rows):
        for k in unsigned_range(start[i], start[i + to_unsigned(1)]):
            if log_entry[k] - row_maximum[i] - column_maximum[column[k]] < OPTIONS.drop_tolerance:
                log_entry[k], has_negligible_entries = _MISSING, True
    for j in unsigned_range(0, n):
        if log_cost[j] - max_cost - column_maximum[j] < OPTIONS.drop_tolerance:
            log_cost[j], has_negligible_entries = _MISSING, True
        if log_curvature[j] - max_curvature - column_maximum[j] < OPTIONS.hessian_drop_tolerance:
            log_curvature[j], has_negligible_entries = _MISSING, True
    for i in unsigned_range(0, log_bound.size):  # The bound that is nearer to zero, unless it is negligible.
        min_log = OPTIONS.bound_drop_tolerance + (log_scale[i] if i < n else row_maximum[i - to_unsigned(n)])
        log_lower, log_upper = _compute_log_magnitude(problem.lower[i]), _compute_log_magnitude(problem.upper[i])
        log_bound[i] = min(
            log_lower if log_lower > min_log else _MISSING, log_upper if log_upper > min_log else _MISSING
        )
    for j in unsigned_range(0, n):  # `_sweep` accumulates into these.
        row_maximum[j], column_maximum[j] = 0.0, _MIN_WEIGHT
    return has_negligible_entries


@kernel
def _initialize_column_scales(q: Vector, diagonal: Vector, log_scale: Vector) -> None:
    """Estimate each variable's units from q and P. Either alone may be a rounding error, so both are required."""
    max_cost = max_curvature = -_MISSING
    for j in unsigned_range(0, q.size):
        max_cost = max(max_cost, _subtract_log(_compute_log_magnitude(q[j]), 0.0))
        max_curvature = max(max_curvature, _subtract_log(_compute_log_magnitude(np.sqrt(diagonal[j])), 0.0))
    for j in unsigned_range(0, q.size):
        cost = _subtract_log(_compute_log_magnitude(q[j]), max_cost)
        curvature = _subtract_log(_compute_log_magnitude(np.sqrt(diagonal[j])), max_curvature)
        log_scale[j] = -max(cost, curvature) if min(cost, curvature) > -_MISSING else 0.0


@kernel
def _sweep(
    scaled: ScaledProblem, means: tuple[float, float, float], cauchy_scale: float
) -> tuple[tuple[float, float, float], int]:
    """Take one block Gauss-Seidel step on the row scales, the column scales and `means`.

    `means` are the logarithms of the typical bound, entry of q, and square root of P's diagonal. Returns their new
    values and the number of columns that have not converged.
    """
    n, start, column = scaled.n, scaled.C.start, scaled.C.column
    log_scale, log_entry, log_bound = scaled.scratch, scaled.C.value, scaled.lower
    log_cost, log_curvature = scaled.q, scaled.is_zero_row
    column_gradient, column_weight = scaled.upper, scaled.penalty
    mean_bound, mean_cost, mean_curvature = means
    bound_gradient = cost_gradient = curvature_gradient = 0.0
    bound_weight_sum = cost_weight_sum = curvature_weight_sum = _MIN_WEIGHT
    unconverged_count = 0
    for i in unsigned_range(n, scaled.row_count):
        entries = unsigned_range(start[i - to_unsigned(n)], start[i - to_unsigned(n - 1)])
        log_row_scale = log_scale[i]
        bound_residual = log_bound[i] + log_row_scale - mean_bound
        bound_weight = _compute_robust_weight(bound_residual, cauchy_scale)
        row_gradient = OPTIONS.bound_weight * bound_weight * bound_residual
        row_weight = OPTIONS.bound_weight * bound_weight + _MIN_WEIGHT
        for k in entries:
            residual = log_entry[k] + log_row_scale + log_scale[column[k]]
            weight = _compute_robust_weight(residual, cauchy_scale)
            row_gradient, row_weight = row_gradient + weight * residual, row_weight + weight
        step = row_gradient / row_weight
        log_scale[i] = log_row_scale = log_row_scale - step
        bound_gradient += bound_weight * (bound_residual - step)
        bound_weight_sum += bound_weight
        for k in entries:
            j = column[k]
            residual = log_entry[k] + log_row_scale + log_scale[j]
            weight = _compute_robust_weight(residual, cauchy_scale)
            column_gradient[j], column_weight[j] = column_gradient[j] + weight * residual, column_weight[j] + weight
    for j in unsigned_range(0, n):
        curvature_residual = log_curvature[j] - mean_curvature + log_scale[j]
        cost_residual = log_cost[j] - mean_cost + log_scale[j]
        bound_residual = mean_bound - log_bound[j] + log_scale[j]
        curvature_weight = _compute_robust_weight(curvature_residual, cauchy_scale)
        cost_weight = _compute_robust_weight(cost_residual, cauchy_scale)
        bound_weight = _compute_robust_weight(bound_residual, cauchy_scale)
        step = column_gradient[j] + curvature_weight * curvature_residual
        step += OPTIONS.cost_weight * cost_weight * cost_residual + OPTIONS.bound_weight * bound_weight * bound_residual
        step /= (
            column_weight[j]
            + curvature_weight
            + OPTIONS.cost_weight * cost_weight
            + OPTIONS.bound_weight * bound_weight
        )
        log_scale[j] -= step
        column_gradient[j], column_weight[j] = 0.0, _MIN_WEIGHT
        unconverged_count += abs(step) > OPTIONS.step_tolerance
        curvature_gradient += curvature_weight * (curvature_residual - step)
        cost_gradient += cost_weight * (cost_residual - step)
        bound_gradient -= bound_weight * (bound_residual - step)
        curvature_weight_sum += curvature_weight
        cost_weight_sum += cost_weight
        bound_weight_sum += bound_weight
    mean_bound += bound_gradient / bound_weight_sum
    mean_cost += cost_gradient / cost_weight_sum
    mean_curvature += curvature_gradient / curvature_weight_sum
    return (mean_bound, mean_cost, mean_curvature), unconverged_count


@entry
def fit_log_scales(problem: StandardForm, scaled: ScaledProblem) -> None:
    """Write the logarithms of the column scales, then of the row scales, to `scaled.scratch`.

    Reads `scaled.hessian_diagonal` in the user's units, and uses the other arrays of `scaled` as scratch space.
    """
    for i in unsigned_range(scaled.n, scaled.row_count):
        scaled.scratch[i] = 0.0
    _initialize_column_scales(problem.q, scaled.hessian_diagonal, scaled.scratch)
    means, unweighted_sweeps, has_negligible_entries = (0.0, 0.0, 0.0), OPTIONS.unweighted_sweeps, True
    for sweep_index in range(OPTIONS.max_sweeps):
        is_check_due = sweep_index % OPTIONS.outlier_check_interval == 0 and sweep_index <= unweighted_sweeps
        if has_negligible_entries and is_check_due:
            has_negligible_entries = _compute_log_data(problem, scaled)
            if has_negligible_entries:
                unweighted_sweeps = OPTIONS.outlier_check_interval * OPTIONS.unweighted_sweeps
        cauchy_scale = 0.0 if sweep_index < unweighted_sweeps else OPTIONS.cauchy_scale
        means, unconverged_count = _sweep(scaled, means, cauchy_scale)
        if unconverged_count <= OPTIONS.max_unconverged_fraction * scaled.n and sweep_index > unweighted_sweeps:
            break
