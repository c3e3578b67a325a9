"""A Gaussian distribution over a policy's weights, and its training on the PAC-Bayes bound."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from flexqp.learn import confidence_bounds, optimizer
from flexqp.learn.batches import Batch
from flexqp.learn.episodes import Example
from flexqp.learn.unrolling import Trace, create_initial_state, unroll_rounds
from flexqp.policy.decision import DECISION_NETWORK_NAMES, create_plain_schedule_tensors
from flexqp.policy.weights import Policy
from flexqp.unfolded.rounds import Algebra

LOSS_DIGITS = 10.0  # The log-scale loss is zero once the residual has decreased by this many digits.
_BATCH_ROW_COUNT = 4096


class Posterior(NamedTuple):
    """Independent normal weights, parametrised relative to the prior N(`prior_mean`, `prior_std`²)."""

    prior_mean: Policy
    prior_std: float
    shift: Any  # The offset of the mean, in units of `prior_std`.
    log_scale: Any  # The logarithm of the standard deviation, in the same units.

    def compute_tensors(self, noise: Any) -> dict[str, Any]:
        """Return the weights for the standard normal vector `noise`, which is a NumPy or a JAX array."""
        offsets = self.prior_std * (self.shift + math.e**self.log_scale * noise)
        tensors, begin = {}, 0
        for name, tensor in sorted(self.prior_mean.tensors.items()):
            tensors[name] = (tensor + offsets[begin : begin + tensor.size].reshape(tensor.shape)).astype("f4")
            begin += tensor.size
        return tensors

    def compute_divergence(self) -> Any:
        """Return KL(posterior, prior)."""
        return 0.5 * (self.shift**2 + math.e ** (2.0 * self.log_scale) - 1.0 - 2.0 * self.log_scale).sum()

    def sample(self, rng: np.random.Generator) -> Policy:
        """Return a policy with weights drawn by `rng`. Its rounds have a fixed length, and do not polish."""
        return Policy(self.compute_tensors(rng.standard_normal(self.shift.size)) | create_plain_schedule_tensors())


def create_prior(policy: Policy, prior_std: float) -> Posterior:
    """Return a distribution about the weights that the unrolled rounds use."""
    tensors = {name: value for name, value in policy.tensors.items() if not name.startswith(DECISION_NETWORK_NAMES)}
    prior_mean = Policy(tensors, policy.recipe)
    size = sum(tensor.size for tensor in prior_mean.tensors.values())
    return Posterior(prior_mean, prior_std, np.zeros(size), np.zeros(size))


def fit_posterior(
    prior: Posterior,
    examples: Sequence[Example],
    rounds: int,
    failure_probability: float,
    updates: int,
    seed: int,
    on_step: Callable,
) -> Posterior:
    """Minimise loss + sqrt((KL + complexity) / 2n), Pinsker's relaxation of the bound, in scaled units."""
    count = len(examples)
    complexity = confidence_bounds.compute_complexity_term(len(examples), failure_probability)

    def create_posterior(parameters: Any) -> Posterior:
        return prior._replace(shift=parameters[0], log_scale=parameters[1])

    def compute_objective(parameters: Any, algebra: Algebra, batch: Batch, key: Array) -> tuple[Array, Trace]:
        noise = jax.random.normal(jax.random.wrap_key_data(key, impl="threefry2x32"), prior.shift.shape)
        # The rounds clip each problem's gradient in units of digits, so the sum is scaled to a mean only in the
        # backward pass.
        fixed = jax.lax.stop_gradient(parameters)
        rescaled = fixed + (parameters - fixed) / (LOSS_DIGITS * batch.weight.sum())
        tensors = create_posterior(rescaled).compute_tensors(noise)
        trace = unroll_rounds(algebra, batch, tensors, rounds)
        state = create_initial_state(algebra, batch, tensors)
        initial = jnp.sqrt(algebra.sum_by_problem(state.residual**2 + (state.w - state.z) ** 2) + 1e-30)
        digits = jnp.nan_to_num(jnp.log10(trace.merit[-1] / initial + 10.0**-LOSS_DIGITS)).clip(max=0.0)
        divergence = create_posterior(parameters).compute_divergence()
        return digits @ batch.weight + jnp.sqrt((divergence + complexity) / (2 * count)), trace

    # The KL term has this curvature near the prior. Step sizes of 1 / (curvature t) then average the noise.
    curvature = 1.0 / math.sqrt(8.0 * count * complexity)
    sgd = optax.sgd(lambda step: 1.0 / (curvature * (step + 20.0)))
    transformation = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(10.0 * curvature), sgd)
    parameters = np.stack([prior.shift, prior.log_scale])
    descent = optimizer.GradientDescent(
        compute_objective,
        transformation,
        parameters,
        examples,
        seed,
        _BATCH_ROW_COUNT,
        get_tensors=lambda values: create_posterior(values).compute_tensors(0),
    )
    for _ in range(updates):
        descent.take_step()
        on_step()
    return create_posterior(descent.parameters) if np.isfinite(descent.parameters).all() else prior
