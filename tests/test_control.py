"""OCP and MPC."""

import math
import pickle

import casadi as ca
import numpy as np
import pytest
import scipy.linalg
from typer.testing import CliRunner

import flexqp
from benchmarks.__main__ import main
from benchmarks.nonlinear import trajectories
from benchmarks.suites import nonlinear
from flexqp.cli import app
from flexqp.control import MPC, OCP
from flexqp.demos import models
from flexqp.learn.episodes import Recorder
from flexqp.learn.pretraining.sqp_examples import generate_sqp_examples

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])


def create_integrator_ocp(**changes):
    """Position and speed."""
    defaults = {"n_states": 2, "n_inputs": 1, "horizon": 20, "stage_cost": lambda s, u: ca.sumsqr(s) + u**2}
    return OCP(**{"dynamics": lambda s, u: A @ s + B @ u} | defaults | changes)


def create_car_ocp(**settings):
    ocp = OCP(
        models.compute_unicycle_derivative,
        n_states=3,
        n_inputs=2,
        horizon=20,
        dt=0.1,
        stage_cost=lambda s, u, goal: ca.sumsqr(s[:2] - goal) + 0.1 * ca.sumsqr(u),
        u_min=[-2, -3],
        u_max=[2, 3],
        parameters={"goal": [4, 0], "disc": [2, 0.1]},
        **settings,
    )
    ocp.add_constraint("clear", lambda s, u, disc: ca.sumsqr(s[:2] - disc), lower=0.25)
    return ocp


def simulate_car(state, u):
    """The car's exact motion over one step."""
    turn = 0.1 * u[1]
    chord, heading = 0.1 * u[0] * np.sinc(turn / (2 * np.pi)), state[2] + turn / 2
    return state + [chord * np.cos(heading), chord * np.sin(heading), turn]


def test_agrees_with_the_riccati_equation():
    P = scipy.linalg.solve_discrete_are(A, B, np.eye(2), np.eye(1))
    gain, start = np.linalg.solve(1 + B.T @ P @ B, B.T @ P @ A), np.array([1.0, -2.0])
    plan = create_integrator_ocp(terminal_cost=lambda s: s.T @ P @ s).solve(start)
    assert (plan.status, plan.cost) == ("optimal", pytest.approx(start @ P @ start))
    np.testing.assert_allclose(plan.inputs, -plan.states[:-1] @ gain.T, atol=1e-6)


def test_continuous_dynamics():
    plan = create_car_ocp(substeps=2).solve([0, 0, 0])
    assert plan.status == "optimal" and plan.states.shape == (21, 3) and plan.inputs.shape == (20, 2)
    np.testing.assert_allclose(
        list(map(simulate_car, plan.states[:-1], plan.inputs, strict=True)), plan.states[1:], atol=1e-6
    )
    assert np.linalg.norm(plan.states[:, :2] - [2, 0.1], axis=1).min() == pytest.approx(0.5)
    assert np.array_equal(pickle.loads(pickle.dumps(plan)).states, plan.states)


@pytest.mark.parametrize("family", [*trajectories.FAMILIES.values(), trajectories.parking])
def test_a_plan_is_a_minimum_of_the_explicit_nlp(family):
    case = family(101)
    plan = case.task.create_solve_call()()
    assert (plan.status, plan.cost) == ("optimal", pytest.approx(case.compute_objective(plan.result.x)))
    refined = flexqp.SQP(case.nlp).solve(**case.arguments | {"x0": plan.result.x}, lam_g0=1e-9)
    assert case.find_error(plan.result.x, refined.lam_g, refined.lam_x, 1e-5) == ""


def test_a_model_that_needs_mx():
    table = ca.interpolant("table", "bspline", [np.linspace(-3, 3, 13)], np.linspace(-3, 3, 13) ** 2)
    plan = create_integrator_ocp(stage_cost=lambda s, u: table(s[0]) + s[1] ** 2 + u**2).solve([1, 0])
    np.testing.assert_allclose(plan.inputs, create_integrator_ocp().solve([1, 0]).inputs, atol=1e-6)


def test_parameters_by_stage_and_as_matrices():
    cost = lambda s, u, target, mix: ca.sumsqr(u - (mix @ target)[0])  # noqa: E731
    ocp = create_integrator_ocp(stage_cost=cost, parameters={"target": [0, 0], "mix": [[0, 1], [5, 7]]})
    target = np.random.default_rng(0).standard_normal((20, 2))
    np.testing.assert_allclose(ocp.solve([0, 0], target=target).inputs[:, 0], target[:, 1], atol=1e-6)
    np.testing.assert_allclose(ocp.solve([0, 0], target=[1, 2], mix=[[3, 1], [0, 0]]).inputs, 5, atol=1e-6)
    np.testing.assert_allclose(ocp.solve([0, 0]).inputs, 0, atol=1e-6)


def test_a_soft_constraint_costs_exactly_its_penalty():
    ocp = create_integrator_ocp(stage_cost=lambda s, u: (u - 3) ** 2)
    ocp.add_constraint("gentle", lambda s, u: u, upper=1, penalty=2)
    plan = ocp.solve([0, 0])
    assert (plan.status, plan.cost) == ("optimal", pytest.approx(20))
    np.testing.assert_allclose(plan.violations["gentle"][:-1], 1, atol=1e-6)


def test_priorities_decide_a_conflict():
    for priority, expected in ((0.1, 2), (10, 1)):
        ocp = create_integrator_ocp()
        ocp.add_constraint("slow", lambda s, u: u, upper=1, priority=priority)
        ocp.add_constraint("fast", lambda s, u: u, lower=2)
        plan = ocp.solve([0, 0])
        assert plan.status == "infeasible"
        np.testing.assert_allclose(plan.inputs, expected, atol=1e-6)


def create_braking_ocp(**settings):
    """The wall is at 1. A third state has an input of its own, and nothing to do with the conflict."""
    return OCP(
        lambda s, u: ca.vertcat(A @ s[:2] + B @ u[0], s[2] + u[1]),
        n_states=3,
        n_inputs=2,
        horizon=30,
        stage_cost=lambda s, u: ca.sumsqr(s[:2]) + u[0] ** 2 + (u[1] - 0.3) ** 2,
        u_min=-1,
        u_max=1,
        s_max=[1, np.inf, np.inf],
        **settings,
    )


def test_dynamics_hold_when_a_state_bound_cannot():
    plan = create_braking_ocp().solve([0, 2, 0])
    assert plan.status == "infeasible" and "limit of s[0] at stage 20 by 1" in plan.explain()
    assert plan.violations["dynamics"].max() < 1e-7
    np.testing.assert_allclose(plan.inputs, np.broadcast_to([-1, 0.3], (30, 2)), atol=1e-4)


@pytest.mark.parametrize("real_time", [False, True])
def test_mpc_brakes_fully_when_it_is_too_late_and_recovers(real_time):
    controller, state, statuses = MPC(create_braking_ocp(), real_time=real_time), np.array([0.0, 0, 0]), []
    controller.step(state)
    state[1] = 2
    for k in range(70):
        action = controller.step(state)
        statuses.append(action.status)
        np.testing.assert_allclose(action.u[k >= 20 :], [-1, 0.3][k >= 20 :], atol=1e-3)
        state = np.r_[A @ state[:2] + B @ action.u[:1], state[2] + action.u[1]]
    assert state[0] < 1 and (real_time or (statuses[0], statuses[-1]) == ("infeasible", "optimal"))


def test_mpc_agrees_with_a_cold_solve():
    ocp, rng = create_integrator_ocp(u_min=-1, u_max=1, s_min=[-np.inf, -0.8]), np.random.default_rng(0)
    controller, state = MPC(ocp), np.array([3.0, 0])
    for _ in range(25):
        action = controller.step(state)
        assert action.status == "optimal"
        np.testing.assert_allclose(action.plan.inputs, ocp.solve(state).inputs, atol=1e-5)
        state = A @ state + B @ action.u + 0.01 * rng.standard_normal(2)


@pytest.mark.parametrize("settings", [{}, {"real_time": True}, {"hessian": "gauss-newton", "real_time": True}])
def test_mpc_follows_a_goal_past_a_moving_disc(settings):
    controller, state, iterations = MPC(create_car_ocp(), **settings), np.zeros(3), []
    for k in range(100):
        goal, discs = [4, 0] if k < 45 else [0, 1], np.c_[np.full(21, 2), 0.3 - 0.005 * (k + np.arange(21))]
        action = controller.step(state, goal=goal, disc=discs)
        state = simulate_car(state, action.u)
        iterations.append(action.plan.result.iterations)
        assert np.linalg.norm(state[:2] - discs[1]) > 0.5 - (1e-2 if settings else 1e-5)
        assert k not in (44, 99) or np.linalg.norm(state[:2] - goal) < 0.25
    assert max(iterations[1:]) == 1 if settings else np.median(iterations) <= 5


def test_mpc_always_gives_a_finite_input_within_the_bounds():
    ocp = create_integrator_ocp(dynamics=lambda s, u: A @ s + B @ u * ca.sqrt(s[0]), u_min=0.5, u_max=2)
    for settings in ({}, {"real_time": True}, {"deadline": 0}):
        controller = MPC(ocp, **settings)
        for state in ([np.nan, 0], [1, 0], [np.inf, 0], [-1, 0], [1e150, -1e150], [1e-300, -5], [1, 1e12], [1, 0]):
            action = controller.step(state)
            assert 0.5 <= action.u[0] <= 2
            assert np.isfinite(state).all() and state[0] >= 0 or action.status == "numerical_error"
        assert action.status == "time_limit" if "deadline" in settings else settings or action.status == "optimal"


def test_without_a_state_mpc_follows_its_last_plan():
    controller = MPC(create_integrator_ocp())
    plan = controller.step([1, 0]).plan
    np.testing.assert_array_equal([controller.step([np.nan, 0]).u for _ in range(3)], plan.inputs[1:4])


def test_recording():
    recorder = Recorder()
    controller = MPC(create_car_ocp(), real_time=True, recorder=recorder)
    for _ in range(3):
        controller.step([0, 0, 0])
    assert len(recorder.episodes) == 1 and len(recorder) > 3
    pairs = generate_sqp_examples(0, 12)
    assert len(pairs) == 12 and {flexqp.solve(problem).status for _, problem in pairs} == {"optimal"}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 9_000_000}, "past the limit"),
        ({"n_states": 2.0}, "n_states"),
        ({"dt": -1}, "dt is -1"),
        ({"u_min": 1, "u_max": 0}, r"u_min\[0\] = 1"),
        ({"dynamics": lambda s, u: s[0]}, "dynamics returns 1 values"),
        ({"dynamics": lambda s, u: None}, "dynamics returns None"),
        ({"dynamics": lambda s, u: s if s[0] > 0 else -s}, "dynamics cannot be traced"),
        ({"dynamics": lambda s, u: s * ca.SX.sym("stray")}, "stray"),
        ({"stage_cost": lambda s, u: math.sin(u)}, "casadi.sin"),
        ({"stage_cost": lambda s, u, goal: 0}, "stage_cost must take"),
        ({"terminal_cost": lambda s: ca.log(s[0] - 2)}, "objective f is NaN"),
        ({"parameters": {"start": 1}}, "cannot be called"),
        ({"colour": 1}, "colour"),
    ],
)
def test_invalid_definitions(changes, text):
    with pytest.raises((ValueError, TypeError), match=text):
        create_integrator_ocp(**changes).solve([1, 0])


def test_rejected_arguments_change_nothing():
    controller, reference = MPC(create_car_ocp()), MPC(create_car_ocp())
    for each in (controller, reference):
        each.step([0, 0, 0])
    for arguments, text in (
        ({"state": [0, 0]}, "state has shape"),
        ({"target": 1}, "'target' is not a parameter"),
        ({"goal": [9, 9], "disc": [0, np.nan]}, "disc has an entry"),
        ({"goal": np.zeros((5, 2))}, "goal has shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=text):
            controller.step(**{"state": [0, 0, 0]} | arguments)
    np.testing.assert_array_equal(controller.step([0.1, 0, 0]).u, reference.step([0.1, 0, 0]).u)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("dubins", "optimal"),
        ("quadrotor", "optimal"),
        ("safety-filter", "filtered: reached the goal; unfiltered: coll"),
    ],
)
def test_demos(name, outcome, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, ["demo", name]).output.startswith(outcome)
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("suite", "only", "expected_text"),
    [
        ("trajectories", "quadrotor", "as fast as fatrop, on the 2 problems"),
        ("hs", "hs71|two_circles", "least violation: 1 of 1"),
        ("control", "estimation", "as fast as ipopt, on the 1 problems"),
        ("nmpc", "quadrotor", "100.0%"),
        ("safety", "", "piqp"),
    ],
)
def test_benchmarks(suite, only, expected_text, monkeypatch, capsys):
    for name, count in {"SEED_COUNT": 2, "COMPILED_SEED_COUNT": 1, "EPISODE_COUNT": 1, "MPC_STEP_COUNT": 3}.items():
        monkeypatch.setattr(nonlinear, name, count)
    main([suite, "--only", only, "--budget", "0"])
    assert expected_text in capsys.readouterr().out
