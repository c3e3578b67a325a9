"""Polishing, and the decisions between FlexQP's rounds."""

import numpy as np
import pytest
from known_solutions import assert_optimal, find_errors, generate_cases

from flexqp import Policy, Solver, families, solve
from flexqp.policy import decision
from flexqp.policy.weights import VERSION_1_POLICY_PATH


def create_policy(polish=-1.0, log2_factorizations=0.0, log2_step_factor=0.0, fall_back=-1.0):
    """Return a policy whose decisions are constant."""
    tensors = decision.create_plain_schedule_tensors()
    tensors["schedule.head"][:, -1] = polish, log2_factorizations, log2_step_factor, 0.0
    tensors["fallback.head"][:] = 0.0
    tensors["fallback.head"][:, -1] = fall_back
    return Policy(Policy.load(VERSION_1_POLICY_PATH).tensors | tensors)


@pytest.mark.parametrize("policy", ["default", "adaptive", VERSION_1_POLICY_PATH])
def test_polishing_saves_steps_under_every_policy(policy):
    problems = [families.masses(seed) for seed in range(8)]
    results = [solve(problem, policy=policy) for problem in problems]
    for problem, result in zip(problems, results, strict=True):
        assert_optimal(problem, result)
    plain_count = sum(solve(problem, policy=create_policy()).iterations for problem in problems)
    assert sum(result.iterations for result in results) < plain_count


def test_an_unchanged_active_set_costs_one_step_and_no_factorization():
    problem = families.masses(0)
    solver = Solver(problem, policy=create_policy(polish=1.0, log2_factorizations=4.0))
    first = solver.solve()
    solver.update(b=(b := 1.0001 * problem.b))
    result = solver.solve()
    assert_optimal(problem.replace(b=b), result)
    assert np.count_nonzero(abs(first.y_bound) > 1e-6) > 0
    assert (result.iterations, result.factorizations) == (1, 0)


def test_failed_polishing_leaves_the_rounds_unchanged():
    def collect_merits(policy):
        solver, merits = Solver(families.svm(0), policy=policy, method="flexqp"), []
        solver.solve_with_callback(lambda driver: merits.append(driver.workspace.monitor.merit), True)
        return merits[1:]

    merits = collect_merits(create_policy(polish=1.0))
    assert len(merits) >= 2 and merits[:2] == collect_merits(create_policy())[:2]  # Later polishing succeeds.


@pytest.mark.parametrize(
    "decisions",
    [
        {"polish": 1.0, "log2_factorizations": 9.0},
        {"polish": 1.0, "log2_step_factor": -9.0},
        {"log2_step_factor": 9.0},
        {"fall_back": 1.0},
    ],
)
def test_no_constant_decision_changes_the_solution(decisions):
    assert find_errors(generate_cases(range(160_000, 160_150)), policy=create_policy(**decisions)) == {}


def test_only_the_automatic_method_falls_back():
    problem, policy = families.svm(0), create_policy(fall_back=1.0)
    for method, expected_method in (("auto", "interior"), ("flexqp", "flexqp")):
        assert_optimal(problem, result := solve(problem, policy=policy, method=method))
        assert result.method == expected_method


@pytest.mark.parametrize("max_iterations", [12, 16, 17, 20])
def test_short_solves_converge_although_polishing_always_fails_at_first(max_iterations):
    policy = create_policy(polish=1.0, log2_factorizations=4.0)
    solver = Solver(problem := families.svm(0), policy=policy, max_iterations=max_iterations)
    assert_optimal(problem, [solver.solve() for _ in range(200)][-1])


def test_the_error_of_a_vertex_multiplier_does_not_narrow_the_face_of_least_violation():
    """An immediate fallback sends these to the recovery stages, whose linear programs the active-set method solves."""
    assert find_errors(generate_cases([501_525, 502_769, 503_331]), policy=create_policy(fall_back=1.0)) == {}
