"""The generators and the fit of the fallback network, which the bundled policy's recipe uses."""

import numpy as np
import pytest
from known_solutions import assert_optimal

from flexqp import Policy, Solver, solve
from flexqp.learn.evaluation import estimate_setup_work, solve_and_estimate_work
from flexqp.learn.pretraining import degenerate_problems, stopping
from flexqp.policy import decision


def measure_log_work(problem, policy):
    solver = Solver(problem, policy=policy)
    result, work = solve_and_estimate_work(solver)
    assert_optimal(problem, result)
    return np.log(work + estimate_setup_work(solver))


@pytest.mark.parametrize("generate", dict.fromkeys(degenerate_problems.GENERATORS))
def test_degenerate_problems_are_solved(generate):
    for seed in range(10):
        assert_optimal(problem := generate(np.random.default_rng([seed, 7])), solve(problem, policy="default"))


def test_the_fitted_fallback_network_reduces_the_work_on_new_problems():
    rng = np.random.default_rng(1)
    problems = [degenerate_problems.generate_l1_proximal_example(rng, 2.0)[1] for _ in range(60)]
    tensors = Policy.default().tensors | decision.create_plain_schedule_tensors()
    measurements = [stopping.measure_stopping_costs((None, p), Policy(tensors), {}, rng) for p in problems[:40]]
    fitted = Policy(tensors | stopping.fit_fallback_network(measurements, 0.0, 0))
    gains = [
        measure_log_work(problem, Policy(tensors)) - measure_log_work(problem, fitted) for problem in problems[40:]
    ]
    assert np.mean(gains) > 0.1
