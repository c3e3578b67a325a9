"""The training losses. Each maps a batch's unrolled rounds to one value per round and problem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from flexqp.learn.batches import Batch, count_cg_iterations
from flexqp.learn.unrolling import Trace
from flexqp.qp.admm.options import OPTIONS as ADMM_OPTIONS
from flexqp.unfolded.rounds import Algebra

Loss = Callable[[Algebra, Batch, Trace, float], Array]
"""The last argument is a floor, below which a residual or an error no longer decreases the loss."""

_STEP_OVERHEAD = 2.0  # The cost of an ADMM step outside CG, in CG iterations.
_FINITE_DIFFERENCE_STEP = 1.5  # In log rho.
CG_COST_WEIGHT = 0.6  # Below one, because the gradient of the residuals is clipped and that of the work is not.


def compute_residual_loss(algebra: Algebra, batch: Batch, trace: Trace, floor: float) -> Array:
    """Return log10 of the residual norm relative to `floor`. It requires no reference solutions."""
    # While multipliers increase towards their penalties, the residual is constant and only the deficit has a gradient.
    by_round = jnp.log10(1.0 + trace.merit * 10.0 ** (0.5 * trace.multiplier_deficit) / floor)
    by_step = 0.5 * jnp.log10(1.0 + trace.estimates / floor**2).mean(axis=1)
    return 0.8 * by_round + 0.2 * by_step


def compute_error_loss(algebra: Algebra, batch: Batch, trace: Trace, floor: float) -> Array:
    """Return the paper's loss |(x, y) - (x*, y*)| / |(x*, y*)|, in scaled units.

    Because |y| <= mu, its gradient raises mu wherever mu < |y*|. An infeasible problem has no y*, so only x counts.
    """
    is_variable = batch.rows.is_bound
    has_multipliers = algebra.broadcast_to_rows(batch.has_multipliers)

    def sum_squares(x: Array, y: Array) -> Array:
        return algebra.sum_by_problem(jnp.where(is_variable, x, 0.0) ** 2 + jnp.where(has_multipliers, y, 0.0) ** 2)

    squared_error = jax.vmap(sum_squares)(trace.w - batch.x_star, trace.y - batch.y_star)
    return jnp.sqrt(squared_error / (sum_squares(batch.x_star, batch.y_star) + 1e-12) + floor**2)


def compute_log_error_loss(algebra: Algebra, batch: Batch, trace: Trace, floor: float) -> Array:
    """Return log10 of the paper's loss, which weights all digits equally."""
    return jnp.log10(compute_error_loss(algebra, batch, trace, floor) / floor)


LOSSES: dict[str, Loss] = {
    "residual": compute_residual_loss,
    "error": compute_error_loss,
    "log_error": compute_log_error_loss,
}
SUPERVISED_LOSSES = ("error", "log_error")


def _estimate_cg_work(algebra: Algebra, batch: Batch, trace: Trace, cost_weight: Array) -> Array:
    """Return the compiled CG's iteration count for one step of each round.

    The count is not differentiable. Its gradient is estimated by finite differences along three directions: the rho of
    the equalities, of the active inequalities and of the inactive ones.
    """
    rows = batch.rows
    size = algebra.sum_by_problem(jnp.ones(len(batch.problem_index))).clip(1.0)
    has_bounds = jnp.isfinite(rows.lower) | jnp.isfinite(rows.upper)
    is_equality = rows.lower == rows.upper

    def differentiate_round(detached: Trace) -> tuple[Array, Array]:
        def compute_log_work(rho: Array) -> Array:
            # A smaller rho gives a proportionally larger primal residual.
            gap = (detached.z - detached.w) * (detached.rho / rho).clip(1.0)
            vector = jnp.where(rows.is_bound, rho * gap - detached.residual, gap)
            vector /= algebra.broadcast_to_rows(ADMM_OPTIONS.cg_forcing_term * detached.merit + 1e-11)
            counts = count_cg_iterations(batch, jnp.where(rows.is_bound, rho, -1.0 / rho), vector)
            return jnp.log(_STEP_OVERHEAD + algebra.sum_by_problem(counts) / size)

        activity = detached.rho / (1.0 + detached.rho)
        # Each direction narrows the range of rho, so that no count is much larger than the first.
        directions = has_bounds * jnp.stack(
            [0.0 * activity, -1.0 * is_equality, -activity * ~is_equality, (1.0 - activity) * ~is_equality]
        )
        log_works = jax.lax.map(compute_log_work, detached.rho * jnp.exp(_FINITE_DIFFERENCE_STEP * directions))
        slopes = (log_works - log_works[0]) / (
            _FINITE_DIFFERENCE_STEP * (jax.vmap(algebra.sum_by_problem)(directions**2) + 0.1)
        )
        return log_works[0], (jax.vmap(algebra.broadcast_to_rows)(slopes) * directions).sum(axis=0)

    log_work, gradient = jax.lax.map(differentiate_round, jax.lax.stop_gradient(trace))
    change = jnp.log(trace.rho / jax.lax.stop_gradient(trace.rho))
    return jnp.exp(log_work + CG_COST_WEIGHT * cost_weight * jax.vmap(algebra.sum_by_problem)(gradient * change))


def weight_by_cg_work(algebra: Algebra, batch: Batch, trace: Trace, values: Array) -> Array:
    """Weight each round's loss by its CG work, normalised so that each problem's total loss is unchanged."""
    # The work has no gradient until a problem converges within the rounds, or training would favour stalling.
    cost_weight = jax.lax.stop_gradient(1.0 - 3.0 * values[-1] / (values[0] + 1e-12)).clip(0.0)
    work = _estimate_cg_work(algebra, batch, trace, cost_weight)
    return values * work * jax.lax.stop_gradient(values.sum(axis=0) / ((values * work).sum(axis=0) + 1e-12))
