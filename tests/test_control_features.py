"""Collocation, soft constraints, input rates, varying bounds, free final time, free start, and pickling."""

import pickle
import runpy
from pathlib import Path

import casadi as ca
import numpy as np
import pytest
import scipy.integrate

from flexqp.control import MPC, OCP, SafetyFilter

TESTS = Path(__file__).parent


def create_ocp(**changes):
    """An integrator whose input tracks 3."""
    defaults = {"dynamics": lambda s, u: s + u, "stage_cost": lambda s, u: ca.sumsqr(u - 3)}
    return OCP(**defaults | {"n_states": 1, "n_inputs": 1, "horizon": 4} | changes)


def get_inputs(plan):
    assert plan.status == "optimal"
    return pytest.approx(plan.inputs.ravel().tolist(), abs=1e-5)


@pytest.mark.parametrize("substeps", [1, 3])
def test_collocation_integrates_stiff_dynamics(substeps):
    def compute_derivative(s, u):
        return [u[0] - s[0] ** 3 - s[1], 1e4 * (s[0] - s[1])]

    options = {"dt": 0.1, "integrator": "collocation", "substeps": substeps, "n_states": 2, "horizon": 10}
    ocp = create_ocp(dynamics=compute_derivative, stage_cost=lambda s, u: (s[1] - 1) ** 2 + 0.1 * u**2, **options)
    controller = MPC(ocp)
    for plan in (ocp.solve([0, 0]), controller.step([0, 0]).plan, controller.step([0.2, 0.2]).plan):
        assert plan.status == "optimal" and plan.violations["dynamics"].shape == (11, 2)
        for state, u, next_state in zip(plan.states, plan.inputs, plan.states[1:], strict=False):
            exact = scipy.integrate.solve_ivp(
                lambda t, s, u=u: compute_derivative(s, u), (0, 0.1), state, "LSODA", rtol=1e-9, atol=1e-9
            )
            np.testing.assert_allclose(next_state, exact.y[:, -1], atol=1e-5)


def test_soft_constraints_have_a_weight_for_each_entry():
    """The violation v of u <= 1 minimises (v - 2)^2 + penalty v + quadratic_penalty v^2."""
    ocp = create_ocp(dynamics=lambda s, u: s, n_inputs=5)
    weights = {"penalty": [2, 0, 1, 9, np.inf], "quadratic_penalty": [0, 3, 2, 1, 0]}
    ocp.add_constraint("soft", lambda s, u: u * ca.DM([1, -1, 1, 1, 1]), -1, 1, **weights)
    plan, expected = ocp.solve([0]), np.array([1, 0.5, 0.5, 0, 0])
    assert get_inputs(plan) == np.tile(1 + expected, 4).tolist()
    np.testing.assert_allclose(plan.violations["soft"][:-1], np.tile(expected, (4, 1)), atol=1e-5)
    assert plan.cost == pytest.approx(4 * np.sum((expected - 2) ** 2)) and "soft[0] at stage" in plan.explain()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_quadratic_penalty_on_the_state_applies_at_the_end(terminal):
    ocp = create_ocp(horizon=1)
    ocp.add_constraint("soft", lambda s, u=None: s, upper=1, quadratic_penalty=1, terminal=terminal)
    for plan in (ocp.solve([2]), MPC(ocp).step([2]).plan):
        assert get_inputs(plan) == [1]
        np.testing.assert_allclose(plan.violations["soft"].ravel(), [0, 2], atol=1e-5)


def test_input_rate_bounds_and_costs():
    ocp = create_ocp(du_min=-0.25, du_max=0.5)
    assert get_inputs(ocp.solve([0], u_previous=0)) == [0.5, 1, 1.5, 2]
    assert get_inputs(ocp.solve([0], u_previous=3.5)) == [3.25, 3, 3, 3]
    assert get_inputs(ocp.solve([0])) == [3, 3, 3, 3]
    smooth = create_ocp(stage_cost=lambda s, u, du: (u - 3) ** 2 + du**2, horizon=2)
    assert get_inputs(smooth.solve([0], u_previous=0)) == np.linalg.solve([[3, -1], [-1, 2]], [3, 3]).tolist()


@pytest.mark.parametrize("settings", [{}, {"real_time": True}])
def test_mpc_bounds_the_rate_between_its_steps(settings):
    controller = MPC(create_ocp(du_max=0.5), **settings)
    inputs = [controller.step([0], u_previous=0).u, *(controller.step([state]).u for state in (0, np.nan, 0))]
    np.testing.assert_allclose(np.ravel(inputs), [0.5, 1, 1.5, 2], atol=1e-4)
    assert np.diff(np.ravel(inputs)).max() <= 0.5 + 1e-15


def test_bounds_vary_by_stage():
    assert get_inputs(create_ocp(u_max=[1, 2, np.inf, 0]).solve([0])) == [1, 2, 3, 0]
    assert get_inputs(create_ocp(s_max=[-9, 1, 3, np.inf, 20]).solve([0])) == [1, 2, 3, 3]
    ocp = create_ocp()
    ocp.add_constraint("floor", lambda s, u: u, lower=[[4], [0], [5], [0]])
    assert get_inputs(ocp.solve([0])) == [4, 3, 5, 3]


def test_bounds_change_at_run_time():
    ocp = create_ocp(u_min=0, u_max="power", s_max="wall", parameters={"power": 2, "wall": np.inf})
    assert get_inputs(ocp.solve([0], power=[1, 2, 1, 2])) == [1, 2, 1, 2]
    assert get_inputs(ocp.solve([0])) == [2, 2, 2, 2]
    controller = MPC(ocp)
    assert get_inputs(controller.step([0], wall=4).plan) == [1, 1, 1, 1]
    with pytest.raises(ValueError, match=r"u_min\[0\] = 0 and u_max\[0\] = -1"):
        controller.step([0], wall=8, power=-1)
    assert get_inputs(controller.step([0]).plan) == [1, 1, 1, 1]
    assert controller.step([np.nan], power=0.5).u[0] == 0.5


@pytest.mark.parametrize("integrator", ["rk4", "collocation"])
def test_minimum_time_is_bang_bang(integrator):
    options = {"n_states": 2, "horizon": 10, "dt": 1, "u_min": -1, "u_max": 1, "integrator": integrator}
    costs = {"stage_cost": None, "terminal_cost": lambda s, final_time: final_time}
    ocp = create_ocp(dynamics=lambda s, u: [s[1], u], final_time=(0.1, 50), **costs, **options)
    ocp.add_constraint("goal", lambda s: s, [4, 0], [4, 0], terminal=True)
    plan = ocp.solve([0, 0])
    assert get_inputs(plan) == [1] * 5 + [-1] * 5 and plan.final_time == pytest.approx(4)


def test_a_free_start_is_estimated_within_the_state_bounds():
    def create_estimator(**changes):
        costs = {"stage_cost": lambda s, u: ca.sumsqr(s - 1) + u**2, "initial_cost": lambda s: 4 * ca.sumsqr(s - 3)}
        return create_ocp(dynamics=lambda s, u: s, n_states=2, **costs, **changes)

    for changes, expected in (
        ({"free_start": True}, [2, 2]),
        ({"free_start": [1]}, [-5, 2]),
        ({"free_start": True, "s_max": [1.5, 9]}, [1.5, 2]),
    ):
        plan = create_estimator(**changes).solve([-5, -5])
        assert plan.status == "optimal"
        np.testing.assert_allclose(plan.states, np.tile(expected, (5, 1)), atol=1e-5)


def test_mpc_enforces_a_constraint_that_is_added_later():
    ocp = create_ocp(stage_cost=lambda s, u, target: (u - target) ** 2, parameters={"target": 0})
    controller = MPC(ocp, real_time=True)
    controller.step([0], target=[3, 0.5, 3, 3])
    ocp.add_constraint("gentle", lambda s, u: u, upper=1)
    assert get_inputs(controller.step([0]).plan) == [1, 0.5, 1, 1]


@pytest.mark.parametrize("function", [lambda s, wall: s - wall, lambda s, wall=1.0: s - wall, lambda wall, u: wall])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_parameter_is_not_bound_to_the_state_or_the_input(function, is_declared):
    ocp = create_ocp(parameters={"wall": 1.0} if is_declared or not function.__defaults__ else {})
    ocp.add_constraint("limit", function, upper=0)
    with pytest.raises(TypeError, match="its argument 'wall' is in the position of"):
        ocp.solve([0])


def test_annotations_may_name_undefined_types():
    def step(s: Undefined, u: Undefined) -> Undefined:  # noqa: F821
        return s + u

    assert get_inputs(create_ocp(dynamics=step).solve([0])) == [3, 3, 3, 3]


@pytest.mark.parametrize(
    ("changes", "constraint", "text"),
    [
        ({"integrator": "euler", "dt": 1}, {}, "integrator is 'euler'"),
        ({"final_time": (1, 2)}, {}, "dt is None"),
        ({"final_time": 3, "dt": 1}, {}, "final_time is 3"),
        ({"free_start": [1]}, {}, "free_start"),
        ({"u_max": "power"}, {}, "not one of the parameters"),
        ({"u_max": [1, 2]}, {}, "u_max has shape"),
        ({"s_min": 0, "s_max": [1, 1, -1, 1]}, {}, "at stage 2"),
        ({"parameters": {"gain": np.inf}}, {}, "gain has an entry"),
        ({}, {"penalty": [1, 2]}, "penalty of 'soft' has shape"),
        ({}, {"penalty": 0}, "must be positive"),
        ({}, {"penalty": np.inf, "quadratic_penalty": 1}, "finite"),
        ({}, {"quadratic_penalty": -1}, "quadratic_penalty"),
    ],
)
def test_invalid_features(changes, constraint, text):
    with pytest.raises(ValueError, match=text):
        ocp = create_ocp(**changes)
        ocp.add_constraint("soft", lambda s, u: u, upper=1, **constraint)
        ocp.solve([0])


def test_pickled_controllers_continue_like_their_originals():
    controller = MPC(create_ocp(du_max=0.5, u_max="power", parameters={"power": 9}), real_time=True)
    controller.step([0], u_previous=0, power=1.2)
    bounds = {"u_min": -1, "u_max": 1, "n_states": 2, "horizon": 20, "decay": 0.5}
    safety_filter = SafetyFilter(lambda s, u: s + 0.1 * ca.vertcat(s[1], u), lambda s: 1 - s[0], **bounds)
    safety_filter.filter([0.3, 1], 1)
    for original, compute_inputs in (
        (controller, lambda each: each.step([0.5]).plan.inputs),
        (safety_filter, lambda each: each.filter([0.4, 1], 1).inputs),
    ):
        copy = pickle.loads(pickle.dumps(original))
        np.testing.assert_allclose(compute_inputs(copy), compute_inputs(original), atol=1e-4)


def test_pickles_of_the_first_release_load():
    stored = pickle.loads((TESTS / "stored" / "nonlinear-0.1.pickle").read_bytes())
    assert stored["result"].x == pytest.approx([0.5, 0.5]) and stored["result"].history[-1].length == 1
    assert stored["filtered"].safe and stored["ocp"].settings == {"max_iterations": 77}
    for plan in (stored["plan"], stored["action"].plan, stored["ocp"].solve([3.0])):
        assert plan.violations["wall"][0, 0] == pytest.approx(1) and plan.final_time is None
        assert "wall at stage 0 by 1" in plan.explain()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nonlinear_mpc.py", "0.0 from the target, and never within 0.4 of the disc"),
        ("minimum_time.py", "optimal: 5.15 s"),
        ("estimation.py", "optimal: stiffness 10, angle error 0.0"),
        ("reactor.py", "optimal: cost 42.4, final temperature 350 K"),
        ("race_car.py", "optimal: 1.6 m, off the track by 0.00 m"),
    ],
)
def test_examples(name, expected, capsys):
    runpy.run_path(str(TESTS.parent / "examples" / name))
    assert capsys.readouterr().out == expected + "\n"
