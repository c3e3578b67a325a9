"""Confidence bounds on the mean of independent values in [0, 1]."""

import math

from scipy.special import betaincinv, rel_entr

MONTE_CARLO_FRACTION = 0.2  # The fraction of the failure probability assigned to the Monte Carlo estimate.


def invert_kl(mean: float, max_divergence: float) -> float:
    """Return the largest p with kl(mean, p) <= `max_divergence`, rounded up; kl is the Bernoulli KL divergence."""
    low, high = mean, 1.0
    for _ in range(60):
        middle = 0.5 * (low + high)
        is_within = rel_entr(mean, middle) + rel_entr(1.0 - mean, 1.0 - middle) <= max_divergence
        low, high = (middle, high) if is_within else (low, middle)
    return high


def compute_complexity_term(problem_count: int, failure_probability: float) -> float:
    """Return the term that Maurer's form of the PAC-Bayes theorem adds to KL(posterior, prior)."""
    return math.log(2.0 * math.sqrt(problem_count) / ((1.0 - MONTE_CARLO_FRACTION) * failure_probability))


def compute_pac_bayes_bound(
    mean: float, draw_count: int, divergence: float, problem_count: int, failure_probability: float
) -> float:
    """Return an upper bound on the sampled policy's expected loss, invalid with at most `failure_probability`.

    `mean` is over `draw_count` solves, equally many per problem, each with new weights. Given the problems they are
    independent, so the kl form of Hoeffding's inequality bounds the empirical loss. The PAC-Bayes theorem extends that
    to new problems. A union bound combines the two steps.
    """
    empirical_bound = invert_kl(mean, math.log(1.0 / (MONTE_CARLO_FRACTION * failure_probability)) / draw_count)
    return invert_kl(
        empirical_bound, (divergence + compute_complexity_term(problem_count, failure_probability)) / problem_count
    )


def compute_min_success_rate(success_count: int, trial_count: int, failure_probability: float) -> float:
    """Return the one-sided Clopper-Pearson bound, which exceeds the true rate with at most `failure_probability`."""
    return (
        float(betaincinv(success_count, trial_count - success_count + 1, failure_probability)) if success_count else 0.0
    )
