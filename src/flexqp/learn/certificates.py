"""`certify`: statistical guarantees for a policy on problems from the same distribution as the given ones."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.calls import get_entry_point
from flexqp.learn import posterior
from flexqp.learn.arguments import (
    MAX_ROUNDS,
    check_convex,
    check_count,
    check_fraction,
    create_progress_bar,
    resolve_policy,
)
from flexqp.learn.confidence_bounds import compute_min_success_rate, compute_pac_bayes_bound
from flexqp.learn.episodes import Episode, collect_episodes, convert_to_examples
from flexqp.learn.evaluation import FINAL_STATUSES, replay_episode
from flexqp.learn.independence import check_sample
from flexqp.learn.posterior import LOSS_DIGITS, Posterior
from flexqp.learn.residuals import compute_kkt_residual, compute_relative_error, solve_reference, stack_multipliers
from flexqp.policy.weights import Policy
from flexqp.qp.configuration import compile_settings
from flexqp.qp.solver import Solver
from flexqp.qp.training_access import replace_options
from flexqp.result import Result
from flexqp.settings import Settings

_MAX_ITERATIONS = 2000  # For each solve that provides a sampled policy with its warm start.
_UNREACHABLE_TOLERANCE = 1e-14  # Prevents termination before the last round.


class Bound(NamedTuple):
    measured: float  # The mean loss on the given problems.
    bound: float  # An upper bound on the expected loss.


@dataclasses.dataclass(frozen=True)
class Guarantees:
    """Three statements about new problems from the same distribution. Each one holds with probability `confidence`.

    Attributes:
        problems: The number of independent problems or episodes.
        successes: How many of them reached a final status within `factorizations`, at `tolerance`.
        success_rate: A lower bound on the probability of such a success, for the solver call in `call`.
        log_loss: The log-scale loss after `rounds` rounds of FlexQP, with weights from `posterior.sample`.
        relative_error: The relative error at the same point.
        divergence: The KL divergence of `posterior` from the prior.
        draws: The number of solves with sampled weights.
    """

    problems: int
    confidence: float
    tolerance: float
    factorizations: int
    successes: int
    success_rate: float
    rounds: int
    log_loss: Bound
    relative_error: Bound
    divergence: float
    draws: int
    call: str
    posterior: Posterior = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        prefix, loss, error = f"With {100 * self.confidence:.10g}% confidence", self.log_loss, self.relative_error
        paragraphs = [
            f"The deployed solver: {self.call}",
            f"{prefix}, at least {_round_towards(100 * self.success_rate, 1, ROUND_FLOOR)}% of such problems reach "
            f"{_format_tolerance(self.tolerance)} within {self.factorizations} factorisations. "
            f"Here {self.successes:,} of {self.problems:,} did.",
            'The sampled policy under method="flexqp", whose weights are drawn for each problem from a Gaussian near '
            f"the deployed ones (KL {self.divergence:.2f}). These two bounds cover its rounds without polishing, "
            "and not the deployed weights.",
            f"{prefix}, its expected log-scale loss after {self.rounds} rounds is at most "
            f"{_round_towards(loss.bound, 3, ROUND_CEILING)} (measured {loss.measured:.3f}): on average the residual "
            f"decreases by at least {_round_towards(LOSS_DIGITS * (1 - loss.bound), 1, ROUND_FLOOR)} digits.",
            f"{prefix}, its expected relative error is at most {_round_towards(error.bound, 4, ROUND_CEILING)} "
            f"(measured {error.measured:.1e}).",
        ]
        min_bound = compute_pac_bayes_bound(0.0, self.draws, self.divergence, self.problems, 1 - self.confidence)
        if error.measured < 0.1 * min_bound:
            paragraphs[-1] += f" This says nothing about errors so small: the bound for zero error is {min_bound:.4f}."
        return "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)


def _round_towards(value: float, decimals: int, direction: str) -> Decimal:
    """Round in a fixed `direction`, so that rounding never tightens a bound."""
    return Decimal(value).quantize(Decimal(10) ** -decimals, direction)


def _format_tolerance(tolerance: float) -> str:
    return np.format_float_scientific(tolerance, trim="-", exp_digits=1)


def _format_call(policy: Any, tolerance: float, settings: Mapping[str, Any]) -> str:
    keywords = [f"{name}={_format_tolerance(tolerance)}" for name in ("eps_abs", "eps_rel")]
    if policy is not None:
        keywords.append("policy=policy" if isinstance(policy, Policy) else f"policy={os.fspath(policy)!r}")
    keywords += [f"{name}={value!r}" for name, value in settings.items()]
    return f"flexqp.solve(problem, {', '.join(keywords)})"


def certify(
    problems: Any,
    policy: Any = None,
    *,
    rounds: int = 2,
    factorizations: int = 6,
    tolerance: float = 1e-6,
    confidence: float = 0.99,
    spread: float = 0.005,
    updates: int = 100,
    draws: int = 20_000,
    seed: int = 0,
    progress: bool = True,
    method: str = "auto",
    kkt: str = "auto",
) -> Guarantees:
    """Bound the solver's performance on new problems from the distribution of `problems`.

    The options must be chosen before `problems` are inspected.

    Args:
        problems: Independent problems or episodes that `policy` was not trained on, in any form that `train` accepts.
        policy: "default", a `Policy` or its file. With None, `success_rate` is that of a solve without `policy=`, and
            the other bounds are for the bundled policy.
        rounds: The round count after which the losses are bounded.
        factorizations: The factorisation limit of a success.
        tolerance: `eps_abs` and `eps_rel` of a success.
        confidence: The probability with which each statement holds.
        spread: The standard deviation of the Gaussian prior about the policy's weights.
        updates: The gradient steps that fit the posterior to the PAC-Bayes bound.
        draws: The minimum number of solves with sampled weights.
        seed: The seed of the sampled steps and weights.
        progress: Whether to show a progress bar on a terminal.
        method: The `method` of the solve that `success_rate` is for.
        kkt: The `kkt` of that solve.

    Returns:
        The bounds. `str` states them in sentences.

    Raises:
        ValueError: An option is out of range, or `problems` are too few, duplicated, non-convex or trained on.
    """
    check_count("rounds", rounds, 1, MAX_ROUNDS)
    check_count("factorizations", factorizations, 0, _MAX_ITERATIONS)
    check_count("updates", updates, 0, 10**9)
    check_count("draws", draws, 1, 10**9)
    check_count("seed", seed, 0, 2**32 - 1)
    for name, fraction in (("tolerance", tolerance), ("confidence", confidence), ("spread", spread)):
        check_fraction(name, fraction)
    weights = resolve_policy("default" if policy is None else policy)
    choices = {name: value for name, value in (("method", method), ("kkt", kkt)) if value != "auto"}
    settings: dict[str, Any] = {"eps_abs": tolerance, "eps_rel": tolerance, **choices}
    Settings(**settings)  # Raises for an invalid `method` or `kkt`.
    if policy is not None:  # The keyword itself affects the choice of method, so it is passed only if it was given.
        settings["policy"] = weights
    episodes, failure_probability = collect_episodes(problems), 1 - confidence
    check_sample(episodes, weights)

    rng = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])  # Independent of the training's streams.
    # One random step of each episode is evaluated. The steps before it provide its warm start.
    samples = [episode[: 1 + rng.integers(len(episode))] for episode in episodes]
    check_convex(samples, {})
    sample_count, repeat_count = len(samples), math.ceil(draws / len(samples))
    success_count = sum(is_success(sample, settings, factorizations) for sample in samples)

    with create_progress_bar(progress) as bar:
        advance_fit = partial(bar.advance, bar.add_task("Training on the bound", total=updates))
        advance_sampling = partial(bar.advance, bar.add_task("Sampling", total=sample_count))
        examples = [convert_to_examples([sample[-2:]])[-1] for sample in samples]
        prior = posterior.create_prior(weights, spread)
        fitted = posterior.fit_posterior(prior, examples, rounds, failure_probability, updates, seed, advance_fit)
        means = estimate_mean_losses(fitted, samples, rounds, tolerance, repeat_count, rng, advance_sampling)
    divergence, draw_count = max(float(fitted.compute_divergence()), 0.0), sample_count * repeat_count
    log_loss, relative_error = (
        Bound(mean, compute_pac_bayes_bound(mean, draw_count, divergence, sample_count, failure_probability))
        for mean in means
    )
    return Guarantees(
        problems=sample_count,
        confidence=confidence,
        tolerance=tolerance,
        factorizations=factorizations,
        successes=success_count,
        success_rate=compute_min_success_rate(success_count, sample_count, failure_probability),
        rounds=rounds,
        log_loss=log_loss,
        relative_error=relative_error,
        divergence=divergence,
        draws=draw_count,
        call=_format_call(policy, tolerance, choices),
        posterior=fitted,
    )


def _advance_to_last_step(sample: Episode, settings: Mapping[str, Any]) -> tuple[Solver, Result | None]:
    """Return a solver loaded with the last problem of `sample`, and the result that warm-starts it, if any."""
    solvers, result = replay_episode(sample, **settings), None
    for _ in sample[1:]:
        result = next(solvers).solve()
    is_warm = len(sample) > 1 and sample[-2].sizes == sample[-1].sizes
    return next(solvers), result if is_warm else None


def is_success(sample: Episode, settings: Mapping[str, Any], max_factorizations: int) -> bool:
    """Return True if a solver with exactly these `settings` finishes the last problem within `max_factorizations`."""
    result = _advance_to_last_step(sample, settings)[0].solve()
    return result.status in FINAL_STATUSES and result.factorizations <= max_factorizations


def compute_log_scale_loss(residual: float, initial_residual: float) -> float:
    """Return 1 at or above `initial_residual`, decreasing linearly in log10(residual) to 0 at 1e-10 times it."""
    if residual <= 10.0**-LOSS_DIGITS * initial_residual < math.inf:
        return 0.0
    if residual < initial_residual < math.inf:
        return 1.0 + math.log10(residual / initial_residual) / LOSS_DIGITS
    return 1.0


def _compute_losses(
    sample: Episode, reference: Result, policy: Policy, rounds: int, tolerance: float
) -> tuple[float, float]:
    settings = {"method": "flexqp", "eps_abs": tolerance, "eps_rel": tolerance, "max_iterations": _MAX_ITERATIONS}
    solver, previous = _advance_to_last_step(sample, settings | {"policy": policy})
    step_count = rounds * policy.tensors["first_relaxation"].shape[1]
    limits: dict[str, Any] = {
        "eps_abs": _UNREACHABLE_TOLERANCE,
        "eps_rel": _UNREACHABLE_TOLERANCE,
        "max_iterations": step_count,
    }
    get_entry_point(replace_options)(solver.driver, compile_settings(dataclasses.replace(solver.settings, **limits)))
    result, problem = solver.solve(), sample[-1]
    if previous is None:
        initial_point = np.zeros(problem.n), np.zeros(sum(problem.sizes))
    else:
        initial_point = previous.x, stack_multipliers(previous)
    initial_residual = compute_kkt_residual(problem.standard_form, *initial_point)
    residual = compute_kkt_residual(problem.standard_form, result.x, stack_multipliers(result))
    return compute_log_scale_loss(residual, initial_residual), compute_relative_error(result, reference)


def estimate_mean_losses(
    weights: Posterior,
    samples: Sequence[Episode],
    rounds: int,
    tolerance: float,
    repeat_count: int,
    rng: np.random.Generator,
    on_sample: Callable[[], Any] = lambda: None,
) -> list[float]:
    """Return the mean log-scale loss and relative error on each sample's last problem, with new weights per solve."""
    total = np.zeros(2)
    for sample in samples:
        reference = solve_reference(sample[-1])
        for _ in range(repeat_count):
            total += _compute_losses(sample, reference, weights.sample(rng), rounds, tolerance)
        on_sample()
    return (total / (len(samples) * repeat_count)).clip(0.0, 1.0).tolist()
