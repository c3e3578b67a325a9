"""The benchmarks must reject invalid solutions, and must pass the same problem to every solver."""

import re

import numpy as np
import pytest

from benchmarks import unseen_families
from benchmarks.__main__ import main
from benchmarks.applied_families import create_prioritized_ik, generate_kinematics_steps
from benchmarks.check import Solution, StackedQP
from benchmarks.elastic import compute_reference
from benchmarks.options import PEERS, Options
from benchmarks.runners import create_peer_runners
from benchmarks.suites import batches, priorities
from benchmarks.timing import Runner, compare_solvers
from flexqp import Problem, solve, write
from flexqp.families import double_integrator


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (1, -1, ""),
        (0.9, -0.9, "primal"),
        (1, -0.9, "dual"),
        (2, -2, "gap"),
        (np.nan, -1, "primal"),
        (1, np.nan, "dual"),
    ],
)
def test_validation_names_the_residual(x, y, expected):
    error = StackedQP(Problem([[1]], [0], lb=1)).validate_solution(Solution(np.array([x], float), np.array([y], float)))
    assert error.split(" ")[0] == expected


def test_validation_rejects_a_multiplier_of_the_wrong_sign():
    assert StackedQP(Problem([[1]], [-2], lb=1)).validate_solution(Solution(np.ones(1), np.ones(1))).startswith("dual")


def test_a_faster_invalid_configuration_is_not_selected():
    runners = [Runner("peer", "wrong", lambda: (1.0, "off"), str), Runner("peer", "right", lambda: (2.0, ""), str)]
    assert compare_solvers(runners, budget=0)["peer"].setup == "right"


@pytest.mark.parametrize("name", unseen_families.FAMILIES)
def test_every_peer_solves_the_unseen_families(name):
    qp = StackedQP(unseen_families.FAMILIES[name](0))
    fastest = compare_solvers(create_peer_runners(qp, PEERS[:4], Options(eps=1e-7)), budget=0)
    assert {peer: runner.error for peer, runner in fastest.items()} == dict.fromkeys(PEERS[:4], "")


@pytest.mark.parametrize(
    ("suite", "only", "solvers"),
    [
        ("families", "masses/small", ["flexqp", "ADMM only", "daqp"]),
        ("policies", "masses/small", ["learned", "adaptive"]),
        ("unseen_policies", "whole_body/small", ["learned", "adaptive"]),
        ("infeasible", "masses/small", ["flexqp", "piqp"]),
        ("small_infeasible", "random_qp/10", ["flexqp", "daqp"]),
        ("warm", "small/noise=0.1", ["flexqp", "osqp", "piqp", "daqp"]),
        ("backtest", "=100", ["flexqp", "piqp"]),
        ("small", "weighted_ik/7", ["flexqp", "daqp"]),
        ("priorities", "=7", ["flexqp", "daqp"]),
        ("maros", "", ["flexqp", "clarabel"]),
    ],
)
def test_suites(suite, only, solvers, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(priorities, "STEP_COUNT", 20)
    (tmp_path / "maros_meszaros").mkdir()
    write(double_integrator(0), tmp_path / "maros_meszaros" / "OURS.mat")
    paths = "--data", str(tmp_path), "--profile", str(tmp_path / "profile.png")
    main([suite, "--only", only, "--budget", "0", "--peers", ",".join(PEERS[:4]), *paths])
    lines = capsys.readouterr().out.splitlines()
    assert {f"{solver} solved 1 of 1" for solver in solvers} <= set(lines)
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")


def test_netlib_suite(tmp_path, capsys):
    feasible = Problem(None, [1, 2], G=[[1, 1]], h=[4], h_lower=[3], lb=0, ub=2)
    for directory, problem in {"netlib": feasible, "netlib_infeasible": feasible.replace(ub=1)}.items():
        (tmp_path / directory).mkdir()
        write(problem, tmp_path / directory / "ours.mps")
    main(["netlib", "--data", str(tmp_path)])
    assert {"netlib: 1 of 1 valid", "netlib_infeasible: 1 of 1 valid"} <= set(capsys.readouterr().out.splitlines())


def test_mixed_batches_suite(capsys, monkeypatch):
    monkeypatch.setattr(batches, "COUNT", 20)
    main(["mixed_batches", "--only", "double", "--budget", "0"])
    assert re.fullmatch(r"double_integrator( +[\d.]+){3}", capsys.readouterr().out.splitlines()[-1])


def test_the_reference_of_an_infeasible_problem_rejects_other_points():
    """Every x in [1, 3] has the least violation, and the objective selects x = 1."""
    qp = StackedQP(Problem([[1]], [1e4], G=[[1], [1]], h=[1, np.inf], h_lower=[-np.inf, 3]))
    reference = compute_reference(qp)
    assert reference == pytest.approx((2, 1e4 + 0.5, 1e5))
    errors = [reference.validate_point(qp, np.array([x])).split(" ")[0] for x in (1.0, 2.0, 0.5)]
    assert errors == ["", "objective", "violation"]


def test_the_priority_check_rejects_a_solution_with_equal_priorities():
    *_, step = generate_kinematics_steps(0, 7, 50)
    problem = create_prioritized_ik(step)
    assert priorities.validate_priorities(step, solve(problem)) == ""
    assert priorities.validate_priorities(step, solve(problem.replace(priority_eq=1))).startswith("violation")
