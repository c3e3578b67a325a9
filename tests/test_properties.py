"""Seeded problems with known solutions. FLEXQP_PROPERTY_CASES=20000 runs the first test on that many."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from known_solutions import Case, describe_error, find_errors, generate_case, generate_cases

from flexqp import Policy, solve

SETTINGS = pytest.mark.parametrize("settings", [{}, {"method": "active_set"}, {"policy": "default"}], ids=str)


def generate_transformed_cases(transform, seeds, status):
    return {seed: transform(generate_case(seed, status), np.random.default_rng(seed)) for seed in seeds}


def test_default_settings():
    case_count = int(os.environ.get("FLEXQP_PROPERTY_CASES", 1500))
    assert find_errors(generate_cases(range(case_count))) == {}


@pytest.mark.parametrize(
    "settings",
    [{"method": "interior"}, {"method": "active_set"}, {"policy": "default"}, {"kkt": "sparse"}, {"kkt": "dense"}],
    ids=str,
)
def test_other_settings(settings):
    assert find_errors(generate_cases(range(100_000, 100_400)), **settings) == {}


def test_flexqp_without_fallback_solves_every_strictly_convex_case():
    cases = {seed: case for seed, case in generate_cases(range(110_000, 110_400), "optimal").items() if case.is_unique}
    assert len(cases) > 100 and find_errors(cases, method="flexqp") == {}


def test_flexqp_without_fallback_is_correct_unless_it_used_every_iteration():
    max_iterations, limited_count = 5000, 0
    for seed, case in generate_cases(range(110_000, 110_200)).items():
        result = solve(case.build_problem(), method="flexqp", max_iterations=max_iterations)
        if result.status == "iteration_limit":
            assert result.iterations == max_iterations, seed
            limited_count += 1
        else:
            assert describe_error(case, result) == "", seed
    assert limited_count <= 10


def permute_rows(case, rng):
    return case.select_rows(rng.permutation(len(case.C)))


def duplicate_rows(case, rng):
    return case.select_rows(np.r_[np.arange(len(case.C)), rng.integers(len(case.C), size=10)])


def rescale_rows(case, rng):
    row_scale = np.where(case.C.any(axis=1), 10 ** rng.uniform(-8, 8, len(case.C)), 1.0)
    return dataclasses.replace(case, row_scale=row_scale)


def add_rounding_noise(case, rng):
    """P also gets noise, so that no variable can reduce the objective by growing to 1e17."""
    C = case.C + 1e-17 * rng.standard_normal(case.C.shape) * case.C.any(axis=1, keepdims=True)
    P, q = case.P + np.diag(1e-18 * rng.random(case.q.size)), case.q + 1e-17 * rng.standard_normal(case.q.size)
    return dataclasses.replace(case, P=P, q=q, C=C)


def move_solution_far_from_origin(case, rng):
    return case.translate_origin(1e3 * rng.standard_normal(case.x.size))


def move_solution_to_origin(case, rng):
    """The active bounds become rounding noise, which a large row scale would turn into a real violation."""
    case = case.translate_origin(case.x * (1 + 1e-16 * rng.integers(-2, 3, case.x.size)))
    return dataclasses.replace(case, row_scale=np.ones(len(case.C)))


@SETTINGS
@pytest.mark.parametrize(
    ("transform", "status", "first_seed", "case_count"),
    [
        (permute_rows, "optimal", 120_000, 200),
        (permute_rows, "infeasible", 120_000, 200),
        (duplicate_rows, "optimal", 130_000, 200),
        (rescale_rows, "optimal", 140_000, 200),
        (add_rounding_noise, "optimal", 190_000, 400),
        (add_rounding_noise, "infeasible", 190_000, 400),
        (move_solution_to_origin, "optimal", 200_000, 200),
        (move_solution_far_from_origin, "infeasible", 210_000, 100),
    ],
)
def test_a_transformation_preserves_the_solution(transform, status, first_seed, case_count, settings):
    cases = generate_transformed_cases(transform, range(first_seed, first_seed + case_count), status)
    assert find_errors(cases, **settings) == {}


@SETTINGS
@pytest.mark.parametrize(
    "group",
    [
        "large_multipliers",  # Their rounding error can hide a duality gap among the points of least violation.
        "large_row_with_noise",  # The noise distorts the scaling, so that the violated row appears negligible.
        "low_priority_rows",  # Some rows have a far lower priority than the violated one.
        "low_priority_rows_with_noise",
        "small_violation",  # The violated row is easily classified as satisfied.
        "small_slack",  # An inactive row is easily classified as active.
        "unbounded",  # The ray and its feasible point must be found whichever method runs first.
    ],
)
def test_stored_regressions(group, settings):
    with np.load(Path(__file__).parent / "data" / "regressions.npz") as archive:  # One record array for each case.
        records = {name: archive[name][()] for name in archive if name.rpartition("_")[0] == group}
    cases = {name: Case(**{field: record[field] for field in record.dtype.names}) for name, record in records.items()}
    assert cases and find_errors(cases, **settings) == {}


@pytest.mark.parametrize("weight_scale", [0.0, 1.0, 100.0, np.nan, np.inf])
def test_no_policy_changes_the_solution(weight_scale):
    shapes = {name: tensor.shape for name, tensor in Policy.default().tensors.items()}
    errors = {}
    for seed in range(150_000, 150_150):
        rng = np.random.default_rng(seed)
        policy = Policy({name: weight_scale * rng.standard_normal(shape) for name, shape in shapes.items()})
        errors |= find_errors(generate_cases([seed]), policy=policy)
    assert errors == {}


@SETTINGS
def test_the_same_input_gives_the_same_bits(settings):
    for case in generate_cases(range(160_000, 160_050)).values():
        first, second = (solve(case.build_problem(), **settings) for _ in range(2))
        assert (first.x.tobytes(), first.iterations) == (second.x.tobytes(), second.iterations)


def format_solutions():
    problems = [case.build_problem() for case in generate_cases(range(160_050, 160_080)).values()]
    return str([solve(problem, policy=policy).x.tolist() for problem in problems for policy in (None, "default")])


def test_another_process_gives_the_same_bits():
    """It loads the kernels from disk, and in another order than this one, which may have compiled them."""
    code = "import test_properties; print(test_properties.format_solutions())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == format_solutions()


@pytest.mark.parametrize(
    ("status", "field", "error_name"),
    [
        ("optimal", "x", "feasibility"),
        ("optimal", "y_ineq", "stationarity"),
        ("optimal", "y_bound", "complementarity"),
        ("infeasible", "x", "least violation"),
        ("unbounded", "ray", "ray"),
    ],
)
def test_the_check_detects_a_perturbed_result(status, field, error_name):
    detected_count = 0
    for seed, case in generate_cases(range(20), status).items():
        case = dataclasses.replace(
            case, row_scale=np.ones(len(case.C)), column_scale=np.ones(case.q.size), cost_scale=1
        )
        result = solve(case.build_problem())
        vector = getattr(result, field)
        vector += 1e-5 * max(1, abs(vector).max()) * np.random.default_rng(seed).standard_normal(vector.size)
        detected_count += error_name in describe_error(case, result)
    assert detected_count >= 15
