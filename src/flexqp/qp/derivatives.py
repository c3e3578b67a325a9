"""Implicit differentiation of a solution, in reverse and forward mode.

At a solution each row is inactive (y = 0), active (at a bound) or violated (y = ±penalty). While that partition is
constant, x and the active rows' multipliers solve a linear system with K = [P H'; H 0], where H has the active rows.
The gradient of a loss then follows from K [u; v] = [its gradient in x; its gradient in those multipliers].

On an infeasible problem the violated hard rows are omitted, and y is a constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.data.csr import add_transposed_product, multiply_vector
from flexqp.qp import kkt_system
from flexqp.qp.workspace import Workspace, update_scaling

ADJOINT_PART_COUNT = 5  # Entries for each row: (u, Cu), y, and the gradients in lower, upper and penalty.

# The preconditioner is a factorisation of K with this relative regularisation. The first value is stable in every back
# end; the others are tried when K has too many eigenvalues below it.
_REGULARIZATIONS = (1e-6, 1e-9, 1e-12)
_TARGET_RESIDUAL = 1e-10  # Relative to the right-hand side.
_MAX_RESIDUAL = 1e-6  # Accepted when rounding error prevents `_TARGET_RESIDUAL`.
_SINGULARITY_TOLERANCE = 1e-13  # z is in the null space of K if |K z| is below this multiple of |z|.
_KRYLOV_DIMENSION = 30
_MAX_CYCLES = 6
_INVERSE_ITERATIONS = 4


class _ActiveSetSystem(Record):
    """The system K [u; v] = rhs, in scaled units. Its vectors have one entry per variable, then one per row."""

    w: Vector  # x, then Cx.
    y: Vector
    objective_gradient: Vector
    active: Vector  # a in the row equation a Cu - (1 - a) v = a rhs. Without smoothing it is zero or one.
    upper_fraction: Vector  # The fraction of the row's sensitivity that is due to its upper bound.
    penalty_sensitivity: Vector  # dy / dpenalty at constant w.
    violated_side: Vector  # +1 above the upper bound, -1 below the lower bound, else zero.
    rho: Vector
    row_values: Vector  # Scratch space for (u, Cu).
    rhs: Vector
    solution: Vector
    residual: Vector
    directions: Array2D  # The Krylov basis.
    products: Array2D  # K times each direction, orthonormal.


@builder
def _create_system(n: int, row_count: int) -> _ActiveSetSystem:
    system, size = _ActiveSetSystem(), n + row_count
    system.w, system.y, system.rho = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    system.active, system.violated_side = np.empty(row_count), np.empty(row_count)
    system.row_values, system.objective_gradient = np.empty(row_count), np.empty(n)
    system.upper_fraction, system.penalty_sensitivity = np.empty(row_count), np.empty(row_count)
    system.rhs, system.solution, system.residual = np.empty(size), np.empty(size), np.empty(size)
    system.directions = np.empty((_KRYLOV_DIMENSION, size))
    system.products = np.empty((_KRYLOV_DIMENSION, size))
    return system


@kernel
def _compute_dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for i in unsigned_range(0, a.size):
        total += a[i] * b[i]
    return total


@kernel
def _compute_norm(a: Vector) -> float:
    return np.sqrt(_compute_dot(a, a))


@kernel
def _add_multiple(factor: float, source: Vector, target: Vector) -> None:
    for i in unsigned_range(0, source.size):
        target[i] += factor * source[i]


@kernel
def _classify_rows(workspace: Workspace, system: _ActiveSetSystem, infeasible: bool, tolerance: float) -> None:
    """Write the state of each row, and set the multipliers of the rows that are not active to their exact values.

    Of a row's slack and multiplier, complementarity makes one zero, so the smaller of the two is treated as error.
    """
    scaled = workspace.scaled
    for i in unsigned_range(0, scaled.row_count):
        w, multiplier_magnitude, penalty = system.w[i], abs(system.y[i]), scaled.penalty[i]
        violation = max(scaled.lower[i] - w, w - scaled.upper[i])
        # At a least-violation point a row can be active with a zero multiplier.
        margin = tolerance * (1.0 + abs(w)) if infeasible else 0.0
        threshold = margin if infeasible and penalty == np.inf else max(penalty - multiplier_magnitude, margin)
        is_violated = violation > threshold
        is_at_bound = scaled.lower[i] == scaled.upper[i] or -violation < max(multiplier_magnitude, margin)
        system.violated_side[i] = (1.0 if w > scaled.upper[i] else -1.0) if is_violated else 0.0
        system.active[i] = is_at_bound and not is_violated
        if not system.active[i]:
            system.y[i] = system.violated_side[i] * penalty if is_violated and penalty < np.inf else 0.0
        system.penalty_sensitivity[i] = system.violated_side[i] if penalty < np.inf else 0.0
        if scaled.lower[i] == scaled.upper[i] and not is_violated:
            system.upper_fraction[i] = system.y[i] >= 0.0
        else:
            system.upper_fraction[i] = scaled.upper[i] - w < w - scaled.lower[i] or w > scaled.upper[i]


@kernel
def _compute_slack_ratio(difference: float, smoothing: float) -> float:
    """Return s / y for the positive pair with s - y = `difference` and s y = `smoothing`."""
    larger = 0.5 * (abs(difference) + np.sqrt(difference**2 + 4.0 * smoothing))
    return larger**2 / smoothing if difference > 0.0 else smoothing / larger**2


@kernel
def _linearize_bound(excess: float, multiplier: float, penalty: float, smoothing: float) -> tuple[float, float]:
    """Return dy/dw and dy/dpenalty for one bound of an inequality, which w exceeds by `excess`."""
    if excess == -np.inf:
        return 0.0, 0.0
    slack_ratio = _compute_slack_ratio(max(-excess, 0.0) - multiplier, smoothing)
    violation_ratio = _compute_slack_ratio(max(excess, 0.0) - (penalty - multiplier), smoothing)
    total = slack_ratio + violation_ratio
    return 1.0 / total, violation_ratio / total


@kernel
def _smooth_rows(workspace: Workspace, system: _ActiveSetSystem, smoothing: float) -> None:
    """Linearise the complementarity conditions s y = `smoothing` in place of s y = 0.

    This is the Chen-Harker-Kanzow-Smale smoothing at the exact solution. Away from a change of the active set it agrees
    with the derivative on the central path, and it needs no further iterations.
    """
    scaled = workspace.scaled
    for i in unsigned_range(0, scaled.row_count):
        y, penalty = system.y[i], scaled.penalty[i]
        above, below = system.w[i] - scaled.upper[i], scaled.lower[i] - system.w[i]
        if scaled.lower[i] == scaled.upper[i]:
            upper_ratio = _compute_slack_ratio(max(above, 0.0) - (penalty - y), smoothing)
            lower_ratio = _compute_slack_ratio(max(below, 0.0) - (penalty + y), smoothing)
            total = upper_ratio + lower_ratio
            system.active[i] = 1.0 / (1.0 + total)
            system.penalty_sensitivity[i] = (upper_ratio - lower_ratio) / total if total else 0.0
        else:
            upper_slope, upper_sensitivity = _linearize_bound(above, max(y, 0.0), penalty, smoothing)
            lower_slope, lower_sensitivity = _linearize_bound(below, max(-y, 0.0), penalty, smoothing)
            slope = upper_slope + lower_slope
            system.active[i] = 1.0 / (1.0 + 1.0 / slope)
            system.upper_fraction[i] = upper_slope / slope if 0.0 < slope < np.inf else system.upper_fraction[i]
            system.penalty_sensitivity[i] = upper_sensitivity - lower_sensitivity


@kernel
def _multiply_kkt(workspace: Workspace, system: _ActiveSetSystem, vector: Vector, product: Vector) -> None:
    """Write K `vector` to `product`. Both are zero on the rows that are not active."""
    scaled, n = workspace.scaled, workspace.scaled.n
    multiply_vector(scaled.P, vector, product)
    add_transposed_product(scaled.C, vector[2 * n :], product)
    multiply_vector(scaled.C, vector, product[2 * n :])
    for j in unsigned_range(0, n):
        product[j] += vector[n + j]
        product[n + j] = vector[j]
    for i in unsigned_range(0, scaled.row_count):
        product[n + i] = system.active[i] * product[n + i] - (1.0 - system.active[i]) * vector[n + i]


@kernel
def _update_residual(workspace: Workspace, system: _ActiveSetSystem) -> float:
    """Write rhs - K solution to `system.residual`, and return its norm."""
    _multiply_kkt(workspace, system, system.solution, system.residual)
    for i in unsigned_range(0, system.rhs.size):
        system.residual[i] = system.rhs[i] - system.residual[i]
    return _compute_norm(system.residual)


@kernel
def _apply_preconditioner(workspace: Workspace, system: _ActiveSetSystem, rhs: Vector, direction: Vector) -> None:
    """Write the solution for `rhs` with the workspace's factorisation to `direction`."""
    n, factored = workspace.scaled.n, workspace.kkt
    for i in unsigned_range(0, workspace.scaled.row_count):
        factored.row_rhs[i] = rhs[n + i] / system.active[i] if system.active[i] else 0.0
    for j in unsigned_range(0, n):
        direction[j] = -rhs[j]
    kkt_system.solve_kkt(factored, direction[:n])
    for j in unsigned_range(0, n):
        direction[j] = factored.dw[j]
    for i in unsigned_range(0, workspace.scaled.row_count):
        direction[n + i] = factored.dy[i] if system.active[i] else 0.0


@kernel
def _compute_mean_curvature(workspace: Workspace) -> float:
    """Return the mean of the positive diagonal entries of P, or one for a linear program."""
    scaled = workspace.scaled
    total = count = 0.0
    for j in unsigned_range(0, scaled.n):
        total += scaled.hessian_diagonal[j]
        count += scaled.hessian_diagonal[j] > 0.0
    return max(total / count, 1e-12) if count else 1.0


@kernel
def _factor_preconditioner(
    workspace: Workspace, system: _ActiveSetSystem, regularization: float, curvature: float
) -> None:
    """Replace the workspace's factorisation by one of K, with `regularization` relative to `curvature`."""
    for i in unsigned_range(0, workspace.scaled.row_count):
        weight = system.active[i]
        system.rho[i] = max(weight / (1.0 - weight + weight * regularization / curvature), 1e-30)
    kkt_system.set_regularization(workspace.kkt, curvature * regularization, np.float64(0.0))
    kkt_system.factorize(workspace.kkt, system.rho, to_signed(kkt_system.NO_OWNER), to_bool(True))


@kernel
def _run_gcr(workspace: Workspace, system: _ActiveSetSystem, tolerance: float, iteration_budget: float) -> int:
    """Run one cycle of the generalised conjugate residual method on `system.solution` and `system.residual`.

    Stop when the residual is below `tolerance`, or when its rate of decrease predicts more than `iteration_budget`
    further iterations (zero for no limit). Return the index of a direction in the null space of K, or -1.
    """
    residual_norm = _compute_norm(system.residual)
    for k in range(_KRYLOV_DIMENSION):
        direction, product = system.directions[k], system.products[k]
        _apply_preconditioner(workspace, system, system.residual, direction)
        _multiply_kkt(workspace, system, direction, product)
        for previous in range(k):
            coefficient = _compute_dot(product, system.products[previous])
            _add_multiple(-coefficient, system.products[previous], product)
            _add_multiple(-coefficient, system.directions[previous], direction)
        product_norm = _compute_norm(product)
        if not product_norm > _SINGULARITY_TOLERANCE * _compute_norm(direction):
            return k
        for i in unsigned_range(0, product.size):
            product[i] /= product_norm
            direction[i] /= product_norm
        step_length = _compute_dot(system.residual, product)
        _add_multiple(step_length, direction, system.solution)
        _add_multiple(-step_length, product, system.residual)
        previous_norm, residual_norm = residual_norm, _compute_norm(system.residual)
        rate = min(residual_norm / previous_norm, 1.0)
        if (
            residual_norm <= tolerance
            or k > 0
            and iteration_budget
            and residual_norm * rate**iteration_budget > tolerance
        ):
            break
    return -1


@kernel
def _reset_solution(system: _ActiveSetSystem) -> None:
    for i in unsigned_range(0, system.rhs.size):
        system.solution[i], system.residual[i] = 0.0, system.rhs[i]


@kernel
def _project_out(workspace: Workspace, system: _ActiveSetSystem, estimate: Vector, start: int, stop: int) -> None:
    """Refine `estimate[start:stop]` by inverse iteration and, if it is a null vector of K, project `system.rhs` off it.

    The null space of K is the direct sum of one in u and one in v, so the two blocks are treated separately.
    """
    vector, product, correction = system.products[0], system.products[1], system.products[2]
    for i in range(vector.size):
        vector[i] = estimate[i] if start <= i < stop else 0.0
    _multiply_kkt(workspace, system, vector, product)
    for _ in range(_INVERSE_ITERATIONS):
        _apply_preconditioner(workspace, system, product, correction)
        _add_multiple(-1.0, correction, vector)
        _multiply_kkt(workspace, system, vector, product)
    norm = _compute_norm(vector)
    # A block that is only rounding error converges to an arbitrary null vector.
    is_significant = norm > _MAX_RESIDUAL * _compute_norm(estimate)
    if is_significant and _compute_norm(product) < _SINGULARITY_TOLERANCE * norm:
        _add_multiple(-_compute_dot(system.rhs, vector) / norm**2, vector, system.rhs)


@kernel
def _solve_with_restarts(workspace: Workspace, system: _ActiveSetSystem, rhs_norm: float) -> bool:
    """Run restarted GCR from zero, and return True if the recomputed residual is acceptable.

    K is singular where x or y is not unique. The result is then the least-squares solution.
    """
    n, tolerance, residual_norm = workspace.scaled.n, _TARGET_RESIDUAL * rhs_norm, np.inf
    _reset_solution(system)
    for _ in range(_MAX_CYCLES):
        null_index = _run_gcr(workspace, system, tolerance, 0.0)
        previous_norm, residual_norm = residual_norm, _update_residual(workspace, system)
        if residual_norm <= tolerance or null_index < 0 and not residual_norm < 0.5 * previous_norm:
            break
        if null_index >= 0:
            _project_out(workspace, system, system.directions[null_index], to_signed(0), n)
            _project_out(workspace, system, system.directions[null_index], n, system.rhs.size)
            _reset_solution(system)  # It has a large null-space component by now.
            residual_norm = np.inf
    return residual_norm <= _MAX_RESIDUAL * rhs_norm


@kernel
def _solve_system(workspace: Workspace, system: _ActiveSetSystem) -> bool:
    """Write `system.solution`, and return True if its residual was verified."""
    n = workspace.scaled.n
    for i in unsigned_range(0, workspace.scaled.row_count):
        system.rhs[n + i] *= system.active[i]
    rhs_norm = _compute_norm(system.rhs)
    _reset_solution(system)
    if not 0.0 < rhs_norm < np.inf:
        return rhs_norm == 0.0
    # The solver's last factorisation is used while that is cheaper than a new one.
    if workspace.kkt.owner != kkt_system.NO_OWNER:
        backend = workspace.kkt.system
        iteration_budget = 4.0 + 0.5 * backend.factor_work / backend.solve_work
        _run_gcr(workspace, system, _TARGET_RESIDUAL * rhs_norm, iteration_budget)
        if _update_residual(workspace, system) <= _TARGET_RESIDUAL * rhs_norm:
            return True
    curvature = _compute_mean_curvature(workspace)
    for regularization in _REGULARIZATIONS:
        _factor_preconditioner(workspace, system, regularization, curvature)
        if _solve_with_restarts(workspace, system, rhs_norm):
            return True
    return False


@kernel
def _compute_finite_multipliers(workspace: Workspace, system: _ActiveSetSystem) -> bool:
    """On an infeasible problem, replace `system.y` by its part that does not grow with the violation's weight."""
    scaled, n = workspace.scaled, workspace.scaled.n
    for i in unsigned_range(0, scaled.row_count):
        system.y[i] *= 1.0 - system.active[i]
        system.rhs[n + i] = 0.0
    for j in unsigned_range(0, n):
        system.rhs[j] = system.objective_gradient[j]
    add_transposed_product(scaled.C, system.y[n:], system.rhs)
    is_verified = _solve_system(workspace, system)
    _add_multiple(-1.0, system.solution[n:], system.y)
    return is_verified


@kernel
def _apply_adjoint(workspace: Workspace, system: _ActiveSetSystem, seed: Vector, infeasible: bool, out: Vector) -> bool:
    """Write the `ADJOINT_PART_COUNT` parts of `out`, and return True if the linear solve was verified."""
    scaled = workspace.scaled
    n, row_count, row_scale = scaled.n, scaled.row_count, scaled.row_scale
    y_seed, violation_seed, objective_seed = seed[n:], seed[row_count:], seed[2 * row_count]
    for j in range(n):
        system.rhs[j] = (
            seed[j] / row_scale[j]
            + objective_seed * scaled.primal_scale / scaled.cost_scale * system.objective_gradient[j]
        )
    for i in range(row_count):
        system.rhs[n + i] = 0.0 if infeasible else y_seed[i] * row_scale[i] / scaled.cost_scale
    for i in range(n, row_count):
        system.row_values[i] = system.violated_side[i] * violation_seed[i] / row_scale[i]
    add_transposed_product(scaled.C, system.row_values[n:], system.rhs)
    is_verified = _solve_system(workspace, system)
    _compute_row_values(workspace, system)
    for i in range(row_count):
        Cu = scaled.cost_scale * system.row_values[i] / row_scale[i]
        bound_gradient = row_scale[i] * system.solution[n + i]
        if i >= n:
            bound_gradient -= system.violated_side[i] * violation_seed[i]
        out[i] = Cu
        out[row_count + i] = system.y[i] * row_scale[i] * scaled.primal_scale / scaled.cost_scale
        out[2 * row_count + i] = (1.0 - system.upper_fraction[i]) * bound_gradient
        out[3 * row_count + i] = system.upper_fraction[i] * bound_gradient
        out[4 * row_count + i] = system.penalty_sensitivity[i] * ((0.0 if infeasible else y_seed[i]) - Cu)
    return is_verified


@kernel
def _apply_tangent(workspace: Workspace, system: _ActiveSetSystem, seed: Vector, infeasible: bool, out: Vector) -> bool:
    """The transpose of `_apply_adjoint`: `seed` has the layout of its output, and `out` that of its seed."""
    scaled = workspace.scaled
    n, row_count, row_scale = scaled.n, scaled.row_count, scaled.row_scale
    y_tangent, violation_tangent = out[n:], out[row_count:]
    for i in range(row_count):
        upper_fraction = system.upper_fraction[i]
        bound_tangent = (1.0 - upper_fraction) * seed[2 * row_count + i] + upper_fraction * seed[3 * row_count + i]
        multiplier_tangent = system.penalty_sensitivity[i] * seed[4 * row_count + i]
        system.row_values[i] = (seed[i] - multiplier_tangent) * scaled.cost_scale / row_scale[i]
        system.rhs[n + i] = row_scale[i] * bound_tangent
        y_tangent[i] = 0.0 if infeasible else multiplier_tangent
        if i >= n:
            violation_tangent[i] = -system.violated_side[i] * bound_tangent
    for j in range(n):
        system.rhs[j] = system.row_values[j]
    add_transposed_product(scaled.C, system.row_values[n:], system.rhs)
    is_verified = _solve_system(workspace, system)
    _compute_row_values(workspace, system)
    for j in range(n):
        out[j] = system.solution[j] / row_scale[j]
    for i in range(row_count):
        y_tangent[i] += 0.0 if infeasible else system.solution[n + i] * row_scale[i] / scaled.cost_scale
    for i in range(n, row_count):
        violation_tangent[i] += system.violated_side[i] * system.row_values[i] / row_scale[i]
    out[2 * row_count] = (
        scaled.primal_scale / scaled.cost_scale * _compute_dot(system.objective_gradient, system.solution)
    )
    return is_verified


@kernel
def _compute_row_values(workspace: Workspace, system: _ActiveSetSystem) -> None:
    for j in unsigned_range(0, workspace.scaled.n):
        system.row_values[j] = system.solution[j]
    multiply_vector(workspace.scaled.C, system.solution, system.row_values[workspace.scaled.n :])


@entry
def compute_derivative(
    workspace: Workspace,
    point: Vector,
    seed: Vector,
    infeasible: bool,
    tolerance: float,
    smoothing: float,
    is_forward: bool,
    out: Vector,
) -> None:
    """Differentiate the loaded problem's solution. `out` is NaN if a linear solve fails its residual check.

    `point` holds x, then y. In reverse mode, `seed` holds a loss's gradient in x, y, the violations of C's rows and the
    objective, and `out` receives the adjoint. Forward mode is the transposed map. `tolerance` is the distance within
    which a row of an infeasible problem is active. `smoothing` is the complementarity product of `_smooth_rows`.
    """
    update_scaling(workspace)
    scaled = workspace.scaled
    n, row_count, row_scale = scaled.n, scaled.row_count, scaled.row_scale
    system = _create_system(n, row_count)
    for j in unsigned_range(0, n):
        system.w[j] = point[j] * row_scale[j] / scaled.primal_scale
    multiply_vector(scaled.C, system.w, system.w[n:])
    for i in range(row_count):
        system.y[i] = point[n + i] * scaled.cost_scale / (row_scale[i] * scaled.primal_scale)
    multiply_vector(scaled.P, system.w, system.objective_gradient)
    _add_multiple(1.0, scaled.q, system.objective_gradient)
    _classify_rows(workspace, system, infeasible, tolerance)
    is_verified = True
    if infeasible:
        is_verified = _compute_finite_multipliers(workspace, system)
    elif smoothing > 0.0:
        _smooth_rows(workspace, system, smoothing * scaled.cost_scale / scaled.primal_scale**2)
    if is_forward:
        is_verified &= _apply_tangent(workspace, system, seed, infeasible, out)
    else:
        is_verified &= _apply_adjoint(workspace, system, seed, infeasible, out)
    if not is_verified:
        for i in unsigned_range(0, out.size):
            out[i] = np.nan


def create_gradient_functions(
    sizes: tuple[int, int, int],
    x: Any,
    adjoints: Any,
    objective_seed: Any,
    sum_outer_products: Callable[..., Any],
    y: Any = None,
) -> dict[str, Callable[[], Any]]:
    """Map the name of each differentiable argument of `Problem` to a function that returns its gradient.

    The arrays may have leading axes. `sum_outer_products(name, a, b, c, d)` returns a b' + c d' in the storage format
    of the matrix `name`. The gradient in P is symmetric. `y` replaces the multipliers in `adjoints`.
    """
    n, row_count = sizes[0], sum(sizes)
    parts = (adjoints[..., k * row_count : (k + 1) * row_count] for k in range(ADJOINT_PART_COUNT))
    row_values, adjoint_y, lower, upper, penalty = parts
    y = adjoint_y if y is None else y
    u, weight = row_values[..., :n], objective_seed[..., None]
    eq, ineq = slice(n, n + sizes[1]), slice(n + sizes[1], row_count)

    def compute_hessian_gradient() -> Any:
        factor = 0.25 * weight * x - 0.5 * u
        return sum_outer_products("P", factor, x, x, factor)

    def compute_row_gradient(name: str, rows: slice) -> Any:
        return sum_outer_products(name, -y[..., rows], u, -(lower[..., rows] + upper[..., rows]), x)

    return {
        "P": compute_hessian_gradient,
        "q": lambda: weight * x - u,
        "G": lambda: compute_row_gradient("G", ineq),
        "h": lambda: upper[..., ineq],
        "h_lower": lambda: lower[..., ineq],
        "A": lambda: compute_row_gradient("A", eq),
        "b": lambda: lower[..., eq] + upper[..., eq],
        "lb": lambda: lower[..., :n],
        "ub": lambda: upper[..., :n],
        "penalty_ineq": lambda: penalty[..., ineq],
        "penalty_eq": lambda: penalty[..., eq],
        "offset": lambda: objective_seed,
    }
