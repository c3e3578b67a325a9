"""A policy's rounds on a batch, unrolled for differentiation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from flexqp.learn.batches import INHERITED_RHO, Batch
from flexqp.policy import formulas
from flexqp.unfolded import rounds
from flexqp.unfolded.rounds import Algebra, RoundStatistics, State, Tensors


@jax.custom_vjp
def _apply_gradient_clipping(outputs: Array, problem_index: Array) -> Array:
    """Return `outputs`, and clip their gradient per problem, because it explodes on a few problems."""
    return outputs


def _clip_gradient(problem_index: Array, gradient: Array) -> tuple[Array, None]:
    gradient = jnp.nan_to_num(gradient, posinf=0.0, neginf=0.0)
    # The weights are shared by all rows, so their gradients add up, as in the 1-norm.
    size = jax.ops.segment_sum(abs(gradient).sum(axis=0), problem_index, len(problem_index))[problem_index]
    return gradient / jnp.maximum(size / 10.0, 1.0), None


_apply_gradient_clipping.defvjp(lambda outputs, problem_index: (outputs, problem_index), _clip_gradient)


def _create_clipping_hook(batch: Batch) -> Callable[[Array, bool], Array]:
    def clip_outputs(outputs: Array, is_per_row: bool) -> Array:
        return _apply_gradient_clipping(outputs, batch.problem_index if is_per_row else jnp.arange(len(batch.warm)))

    return clip_outputs


def create_initial_state(algebra: Algebra, batch: Batch, tensors: Tensors) -> State:
    hook, rows = _create_clipping_hook(batch), batch.rows
    w, residual = rounds.compute_residual(algebra, rows, batch.w, batch.y)
    initial_rho = formulas.decode_rho(hook(tensors["start"].astype(float)[None, batch.rho_source], True)[0])
    relaxation = tensors["first_relaxation"].astype(float)[1 * batch.warm].T
    is_inequality = (rows.lower < rows.upper) & (jnp.isfinite(rows.lower) | jnp.isfinite(rows.upper))
    return State(
        w=w,
        z=batch.z,
        y=batch.y,
        residual=residual,
        rho=jnp.where(batch.rho_source == INHERITED_RHO, batch.rho, initial_rho),
        mu=batch.mu,
        relaxation_weight=1.0 * (is_inequality & (batch.rho_source != INHERITED_RHO)),
        relaxation=formulas.decode_relaxation(hook(relaxation, False)),
        uses_priority_mu=batch.is_infeasible,
        rounds=jnp.zeros(len(batch.warm), int),
        merit=jnp.ones(len(batch.warm)),
        lstm_state=rounds.create_lstm_state(tensors, len(w), len(batch.warm)),
    )


class Trace(NamedTuple):
    """The state after each round, along the first axis. Fields up to `rho` are per row, and the others per problem."""

    w: Array
    z: Array
    y: Array
    residual: Array
    rho: Array
    merit: Array
    multiplier_deficit: Array
    estimates: Array  # [rounds, steps, problems]


def unroll_rounds(
    algebra: Algebra,
    batch: Batch,
    tensors: Tensors,
    round_count: int,
    take_round: Callable[..., Any] = rounds.take_round,
) -> Trace:
    """Run `round_count` rounds from the initial state of `batch`."""
    hook = _create_clipping_hook(batch)

    def create_trace(state: State, statistics: RoundStatistics) -> Trace:
        row_vectors = state.w, state.z, state.y, state.residual, state.rho
        return Trace(*row_vectors, state.merit, statistics.multiplier_deficit, statistics.estimates)

    def take_next_round(carry: tuple[State, RoundStatistics], _: None) -> tuple[tuple[State, RoundStatistics], Trace]:
        carry = take_round(algebra, batch.rows, rounds.update_parameters(algebra, batch.rows, tensors, *carry, hook))
        return carry, create_trace(*carry)

    first = take_round(algebra, batch.rows, create_initial_state(algebra, batch, tensors))
    _, rest = jax.lax.scan(take_next_round, first, None, round_count - 1)
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), create_trace(*first), rest)
