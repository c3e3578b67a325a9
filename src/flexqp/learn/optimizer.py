"""Gradient descent on a policy's weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from flexqp.learn.batches import Batch, CallbackAlgebra, HostAlgebra
from flexqp.learn.episodes import Example
from flexqp.learn.losses import LOSSES, weight_by_cg_work
from flexqp.learn.unrolling import Trace, unroll_rounds
from flexqp.policy import formulas
from flexqp.policy.weights import Policy, get_tensor_shapes
from flexqp.unfolded.rounds import Algebra, Tensors

Objective = Callable[[Any, Algebra, Batch, Array], tuple[Array, Trace]]
"""Maps parameters, a batch and a random key to the loss, summed over the batch's problems, and the trace."""

_BATCH_SLOT_COUNT = 64  # The problems in a batch, including one for the padding.


class StepResult(NamedTuple):
    policy: Policy
    loss: float
    rounds: float  # The batch's mean round count to a merit of 1e-6.


def create_random_gates(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    gates = rng.standard_normal(shape) / np.sqrt(shape[1])
    gates[:, -1] = (0.0, 1.0, 0.0, 0.0)  # The biases. The forget gate starts open.
    return gates


def create_initial_policy(seed: int, hidden_sizes: tuple[int, ...], steps: int) -> Policy:
    """Return a policy with random gates, and output layers that approximate the hand-written rule."""
    rng = np.random.default_rng(seed)
    tensors = {name: np.zeros(shape) for name, shape in get_tensor_shapes(hidden_sizes, steps).items()}
    for name, tensor in tensors.items():
        if name.endswith("gates"):
            tensor[:] = create_random_gates(rng, tensor.shape)
    for name, bias in (("inequality", (0.0, 1.0, 1.0)), ("equality", (1.5, 0.0, 1.0))):
        tensors[f"{name}.head"][0, [3, 4]] = -0.6, 0.6
        tensors[f"{name}.head"][:, -1] = bias
    tensors["relaxation.head"][:, -1] = tensors["first_relaxation"][:] = 0.5
    tensors["start"][[formulas.COLD_EQUALITY, formulas.WARM_ACTIVE, formulas.WARM_INACTIVE]] = 1.5, 1.0, -1.0
    return Policy(tensors)


@functools.lru_cache
def create_adam(learning_rate: float, updates: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.1 * learning_rate, learning_rate, updates // 30, updates, 0.02 * learning_rate
    )
    return optax.chain(optax.zero_nans(), optax.clip_by_global_norm(100.0), optax.adam(schedule, b2=0.99))


@functools.lru_cache
def create_objective(
    loss: str, rounds: int, floor: float, uses_cg: bool = False, unroll_rounds: Any = unroll_rounds
) -> Objective:
    """Return the loss `LOSSES[loss]` summed over the rounds. With `uses_cg`, rounds are weighted by their CG work."""

    def compute_loss(tensors: Any, algebra: Algebra, batch: Batch, key: Array) -> tuple[Array, Trace]:
        trace = unroll_rounds(algebra, batch, tensors, rounds)
        values = LOSSES[loss](algebra, batch, trace, floor)
        if uses_cg:
            values = weight_by_cg_work(algebra, batch, trace, values)
        return jnp.nan_to_num(values.sum(axis=0)) @ batch.weight, trace

    return compute_loss


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_update(
    objective: Objective, transformation: Any, parameters: Any, optimizer_state: Any, batch: Batch, key: Array
) -> Any:
    """Take one gradient step. The static arguments are cached, so a second training does not recompile this."""
    differentiate = jax.value_and_grad(objective, has_aux=True)
    (loss, trace), gradient = differentiate(parameters, CallbackAlgebra(batch), batch, key)
    step, optimizer_state = transformation.update(gradient, optimizer_state)
    round_counts = 1 + (jax.lax.cummin(trace.merit) > 1e-6).sum(axis=0)
    metrics = jnp.stack([loss, round_counts @ batch.weight]) / batch.weight.sum().clip(1.0)
    return optax.apply_updates(parameters, step), optimizer_state, metrics


class GradientDescent:
    """Minimises an objective over random batches. Its state is `parameters`, `optimizer_state` and `step_count`."""

    def __init__(
        self,
        objective: Objective,
        transformation: optax.GradientTransformation,
        parameters: Any,
        examples: Sequence[Example],
        seed: int,
        batch_rows: int,
        is_supervised: bool = False,
        get_tensors: Callable[[Any], Tensors] = dict,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`is_supervised` adds reference solutions to the batches. `get_tensors` maps parameters to policy tensors."""
        self.parameters = parameters
        self.optimizer_state = transformation.init(parameters)
        self.step_count = 0
        self._examples, self._seed, self._get_tensors = examples, seed, get_tensors
        self._compute_update = functools.partial(_compute_update, objective, transformation)
        max_row_count = max(sum(problem.sizes) for _, problem in examples)
        capacity = max(max_row_count, min(batch_rows, _BATCH_SLOT_COUNT * max_row_count))
        self._host = HostAlgebra(capacity, _BATCH_SLOT_COUNT, is_supervised, settings)

    @property
    def policy(self) -> Policy:
        return Policy(self._get_tensors(self.parameters))

    def take_step(self) -> StepResult:
        rng = np.random.default_rng([self._seed, self.step_count])
        batch_examples = (self._examples[k] for k in rng.integers(len(self._examples), size=_BATCH_SLOT_COUNT))
        batch = self._host.pack(batch_examples, self.policy)
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        with jax.enable_x64():
            updated = self._compute_update(self.parameters, self.optimizer_state, batch, key)
        self.parameters, self.optimizer_state, metrics = jax.device_get(updated)
        self.step_count += 1
        return StepResult(self.policy, *metrics.tolist())
