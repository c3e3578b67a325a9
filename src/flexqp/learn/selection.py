"""Model selection: the weights with the least modelled work on the validation problems."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from flexqp._jit.arrays import Vector
from flexqp.learn.episodes import Episode
from flexqp.learn.evaluation import evaluate_policy, time_policies
from flexqp.policy.weights import Policy

_MAX_WORK_RATIO = 0.97  # A smaller gain is within the error of the cost model.
_CONFIDENCE = 0.95

# The label and the format of each `SolveCost` field in the summary.
_SUMMARY_ROWS = {
    "factorizations": ("factorisations", ".2f"),
    "iterations": ("iterations", ".1f"),
    "cg_iterations": ("CG iterations", ".1f"),
    "failures": ("unsolved", ".1%"),
    "exact_penalties": ("exact on the policy's own penalties", ".1%"),
}


def is_significantly_less(works: Vector, initial_works: Vector) -> bool:
    """Return True if the total work is clearly lower, and a paired t-test on the log ratios confirms the gain."""
    if works.size < 2 or works.sum() > _MAX_WORK_RATIO * initial_works.sum():
        return False
    log_ratios = np.log1p(works) - np.log1p(initial_works)  # A solve that its warm start finishes has no work.
    standard_error = log_ratios.std(ddof=1) / math.sqrt(works.size)
    return bool(log_ratios.mean() + stdtrit(works.size - 1, _CONFIDENCE) * standard_error < 0)


class PolicySelection:
    """The best of the initial policy and the candidates so far, on the validation `episodes`."""

    def __init__(self, initial_policy: Policy, episodes: Sequence[Episode], settings: Mapping[str, Any]) -> None:
        self._episodes, self._settings = episodes, settings
        self.initial_policy = self.best_policy = initial_policy
        self.initial_cost, self._initial_works = evaluate_policy(initial_policy, episodes, settings)
        self.best_cost = self.initial_cost

    def add_candidate(self, policy: Policy) -> None:
        """Select `policy` if it is significantly better than the initial policy, and better than the best one."""
        cost, works = evaluate_policy(policy, self._episodes, self._settings)
        is_improvement = is_significantly_less(works, self._initial_works)
        if is_improvement and (cost.failures, cost.work) < (self.best_cost.failures, self.best_cost.work):
            self.best_policy, self.best_cost = policy, cost

    def format_summary(self) -> Iterator[str]:
        """Yield the lines of a table that compares the initial and the best policy."""
        policies = [self.initial_policy, self.best_policy, None]
        before, after, automatic = (1e3 * t for t in time_policies(policies, self._episodes, self._settings))
        yield f"{f'Means on {self._initial_works.size} validation problems':38}{'before':>10}{'after':>10}"
        yield f"{'time (ms)':38}{before:10.3f}{after:10.3f}"
        for name, (label, spec) in _SUMMARY_ROWS.items():
            if name != "cg_iterations" or self.initial_cost.cg_iterations:
                yield f"{label:38}{getattr(self.initial_cost, name):10{spec}}{getattr(self.best_cost, name):10{spec}}"
        if self.best_policy is self.initial_policy:
            yield "No weights were significantly faster in validation, so the starting weights are kept."
        if automatic < 0.9 * after:
            yield f"Without policy=, the solver selects its method itself, and takes only {automatic:.3f} ms here."
