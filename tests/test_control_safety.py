"""The safety filter."""

import casadi as ca
import numpy as np
import pytest

from flexqp.control import SafetyFilter
from flexqp.demos import driving


def step_position(s, u):
    return s + 0.1 * u


def step_double_integrator(s, u):
    return ca.vertcat(s[0] + 0.1 * s[1], s[1] + 0.1 * u)


def create_filter(step=step_position, barrier=lambda s: 1 - s[0], **changes):
    return SafetyFilter(
        step, barrier, **{"n_states": 1, "u_min": -1, "u_max": 1, "horizon": 10, "decay": 0.2} | changes
    )


def is_safe(step, barrier, decay, state, inputs):
    for u in inputs:
        before, state = barrier(ca.DM(state)), step(ca.DM(state), ca.DM(u))
        if ca.mmin(barrier(state) - (1 - decay) * ca.fmax(before, 0)) < -1e-5:
            return False
    return True


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_least_change_in_any_units(unit):
    safety_filter = create_filter(barrier=lambda s: unit * (1 - s[0]))
    for state, nominal, expected in (
        (0, 0.7, 0.7),
        (0, 5, 1),
        (0.8, 1, 0.4),
        (0.8, 0.3, 0.3),
        (1, 1, 0),
        (0.9, 1, 0.2),
    ):
        output = safety_filter.filter([state], [nominal])
        assert (output.u[0], output.safe, output.gave_way) == (pytest.approx(expected, abs=1e-5), True, ())


def test_a_change_is_a_projection():
    safety_filter = create_filter(barrier=lambda s: 1 - s[0] - 2 * s[1], n_states=2, u_min=[-9, -9], u_max=9)
    np.testing.assert_allclose(safety_filter.filter([0, 0], [2, 2]).u, [1.2, 0.4], atol=1e-3)


def test_it_brakes_only_when_it_must():
    """At speed v, full braking takes 0.1 (v + (v - 0.1) + ...), which is 0.55 from v = 1."""
    safety_filter = create_filter(step_double_integrator, n_states=2, horizon=25, decay=1)
    assert safety_filter.filter([0.3, 1], 0).u[0] == 0
    safety_filter.reset()
    output = safety_filter.filter([0.35, 1], 1)
    assert output.safe and output.u[0] == pytest.approx(0, abs=5e-3)
    output = safety_filter.filter([0.5, 1], 1)
    assert (output.u[0], output.safe, output.gave_way) == (pytest.approx(-1), False, (0,))


def test_it_names_the_violated_barriers_and_recovers():
    safety_filter, state = create_filter(barrier=lambda s: [s[0] + 5, 1 - s[0]]), 3.0
    for _ in range(20):
        output = safety_filter.filter(state, 1)
        assert (output.safe, output.gave_way) == (False, (1,))
        state += 0.1 * output.u[0]
    assert state < 1.2


def test_safe_is_evaluated_on_the_nonlinear_rollout():
    course, rng, safe_flags = driving.Course(0), np.random.default_rng(0), []
    bounds = {"u_min": driving.U_MIN, "u_max": driving.U_MAX, "n_states": 3, "horizon": 20}
    for settings in ({}, {"max_iterations": 1}, {"time_limit": 0}):
        safety_filter = create_filter(driving.step, course.barrier, **bounds, **settings)
        for state in rng.uniform([-4, -3, -3], [4, 3, 3], (25, 3)):
            output = safety_filter.filter(state, [2, 0])
            assert np.all((driving.U_MIN <= output.inputs) & (output.inputs <= driving.U_MAX))
            assert (
                output.safe == is_safe(driving.step, course.barrier, 0.2, state, output.inputs) != bool(output.gave_way)
            )
            safe_flags.append(output.safe)
    assert 0 < sum(safe_flags) < len(safe_flags)


def test_noisy_drives_reach_the_goal():
    courses = [driving.Course(seed) for seed in range(1000, 1012)]
    assert sum(course.drive(lambda state, nominal: nominal).collided for course in courses) >= 6
    assert all(course.drive(course.create_filter()).finished for course in courses)


def test_a_model_that_is_undefined_is_not_safe():
    safety_filter = create_filter(barrier=lambda s: ca.sqrt(s[0]) - 1)
    output = safety_filter.filter(-5, 0.5)
    assert not output.safe and abs(output.u[0]) <= 1
    assert safety_filter.filter(4, 0.5).safe


def test_invalid_input():
    for changes, text in (
        ({"decay": 0}, "decay"),
        ({"horizon": 0}, "horizon"),
        ({"u_min": 2}, "u_min"),
        ({"n_states": 2, "step": lambda s, u: s[0]}, "step returns 1"),
        ({"barrier": lambda s: []}, "barrier returns nothing"),
    ):
        with pytest.raises(ValueError, match=text):
            create_filter(**changes)
    for state, nominal, text in (([np.nan], [0], "state"), ([0], [np.inf], "u_nominal"), ([0, 0], [0], "state")):
        with pytest.raises(ValueError, match=text):
            create_filter().filter(state, nominal)


@pytest.mark.parametrize(("limit", "gain"), [(1e5, 1e-5), (1e5, 1), (1, 1e5), (1e-5, 1)])
def test_the_units_of_an_unrelated_input_do_not_matter(limit, gain):
    def compute_first_input(limit, gain):
        def step(s, u):
            return s + 0.1 * ca.vertcat(s[1], u[0], gain * u[1])

        safety_filter = create_filter(step, n_states=3, u_min=[-1, -limit], u_max=[1, limit], horizon=25, decay=0.5)
        return safety_filter.filter([0.4, 1, 0], [1, 0]).u[0]

    assert compute_first_input(limit, gain) == pytest.approx(compute_first_input(1, 1), abs=5e-3)


def test_nan_states_are_not_safe_even_if_the_barrier_is_finite():
    safety_filter = create_filter(lambda s, u: s + 0.1 * (u - ca.sqrt(s)), lambda s: ca.fmin(1 - s, 0.5))
    output = safety_filter.filter([-0.1], [1])
    assert (output.safe, output.gave_way) == (False, (0,)) and abs(output.u[0]) <= 1


@pytest.mark.parametrize("decay", [1e-3, 1e-5])
def test_a_negative_barrier_is_not_safe_at_a_small_decay(decay):
    output = create_filter(decay=decay).filter([1 + 5e-4], [0])
    assert output.safe == ((1 - output.states[1:]).min() >= -1e-6) and output.u[0] < 0
