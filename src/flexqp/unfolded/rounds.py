"""FlexQP's rounds under the learned policy, as pure JAX functions. The formulas are those of the compiled solver.

Every array has an entry for each row of a batch of scaled problems; each problem has its n bounds first.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from flexqp.policy import formulas
from flexqp.qp.admm.step import compute_residual_norms, compute_row_rhs, should_use_priority_penalties, update_row

Tensors = Mapping[str, Any]
LSTMState = tuple[Array, Array]


class Algebra(Protocol):
    """The linear algebra of a batch with K = [P C'; C 0], and the mapping between its rows and its problems."""

    def multiply(self, vector: Array) -> Array:
        """Return K @ vector."""

    def factorize(self, diagonal: Array) -> Callable[[Array], Array]:
        """Return a function that solves linear systems with K + diag(diagonal)."""

    def sum_by_problem(self, values: Array) -> Array:
        """Return the sum of `values` over the rows of each problem."""

    def broadcast_to_rows(self, values: Array) -> Array:
        """Return each problem's entry of `values`, repeated for each of its rows."""


class Rows(NamedTuple):
    is_bound: Array
    q: Array  # Zero on the rows of C.
    lower: Array
    upper: Array
    penalty: Array
    # The penalty parameter times the priority. It replaces the working penalties if the problem appears infeasible.
    priority_mu: Array


class State(NamedTuple):
    w: Array
    z: Array
    y: Array
    residual: Array
    rho: Array
    mu: Array
    relaxation_weight: Array
    relaxation: Array  # [steps, problems]. This and the next three fields have one entry per problem.
    uses_priority_mu: Array
    rounds: Array
    merit: Array
    lstm_state: dict[str, LSTMState]


class RoundStatistics(NamedTuple):
    """The statistics of a round, which the policy and the losses read."""

    previous_y: Array
    dz: Array
    primal: Array
    dual: Array
    dual_primal_ratio: Array
    residual_reduction: Array
    multiplier_deficit: Array  # In a stalled round, the mean of log10(priority_mu / |y|) over the violated rows.
    estimates: Array  # [steps, problems]: the squared residuals after each step.


def compute_residual(algebra: Algebra, rows: Rows, w: Array, y: Array) -> tuple[Array, Array]:
    """Return w = (x, Cx) and the dual residual, for the x in `w`."""
    product = algebra.multiply(jnp.where(rows.is_bound, w, y))
    return jnp.where(rows.is_bound, w, product), jnp.where(rows.is_bound, product + rows.q + y, 0.0)


def create_lstm_state(tensors: Tensors, rows: int, problems: int) -> dict[str, LSTMState]:
    sizes = {"inequality": rows, "equality": rows, "relaxation": problems}
    zeros = {name: jnp.zeros((len(tensors[f"{name}.gates"]), size), jnp.float32) for name, size in sizes.items()}
    return {name: (zero, zero) for name, zero in zeros.items()}


def create_step_solver(algebra: Algebra, rows: Rows, state: State) -> Callable[[Array, Array], Array]:
    """Factorise the round's KKT matrix, and return the function from a step's z and y to its w."""
    inverse_rho, is_bound = 1.0 / state.rho, rows.is_bound
    solve = algebra.factorize(jnp.where(is_bound, state.rho, -inverse_rho))

    def compute_next_w(z: Array, y: Array) -> Array:
        target = compute_row_rhs(z, y, state.w, state.y, inverse_rho)
        solution = solve(jnp.where(is_bound, state.rho * target - state.residual, target))
        return state.w + jnp.where(is_bound, solution, target + inverse_rho * solution)

    return compute_next_w


def take_round(algebra: Algebra, rows: Rows, state: State) -> tuple[State, RoundStatistics]:
    """Run one factorisation and the ADMM steps that use it."""
    solve = create_step_solver(algebra, rows, state)
    rho = state.rho
    inverse_rho = 1.0 / state.rho

    def take_step(carry: tuple[Array, ...], relaxation: Array) -> tuple[tuple[Array, ...], Array]:
        _, z, y, _ = carry
        w = solve(z, y)
        alpha = 1.0 + algebra.broadcast_to_rows(relaxation) * state.relaxation_weight
        z_next, y_next = update_row(w, z, y, rho, inverse_rho, alpha, state.mu, rows.lower, rows.upper)
        estimate = algebra.sum_by_problem((w - z_next) ** 2 + (y_next - y - rho * (w - z)) ** 2)
        return (w, z_next, y_next, z_next - z), estimate

    first: tuple[Array, ...] = state.w, state.z, state.y, jnp.zeros_like(state.w)
    return finish_round(algebra, rows, state, *jax.lax.scan(take_step, first, state.relaxation))


def finish_round(
    algebra: Algebra, rows: Rows, state: State, last: tuple[Array, ...], estimates: Array
) -> tuple[State, RoundStatistics]:
    """Store the `last` step's (w, z, y, dz) in the state, and compute the residual norms."""
    w, z, y, dz = last
    w, residual = compute_residual(algebra, rows, w, y)
    is_hard = jnp.isinf(rows.penalty)
    has_bounds = jnp.isfinite(rows.lower) | jnp.isfinite(rows.upper)
    uses_working_mu = algebra.broadcast_to_rows(~state.uses_priority_mu)
    target_z = jnp.where(is_hard & uses_working_mu, z.clip(rows.lower, rows.upper), z)
    primal = algebra.sum_by_problem(has_bounds * (w - target_z) ** 2) + 1e-40
    dual = algebra.sum_by_problem(residual**2) + 1e-40
    sizes = jax.lax.stop_gradient(
        (
            algebra.sum_by_problem(y**2),
            algebra.sum_by_problem(has_bounds * z**2),
            algebra.sum_by_problem(1.0 * has_bounds),
        )
    )
    primal, dual, dual_primal_ratio, merit = compute_residual_norms(primal, dual, *sizes)
    residual_reduction = (merit + 1e-14) / (state.merit + 1e-14)
    is_saturated = algebra.sum_by_problem(1.0 * (is_hard & (abs(y) >= state.mu))) > 0
    uses_priority_mu = state.uses_priority_mu | (
        (state.rounds > 0) & should_use_priority_penalties(is_saturated, residual_reduction)
    )
    squared_violation = jax.lax.stop_gradient(jnp.where(has_bounds & jnp.isfinite(rows.priority_mu), (w - z) ** 2, 0.0))
    decades = jnp.log10(rows.priority_mu.clip(max=1e12) / (abs(y) + 1e-3)).clip(0.0)
    mean_decades = algebra.sum_by_problem(squared_violation * decades) / (
        algebra.sum_by_problem(squared_violation) + 1e-12
    )
    multiplier_deficit = uses_priority_mu * (residual_reduction > 0.5) * mean_decades
    statistics = RoundStatistics(
        state.y, dz, primal, dual, dual_primal_ratio, residual_reduction, multiplier_deficit, estimates
    )
    state = state._replace(w=w, z=z, y=y, residual=residual, uses_priority_mu=uses_priority_mu, merit=merit)
    return state._replace(rounds=state.rounds + 1), statistics


def run_lstm_step(tensors: Tensors, name: str, inputs: Array, lstm_state: LSTMState) -> tuple[Array, LSTMState]:
    hidden, cell = lstm_state
    gates = tensors[f"{name}.gates"].transpose(2, 0, 1)
    head = tensors[f"{name}.head"]
    input_gate, forget_gate, cell_gate, output_gate = (
        gates[..., :-1] @ jnp.concatenate([inputs, hidden]) + gates[..., -1:]
    )
    hidden, cell = formulas.update_lstm_cell(input_gate, forget_gate, cell_gate, output_gate, cell)
    return head[:, :-1] @ jnp.concatenate([inputs, hidden]) + head[:, -1:], (hidden, cell)


def update_parameters(
    algebra: Algebra,
    rows: Rows,
    tensors: Tensors,
    state: State,
    statistics: RoundStatistics,
    hook: Callable[[Array, bool], Array],
) -> State:
    """Evaluate the policy for the next round. `hook(outputs, is_per_row)` is applied to the networks' outputs."""
    detached, statistics = jax.lax.stop_gradient((state, statistics))
    uses_working_mu = algebra.broadcast_to_rows(~state.uses_priority_mu)
    mu = jnp.where(uses_working_mu, detached.mu, rows.priority_mu)
    inverse_residual_scale = algebra.broadcast_to_rows((statistics.primal * statistics.dual) ** -0.5)
    row_features = formulas.compute_row_features(
        detached.w,
        detached.z,
        statistics.dz,
        detached.y,
        statistics.previous_y,
        detached.rho,
        mu,
        rows.lower,
        rows.upper,
        inverse_residual_scale,
    )
    global_features = formulas.compute_global_features(
        statistics.primal, statistics.dual, statistics.dual_primal_ratio, statistics.residual_reduction
    )
    global_inputs = formulas.compress_feature(jnp.stack(global_features).astype(jnp.float32))
    inputs = jnp.concatenate(
        [
            formulas.compress_feature(jnp.stack(row_features).astype(jnp.float32)),
            jax.vmap(algebra.broadcast_to_rows)(global_inputs),
        ]
    )

    outputs, lstm_state = {}, dict(state.lstm_state)
    for name, network_inputs in (("inequality", inputs), ("equality", inputs), ("relaxation", global_inputs)):
        outputs[name], lstm_state[name] = run_lstm_step(tensors, name, network_inputs, state.lstm_state[name])
    row_outputs = jnp.where(rows.lower == rows.upper, outputs["equality"], outputs["inequality"]).astype(float)
    rho, relaxation_weight, penalty_factor = formulas.decode_row_parameters(*hook(row_outputs, True))
    has_bounds = jnp.isfinite(rows.lower) | jnp.isfinite(rows.upper)
    is_elastic = has_bounds & uses_working_mu & jnp.isinf(rows.penalty) & ~rows.is_bound
    return state._replace(
        rho=jnp.where(has_bounds, rho, formulas.FREE_RHO),
        relaxation_weight=has_bounds * relaxation_weight,
        mu=jnp.where(is_elastic, formulas.compute_working_penalty(detached.y, penalty_factor), mu),
        relaxation=formulas.decode_relaxation(hook(outputs["relaxation"].astype(float), False)),
        lstm_state=lstm_state,
    )
