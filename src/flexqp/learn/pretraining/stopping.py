"""The training of the fallback network, as an optimal stopping problem.

The decision does not affect the rounds before it. So the cost of falling back after each round is measured once, and
gradient descent minimises the expected cost, in which every wasted round counts.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from flexqp._jit.calls import get_entry_point
from flexqp.learn.episodes import Example
from flexqp.learn.evaluation import estimate_setup_work, solve_and_estimate_work
from flexqp.learn.optimizer import create_adam, create_random_gates
from flexqp.policy import formulas
from flexqp.policy.decision import DECISION_FEATURE_COUNT, create_rule_tensors
from flexqp.policy.weights import Policy
from flexqp.qp import training_access
from flexqp.qp.admm.options import OPTIONS as ADMM_OPTIONS
from flexqp.qp.driver import Driver
from flexqp.qp.solver import Solver
from flexqp.unfolded.rounds import run_lstm_step

_MAX_ROUNDS = ADMM_OPTIONS.max_rounds_before_fallback
_MEASURED_ROUNDS = (*range(1, 9), 10, 12, 15, 19, 24, 31, _MAX_ROUNDS)  # The costs between them are interpolated.
_PREDECESSOR_ROUNDS = (5, _MAX_ROUNDS)  # So that warm starts come from both methods.
_GROUP_LIMITS = (0, 3, 6, 15, _MAX_ROUNDS)
_HIDDEN_COUNT, _INITIAL_LOGIT = 4, -2.0
_UPDATE_COUNT, _LEARNING_RATE, _WEIGHT_DECAY = 1000, 0.05, 1e-5


class StoppingProblem(NamedTuple):
    """The rounds of one solve, or with a leading axis, of many."""

    features: Any  # [rounds, features]
    is_reached: Any  # Whether the solve has a decision after each round.
    fallback_costs: Any  # The log of the work if it falls back there, over the work if it never does.
    ends_in_fallback: Any


def _solve_with_round_limit(solver: Solver, round_limit: int) -> tuple[float, bool, list[Any]]:
    """Fall back after `round_limit` decisions. Return the work, whether FlexQP failed, and the decisions' features."""
    history: list[Any] = []

    def record_decision(driver: Driver) -> None:
        features = np.empty(DECISION_FEATURE_COUNT)
        if get_entry_point(training_access.read_decision_features)(driver, features) == len(history) + 1:
            history.append(features)
            if len(history) == round_limit:
                get_entry_point(training_access.request_fallback)(driver)

    result, work = solve_and_estimate_work(solver, record_decision)
    return work + estimate_setup_work(solver), result.method != "flexqp", history


def measure_stopping_costs(
    example: Example, policy: Policy, settings: Mapping[str, Any], rng: np.random.Generator
) -> StoppingProblem:
    (previous, problem), predecessor_limit = example, int(rng.choice(_PREDECESSOR_ROUNDS))
    tensors = policy.tensors | {name: 0 * rule for name, rule in create_rule_tensors().items() if "fallback" in name}
    policy_without_fallback = Policy(tensors)

    def solve_example(round_limit: int) -> tuple[float, bool, list[Any]]:
        solver = Solver(previous or problem, policy=policy_without_fallback, **settings)
        if previous is not None:
            _solve_with_round_limit(solver, predecessor_limit)
            solver.load(problem)
        return _solve_with_round_limit(solver, round_limit)

    final_work, ends_in_fallback, history = solve_example(_MAX_ROUNDS)
    features, rounds = np.zeros((_MAX_ROUNDS, DECISION_FEATURE_COUNT)), np.arange(1, _MAX_ROUNDS + 1)
    features[: len(history)] = np.reshape(history, (-1, DECISION_FEATURE_COUNT))
    limits = sorted({min(limit, max(len(history), 1)) for limit in _MEASURED_ROUNDS})
    costs = np.interp(rounds, limits, [np.log(solve_example(limit)[0] / final_work) for limit in limits])
    return StoppingProblem(features, rounds <= len(history), costs, ends_in_fallback)


def _compute_expected_cost(tensors: Any, problems: StoppingProblem, fallback_penalty: float) -> Array:
    """Return the total log cost, if the network's output is the logit of the probability of falling back."""

    def decide(carry: Any, inputs: Any) -> tuple[Any, Array]:
        (lstm_state, survival), (features, is_reached, cost) = carry, inputs
        logit, lstm_state = run_lstm_step(tensors, "fallback", formulas.compress_feature(features.T), lstm_state)
        probability = survival * is_reached * jax.nn.sigmoid(logit[0])
        return (lstm_state, survival - probability), probability * (cost + fallback_penalty)

    zeros = jnp.zeros((len(tensors["fallback.gates"]), len(problems.features)), jnp.float32)
    by_round = [jnp.asarray(part, jnp.float32).swapaxes(0, 1) for part in problems[:3]]
    (_, survival), costs = jax.lax.scan(decide, ((zeros, zeros), 1.0 + zeros[0]), by_round)
    return (costs.sum(axis=0) + survival * problems.ends_in_fallback * fallback_penalty).sum()


def _stack_by_length(problems: Sequence[StoppingProblem]) -> list[StoppingProblem]:
    """Return groups of problems with similar round counts, without their unused rounds. Most solves are short."""
    stacked = StoppingProblem._make(map(np.array, zip(*problems, strict=True)))
    lengths, groups = stacked.is_reached.sum(axis=1), []
    for low, high in itertools.pairwise(_GROUP_LIMITS):
        if (selected := (low < lengths) & (lengths <= high)).any():
            groups.append(
                StoppingProblem._make([*(part[selected, :high] for part in stacked[:3]), stacked[3][selected]])
            )
    return groups


def fit_fallback_network(problems: Sequence[StoppingProblem], fallback_penalty: float, seed: int) -> dict[str, Any]:
    """Return the network's tensors. `fallback_penalty` is added to the log cost of every solve that falls back."""
    adam, width = create_adam(_LEARNING_RATE, _UPDATE_COUNT), DECISION_FEATURE_COUNT + _HIDDEN_COUNT + 1
    gates, head = create_random_gates(np.random.default_rng(seed), (_HIDDEN_COUNT, width, 4)), np.zeros((1, width))
    head[0, -1] = _INITIAL_LOGIT
    tensors = {"fallback.gates": gates.astype(np.float32), "fallback.head": head.astype(np.float32)}

    def compute_loss(tensors: Any, groups: list[StoppingProblem]) -> Array:
        total_cost = sum(_compute_expected_cost(tensors, group, fallback_penalty) for group in groups)
        return total_cost / len(problems) + _WEIGHT_DECAY * optax.tree.norm(tensors, squared=True)

    @jax.jit
    def take_step(tensors: Any, adam_state: Any, groups: list[StoppingProblem]) -> Any:
        step, adam_state = adam.update(jax.grad(compute_loss)(tensors, groups), adam_state)
        return optax.apply_updates(tensors, step), adam_state

    adam_state, groups = adam.init(tensors), jax.device_put(_stack_by_length(problems))
    for _ in range(_UPDATE_COUNT):
        tensors, adam_state = take_step(tensors, adam_state, groups)
    return jax.device_get(tensors)
