"""Evolution strategies on the compiled solver's modelled work.

Unlike the unrolled loss, that work includes early termination, factorisation reuse and the fallback method.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point
from flexqp.learn.episodes import Example
from flexqp.learn.evaluation import FINAL_STATUSES, estimate_setup_work, load_example, solve_and_estimate_work
from flexqp.policy.weights import Policy
from flexqp.qp.training_access import scale_factorization_work


class EvolutionOptions(NamedTuple):
    """The defaults suit one family of problems."""

    pair_count: int = 32  # Antithetic pairs per generation.
    examples_per_pair: int = 1
    noise_std: float = 0.08
    schedule_noise_std: float = 0.15  # These two are larger, because a decision changes only at a threshold.
    fallback_noise_std: float = 0.15
    step_size: float = 0.25  # In standard deviations of the noise, for a normalised gradient estimate.
    momentum: float = 0.8
    failure_penalty: float = 1.0  # Added to the log cost of a solve without a final status.
    fallback_penalty: float = 0.0  # Added to the log cost of a solve that another method finishes.
    max_factorization_weight: float = 1.0  # Half of the samples multiply the work of a factorisation by up to this.


class EvolutionStrategy:
    """Minimises the mean log cost of `examples` over `generation_count` generations.

    Its state is `weights`, `velocity` and `generation`. `probabilities` are those of sampling each example.
    """

    def __init__(
        self,
        policy: Policy,
        examples: Sequence[Example],
        settings: Mapping[str, Any],
        generation_count: int,
        seed: int,
        options: EvolutionOptions,
        probabilities: Vector | None = None,
    ) -> None:
        self._examples, self._settings, self._probabilities = examples, settings, probabilities
        self._generation_count, self._seed, self._options = generation_count, seed, options
        self._shapes = {name: tensor.shape for name, tensor in sorted(policy.tensors.items())}
        self.weights = np.concatenate([policy.tensors[name].ravel() for name in self._shapes]).astype(float)
        decision_stds = {"schedule": options.schedule_noise_std, "fallback": options.fallback_noise_std}
        noise_stds = [decision_stds.get(name.partition(".")[0], options.noise_std) for name in self._shapes]
        self._noise_std = np.repeat(noise_stds, [math.prod(shape) for shape in self._shapes.values()])
        self.velocity, self.generation = np.zeros(self.weights.size), 0

    def _create_policy(self, weights: Vector) -> Policy:
        parts = np.split(weights, np.cumsum([math.prod(shape) for shape in self._shapes.values()])[:-1])
        return Policy(
            {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}
        )

    def take_step(self) -> Policy:
        """Run one generation, and return the new policy."""
        options, rng = self._options, np.random.default_rng([self._seed, self.generation, 1])
        gradient = np.zeros(self.weights.size)
        shape = options.pair_count, options.examples_per_pair
        for indices in rng.choice(len(self._examples), shape, p=self._probabilities):
            noise = rng.standard_normal(self.weights.size)
            pair = [self._create_policy(self.weights + sign * self._noise_std * noise) for sign in (1, -1)]
            for index in indices:
                example, weight = self._examples[index], options.max_factorization_weight ** max(rng.uniform(-1, 1), 0)
                positive, negative = (compute_log_cost(p, example, self._settings, options, weight) for p in pair)
                gradient += noise * min(max(positive - negative, -1.0), 1.0)  # Clipped, so that no outlier dominates.
        self.velocity = self.velocity + (1 - options.momentum) * (gradient / (gradient.std() or 1.0) - self.velocity)
        decay = min(1.0, 2 - 2 * self.generation / self._generation_count)  # Linear, over the second half.
        self.weights = self.weights - options.step_size * decay * self._noise_std * self.velocity
        self.generation += 1
        return self._create_policy(self.weights)


def compute_log_cost(
    policy: Policy,
    example: Example,
    settings: Mapping[str, Any],
    options: EvolutionOptions,
    factorization_weight: float = 1.0,
) -> float:
    """Return the logarithm of the modelled nanoseconds of the example's solve, plus the penalties of `options`."""
    solver = load_example(example, policy, settings)
    get_entry_point(scale_factorization_work)(solver.driver, factorization_weight)
    result, work = solve_and_estimate_work(solver)
    penalty = options.failure_penalty * (result.status not in FINAL_STATUSES)
    return (
        math.log(work + estimate_setup_work(solver)) + penalty + options.fallback_penalty * (result.method != "flexqp")
    )
