"""The paper's form of the step, with Cx = s + v: a slack s within the bounds, and a violation v with the penalty mu.

Each has its own multiplier and step size. The linear system depends only on the sum of the reciprocal step sizes, so it
is the same as flexqp's. A policy's first output sets that sum, 1 / rho, and its second the slack's fraction, theta.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flexqp._jit.arrays import Array2D, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import entry, formula
from flexqp.data.vectors import copy_vector
from flexqp.qp import kkt_system, training_access
from flexqp.qp.admm.step import compute_row_rhs, update_row
from flexqp.qp.context import NUMERICAL_ERROR
from flexqp.qp.driver import Driver
from flexqp.qp.method import FLEXQP
from flexqp.unfolded import rounds
from flexqp.unfolded.rounds import Algebra, RoundStatistics, Rows, State

Split = Any  # The tuple (s, y_s, v, y_v) of a row, or of arrays over the rows.


@formula
def compute_theta(relaxation_weight: Any, lower: Any, upper: Any) -> Any:
    """Return the slack's fraction of 1 / rho, which is nearly zero for an equality."""
    return (0.5 + 0.49 * relaxation_weight) * (lower < upper) + 1e-6


@formula
def merge_split(split: Split, theta: Any) -> Any:
    """Return the (z, y) that gives flexqp's linear system the right-hand side of `split`."""
    s, y_s, v, y_v = split
    return s + v, theta * y_s + (1.0 - theta) * y_v


@formula
def update_split(w: Any, split: Split, theta: Any, rho: Any, alpha: Any, mu: Any, lower: Any, upper: Any) -> Split:
    s, y_s, v, y_v = split
    z, y = merge_split(split, theta)
    nu = y + rho * (w - z)
    inverse_s, inverse_v = theta / rho, (1.0 - theta) / rho  # The reciprocal step sizes.
    s, y_s = update_row(s + (nu - y_s) * inverse_s, s, y_s, 1.0 / inverse_s, inverse_s, alpha, np.inf, lower, upper)
    v, y_v = update_row(v + (nu - y_v) * inverse_v, v, y_v, 1.0 / inverse_v, inverse_v, alpha, mu, 0.0, 0.0)
    return s, y_s, v, y_v


def take_round(algebra: Algebra, rows: Rows, state: State) -> tuple[State, RoundStatistics]:
    """Take one round in JAX. The split variables are carried between rounds in `state.lstm_state`."""
    solve = rounds.create_step_solver(algebra, rows, state)
    theta = compute_theta(state.relaxation_weight, rows.lower, rows.upper)

    def take_step(carry: Any, relaxation: Any) -> Any:
        _, split, _ = carry
        z, y = merge_split(split, theta)
        w, alpha = solve(z, y), 1.0 + algebra.broadcast_to_rows(relaxation)
        split = update_split(w, split, theta, state.rho, alpha, state.mu, rows.lower, rows.upper)
        z_next, y_next = merge_split(split, theta)
        squares = (w - z_next) ** 2 + (y_next - y - state.rho * (w - z)) ** 2
        return (w, split, z_next - z), algebra.sum_by_problem(squares)

    slack = state.lstm_state.get("slack", (state.z, state.y))
    violation = state.lstm_state.get("violation", (jnp.zeros_like(state.z), state.y))
    initial_carry = state.w, (*slack, *violation), jnp.zeros_like(state.w)
    (w, split, dz), estimates = jax.lax.scan(take_step, initial_carry, state.relaxation)
    state = state._replace(lstm_state=state.lstm_state | {"slack": split[:2], "violation": split[2:]})
    return rounds.finish_round(algebra, rows, state, (w, *merge_split(split, theta), dz), estimates)


@entry
def create_split_state(driver: Driver) -> Array2D:
    """Return the (s, y_s, v, y_v) of each row for a cold start."""
    _, state, _ = training_access.get_step_data(driver)
    table = np.zeros((state.z.size, 4))
    for i in unsigned_range(0, state.z.size):
        table[i, 0] = state.z[i]
    return table


@entry
def run_round(driver: Driver, table: Array2D) -> int:
    """Take one compiled round, on the split variables in `table`."""
    scaled, state, solver = training_access.get_step_data(driver)
    w0, y0, lower, upper, rho = state.point.w, state.y0, scaled.lower, scaled.upper, solver.effective_rho
    if solver.owner != FLEXQP and not kkt_system.factorize(solver, state.rho, to_signed(FLEXQP), to_bool(True)):
        return NUMERICAL_ERROR
    copy_vector(state.point.y, y0)
    for relaxation in state.relaxation:
        for i in unsigned_range(0, scaled.row_count):
            split = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
            state.z[i], y = merge_split(split, compute_theta(state.relaxation_weight[i], lower[i], upper[i]))
            solver.row_rhs[i] = compute_row_rhs(state.z[i], y, w0[i], y0[i], solver.inverse_rho[i])
        kkt_system.solve_kkt(solver, state.point.residual)
        for i in unsigned_range(0, scaled.row_count):
            split, w = (table[i, 0], table[i, 1], table[i, 2], table[i, 3]), w0[i] + solver.dw[i]
            theta = compute_theta(state.relaxation_weight[i], lower[i], upper[i])
            split = update_split(w, split, theta, rho[i], 1.0 + relaxation, state.mu[i], lower[i], upper[i])
            table[i, 0], table[i, 1], table[i, 2], table[i, 3] = split
            z, state.point.y[i] = merge_split(split, theta)
            state.dz[i], state.z[i] = z - state.z[i], z
    return training_access.finish_round(driver)
