"""Estimates of run time in nanoseconds, from sizes and sparsity patterns. Every decision on cost uses these.

The arguments `factor_work` and `solve_work` are the estimates of the KKT back end. The functions also run in Python.
"""

from typing import NamedTuple

from flexqp._jit.decorators import formula


class CostCoefficients(NamedTuple):
    """Nanoseconds per unit, on one AVX2 core."""

    admm_step_per_row: float = 3.0
    policy_per_row: float = 30.0  # The row networks. The hand-written rule costs as much as a step.
    iterate_test_per_row: float = 15.0  # The residuals at the end of a round or an iteration, and their test.
    iterate_test_constant: float = 700.0
    ipm_solves_per_iteration: float = 5.0  # Predictor, correctors and iterative refinement.
    ipm_iteration_per_row: float = 30.0
    typical_rounds: float = 5.0  # Of a cold FlexQP solve.
    typical_steps: float = 25.0
    setup_per_row: float = 75.0  # Scaling, analysis and the optimality test.
    setup_per_entry: float = 4.0
    setup_constant: float = 5000.0
    dense_flop: float = 0.15  # A multiply-add in the dense kernels of the active-set method.
    tiled_flop: float = 0.04  # The same in a factorisation of the KKT system.
    sparse_flop: float = 0.4
    dense_entry_discount: float = 0.7  # The saving on the work per entry of a full matrix, which needs no indices.
    cache_size: float = 400.0  # The n at which cache misses double the time of the active-set method's products.
    active_set_iteration_per_row: float = 3.0
    active_set_iteration_constant: float = 80.0
    iterations_per_variable: float = 0.14  # Of a cold active-set solve, for each degree of freedom and its row.
    iterations_per_violation: float = 1.1  # Satisfying one row satisfies others, but some rows leave again.
    recovery_factor: float = 20.0  # An infeasible solve by FlexQP and the recovery stages, in feasible solves.
    factor_per_entry: float = 1.0  # These two predict a back end before the pattern is analysed.
    solve_per_entry: float = 0.3


COSTS = CostCoefficients()


@formula
def estimate_admm_step_work(solve_work: float, row_count: int) -> float:
    return solve_work + COSTS.admm_step_per_row * row_count


@formula
def estimate_admm_round_work(factor_work: float, row_count: int) -> float:
    """Return the work of a parameter update and its factorisation, without the steps."""
    return factor_work + COSTS.policy_per_row * row_count


@formula
def estimate_iterate_test_work(row_count: int) -> float:
    return COSTS.iterate_test_constant + COSTS.iterate_test_per_row * row_count


@formula
def estimate_ipm_iteration_work(factor_work: float, solve_work: float, row_count: int) -> float:
    vector_work = COSTS.ipm_iteration_per_row * row_count + estimate_iterate_test_work(row_count)
    return factor_work + COSTS.ipm_solves_per_iteration * solve_work + vector_work


@formula
def estimate_flexqp_work(factor_work: float, solve_work: float, row_count: int, entry_count: float) -> float:
    """Return the work of a typical cold solve, with set-up. `entry_count` counts the entries of P and C."""
    setup_work = COSTS.setup_constant + COSTS.setup_per_row * row_count + COSTS.setup_per_entry * entry_count
    round_work = COSTS.typical_rounds * estimate_admm_round_work(factor_work, row_count)
    return setup_work + round_work + COSTS.typical_steps * estimate_admm_step_work(solve_work, row_count)


@formula
def _count_effective_entries(entry_count: int, max_entry_count: int) -> float:
    return entry_count * (1.0 - COSTS.dense_entry_discount * entry_count / max(max_entry_count, 1))


@formula
def _estimate_dense_work(n: int, flop_count: float) -> float:
    return COSTS.dense_flop * flop_count * (1.0 + n / COSTS.cache_size)


@formula
def predict_flexqp_work(n: int, constraint_count: int, hessian_entry_count: int, constraint_entry_count: int) -> float:
    """Return `estimate_flexqp_work` for a factor with no more fill than rows of average length cause."""
    row_count = n + constraint_count
    entry_count = _count_effective_entries(hessian_entry_count + constraint_entry_count, n * row_count)
    flop_count = hessian_entry_count**2 / (6.0 * n) + constraint_entry_count**2 / (2.0 * max(constraint_count, n))
    factor_work = COSTS.factor_per_entry * entry_count + COSTS.tiled_flop * flop_count
    return estimate_flexqp_work(factor_work, COSTS.solve_per_entry * entry_count, row_count, entry_count)


@formula
def estimate_cholesky_work(n: int, entry_count: int) -> float:
    """Return the work of a dense Cholesky factorisation and its inverse, for a matrix with `entry_count` entries."""
    flop_count = 0.0 if entry_count <= n else n * (n * n / 3.0)
    return _estimate_dense_work(n, flop_count) + COSTS.factor_per_entry * n * n


@formula
def estimate_working_set_update_work(n: int, working_set_size: int) -> float:
    """Return the work of adding a row to the working set of the active-set method, or of removing one."""
    flop_count = 0.5 * n * n + working_set_size * (2.0 * n + working_set_size)
    return COSTS.active_set_iteration_constant + _estimate_dense_work(n, flop_count)


@formula
def estimate_pricing_work(n: int, row_count: int, constraint_entry_count: int) -> float:
    """Return the work of finding the most violated row in the active-set method."""
    entry_count = _count_effective_entries(constraint_entry_count, n * (row_count - n))
    product_work = _estimate_dense_work(n, 0.5 * n * n) + COSTS.sparse_flop * entry_count
    return product_work + COSTS.active_set_iteration_per_row * row_count


@formula
def predict_active_set_work(
    n: int, row_count: int, equality_count: int, hessian_entry_count: int, constraint_entry_count: int
) -> float:
    """Return the work of a typical cold solve by the active-set method."""
    setup_work = estimate_cholesky_work(n, hessian_entry_count)
    setup_work += equality_count * estimate_working_set_update_work(n, equality_count // 2)
    free_count, inequality_count = max(n - equality_count, 0), max(row_count - n - equality_count, 0)
    iteration_count = COSTS.iterations_per_variable * (free_count + min(inequality_count, free_count))
    update_work = estimate_working_set_update_work(n, min(equality_count, n) + int(0.5 * iteration_count))
    return setup_work + iteration_count * (update_work + estimate_pricing_work(n, row_count, constraint_entry_count))
