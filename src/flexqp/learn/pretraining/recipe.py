"""The training recipe of the bundled policy, at the default tolerance.

Evolution strategies train the weights of format version 1 together with the schedule network. The fallback network is
fitted before and after that.
"""

import numpy as np

from flexqp.learn.episodes import Example
from flexqp.learn.evolution import EvolutionOptions, EvolutionStrategy, compute_log_cost
from flexqp.learn.optimizer import create_random_gates
from flexqp.learn.pretraining import curriculum, stopping
from flexqp.learn.pretraining.sqp_examples import generate_sqp_examples
from flexqp.policy.decision import create_rule_tensors
from flexqp.policy.weights import Policy, load_version_1_policy
from flexqp.qp.solver import solve
from flexqp.result import Status

SEED = 0
EXAMPLE_COUNT, SQP_EXAMPLE_COUNT, LARGE_EXAMPLE_COUNT = 3800, 400, 400
GENERATION_COUNT, SCHEDULE_HIDDEN_COUNT = 700, 3
FALLBACK_PENALTY = 0.35  # In log cost. FlexQP keeps a close case, because its solution is the better warm start.
# The examples are diverse, so the steps are small and the population is large.
EVOLUTION_OPTIONS = EvolutionOptions(
    pair_count=100,
    examples_per_pair=4,
    noise_std=0.025,
    schedule_noise_std=0.1,
    fallback_noise_std=0.0,
    step_size=0.06,
    fallback_penalty=0.1,
    max_factorization_weight=8.0,
)
_MAX_FULL_WEIGHT_WORK = 3e5  # Nanoseconds. Examples with more work are sampled less often in evolution.
_LARGE_EXAMPLE_WEIGHT = 3  # In the fit of the fallback network.
_LOG_INTERVAL = 100  # Steps.


def add_schedule_network(policy: Policy) -> Policy:
    """Return `policy` with a schedule network that equals the hand-written rule, but has random hidden units."""
    tensors = create_rule_tensors(SCHEDULE_HIDDEN_COUNT)
    tensors["schedule.gates"] = create_random_gates(np.random.default_rng(SEED), tensors["schedule.gates"].shape)
    return Policy(policy.tensors | tensors)


def fit_fallback(policy: Policy, examples: list[Example], large_examples: list[Example]) -> Policy:
    rng = np.random.default_rng(SEED)
    problems, large_problems = (
        [stopping.measure_stopping_costs(example, policy, {}, rng) for example in group]
        for group in (examples, large_examples)
    )
    problems += _LARGE_EXAMPLE_WEIGHT * large_problems
    return Policy(policy.tensors | stopping.fit_fallback_network(problems, FALLBACK_PENALTY, SEED))


def run_evolution(policy: Policy, examples: list[Example]) -> Policy:
    costs = np.exp([compute_log_cost(policy, example, {}, EVOLUTION_OPTIONS) for example in examples])
    sampling_weights = np.maximum(costs, _MAX_FULL_WEIGHT_WORK) ** -0.45
    probabilities = sampling_weights / sampling_weights.sum()
    strategy = EvolutionStrategy(policy, examples, {}, GENERATION_COUNT, SEED, EVOLUTION_OPTIONS, probabilities)
    for generation in range(1, GENERATION_COUNT + 1):
        policy = strategy.take_step()
        if generation % _LOG_INTERVAL == 0:
            print(f"generation {generation} of {GENERATION_COUNT}", flush=True)
    return policy


def _is_bounded(example: Example) -> bool:
    return solve(example[1]).status != Status.unbounded


def train_bundled_policy() -> Policy:
    examples = list(filter(_is_bounded, map(curriculum.generate_example, range(EXAMPLE_COUNT))))
    examples += generate_sqp_examples(SEED, SQP_EXAMPLE_COUNT)
    large_examples = list(filter(_is_bounded, map(curriculum.generate_large_example, range(LARGE_EXAMPLE_COUNT))))
    policy = add_schedule_network(load_version_1_policy())
    policy = run_evolution(fit_fallback(policy, examples, large_examples), examples + large_examples)
    recipe = {
        "command": "python -m flexqp.learn.bundle FILE",
        "seed": SEED,
        "examples": EXAMPLE_COUNT,
        "sqp_examples": SQP_EXAMPLE_COUNT,
        "large_examples": LARGE_EXAMPLE_COUNT,
        "generations": GENERATION_COUNT,
    }
    return Policy(fit_fallback(policy, examples, large_examples).tensors, recipe)
