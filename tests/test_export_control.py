"""Exported controllers, built with a C compiler and compared with `MPC` and `SafetyFilter`."""

import functools
import json

import casadi as ca
import numpy as np
import pytest
from export_tools import (
    BASELINE_TARGET,
    TARGETS,
    TESTS,
    VALGRIND,
    Export,
    build_program,
    format_arrays,
    get_results,
    run_command,
    run_script,
)

import flexqp
from flexqp.codegen import error_codes
from flexqp.codegen.controller_interface import describe_controller
from flexqp.control import MPC, OCP, SafetyFilter

STEP_COUNT, HORIZON, DT = 200, 15, 0.1
PARAMETERS = {"goal": [4.0, 0.0], "disc": [2.0, 0.1], "low": -2.0, "high": [2.0, 3.0], "größe": 1.0}


def compute_derivative(s, u):
    return ca.vertcat(u[0] * ca.cos(s[2]), u[0] * ca.sin(s[2]), u[1])


def simulate_car(s, u):
    return s + DT * compute_derivative(s, u).full().ravel()


def create_mpc():
    ocp = OCP(
        compute_derivative,
        n_states=3,
        n_inputs=2,
        horizon=HORIZON,
        dt=DT,
        stage_cost=lambda s, u, goal, größe: größe * ca.sumsqr(s[:2] - goal) + 0.1 * ca.sumsqr(u),
        u_min="low",
        u_max="high",
        du_min=-1.0,
        du_max=1.0,
        parameters=PARAMETERS,
    )
    ocp.add_constraint("clear", lambda s, u, disc: ca.sumsqr(s[:2] - disc), lower=0.5**2)
    return MPC(ocp)


def create_filter():
    return SafetyFilter(
        lambda s, u: s + DT * ca.vertcat(s[1], u - 0.1 * ca.tanh(s[1])),
        lambda s: [1 - s[0], 1 + s[0]],
        n_states=2,
        u_min=[-1],
        u_max=[1],
        horizon=25,
        decay=0.5,
    )


class MPCRecording:
    """The calls of an `MPC`, as a script for its export and as the expected actions."""

    def __init__(self, controller):
        self.controller, self.script, self.actions = controller, ["init"], []

    def step(self, state, **parameters):
        for name, value in parameters.items():
            if name == "u_previous":
                self.script.append("previous_input " + format_arrays([value]))
            else:
                command = "schedule" if np.ndim(value) == 2 else "parameter"
                self.script.append(f"{command} {format_arrays([list(PARAMETERS).index(name), value])}")
        self.script.append("step " + format_arrays([state]))
        self.actions.append(self.controller.step(state, **parameters))
        return self.actions[-1].u

    def reset(self, *guess):
        self.script.append("reset " + format_arrays(guess))
        self.controller.reset(*guess)

    def compare(self, replies, tolerance=1e-4):
        results = get_results(replies)
        assert [reply["status"] for reply in results] == [action.status for action in self.actions]
        for reply, action in zip(results, self.actions, strict=True):
            np.testing.assert_allclose(reply["u"], action.u, atol=tolerance)
            assert ("states" in reply) == ("inputs" in reply) == (action.plan is not None)
            if action.plan is not None:
                np.testing.assert_allclose(reply["states"], action.plan.states.ravel(), atol=tolerance)
                np.testing.assert_allclose(reply["inputs"], action.plan.inputs.ravel(), atol=10 * tolerance)
                np.testing.assert_allclose(reply["final_time"], action.plan.final_time or np.nan, atol=tolerance)


@functools.cache
def record_mpc_loop():
    """Track a moving goal around a disc, with changing bounds, a lost measurement and a jump into the disc."""
    recording, state = MPCRecording(create_mpc()), np.zeros(3)
    for step in range(STEP_COUNT):
        angles = 0.03 * (step + np.arange(HORIZON + 1))
        events = {
            20: {"high": [1.5, 2.0], "low": -1.5},
            40: {"u_previous": [-1.0, 0.5], "größe": 2.0},
            60: {"high": np.linspace([2.0, 3.0], [1.2, np.float64(1.0)], HORIZON + 1)},
            80: {"high": [2.0, 1e20]},
            150: {"disc": state[:2] + 0.2 * np.array([-np.cos(state[2] + 0.3), -np.sin(state[2] + 0.3)])},
        }
        if step == 120:
            recording.reset(None, np.full((HORIZON, 2), 0.5))
        goal = 3.0 * np.column_stack([np.cos(angles), np.sin(angles)])
        measurement = np.full(3, np.nan) if step == 100 else state
        state = simulate_car(state, recording.step(measurement, goal=goal, **events.get(step, {})))
    return recording


@functools.cache
def record_filter_loop():
    """Return the script and the expected outputs of a loop whose nominal input drives into both walls."""
    guard, state, script, outputs = create_filter(), np.zeros(2), ["init"], []
    for step in range(STEP_COUNT):
        if step == 150:
            state = np.array([0.9, 1.0])  # Too fast to stop.
            guard.reset()
            script.append("reset")
        nominal = [1.5 * np.sign(np.sin(0.05 * step + 0.1))]
        script.append("filter " + format_arrays([state, nominal]))
        outputs.append(guard.filter(state, nominal))
        state = outputs[-1].states[1]
    return script, outputs


@pytest.fixture(scope="module")
def get_export(tmp_path_factory):
    @functools.cache
    def create_export(kind, target, cpu=None):
        controller, source = create_mpc() if kind == "mpc" else create_filter(), TESTS / "c" / f"replay_{kind}.c"
        return Export(controller, tmp_path_factory.mktemp("export"), source, target=target, cpu=cpu)

    return create_export


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_closed_loop_of_mpc_agrees_with_python(get_export, target):
    recording = record_mpc_loop()
    assert {action.status for action in recording.actions} == {"optimal", "infeasible", "numerical_error"}
    recording.compare(get_export("mpc", *target).run(recording.script))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_closed_loop_of_the_filter_agrees_with_python(get_export, target):
    script, outputs = record_filter_loop()
    assert {output.safe for output in outputs} == {True, False} and any(abs(output.u[0]) < 0.9 for output in outputs)
    for reply, output in zip(get_results(get_export("filter", *target).run(script)), outputs, strict=True):
        assert (reply["status"] == "safe", tuple(reply["violated_barriers"])) == (output.safe, output.gave_way)
        np.testing.assert_allclose(reply["u"], output.u, atol=2e-3)
        assert reply["inputs"][:1] == reply["u"]
        np.testing.assert_allclose(reply["states"][:4], output.states[:2].ravel(), atol=2e-3)


@pytest.mark.parametrize("kind", ["mpc", "filter"])
def test_valgrind_threads_and_workspace_usage(get_export, kind):
    export = get_export(kind, BASELINE_TARGET)
    script = record_mpc_loop().script if kind == "mpc" else record_filter_loop()[0]
    replies = export.run(script, *VALGRIND)
    assert len(get_results(replies)) == STEP_COUNT
    assert run_script(export.command, script, export.directory, thread_count=2) == 2 * [export.run(script)]
    assert export.run(["fill", *script, "usage"])[-1]["usage"] < 0.85


@pytest.mark.parametrize(("kind", "expected_status"), [("mpc", "optimal"), ("filter", "safe")])
def test_the_example_takes_one_step(get_export, kind, expected_status):
    export = get_export(kind, BASELINE_TARGET)
    printed = json.loads(run_command(*build_program(export.directory, export.directory / "example.c")))
    expected = create_mpc().step(np.zeros(3)) if kind == "mpc" else create_filter().filter([0, 0], [0])
    assert printed["status"] == expected_status and printed["u"] == pytest.approx(expected.u, abs=1e-5)


def test_a_cold_start_inside_the_disc_agrees_with_python(get_export):
    recording = MPCRecording(create_mpc())
    recording.step([1.9, 0.2, 0.3])
    recording.reset(np.linspace([0, 0, 0], [3, -1, 0], HORIZON + 1), None)
    recording.step([0.5, 0.0, 0.0])
    assert recording.actions[0].status == "infeasible"
    # After a conflict the objective gets few iterations, so another instruction set's rounding changes the plan's tail.
    recording.compare(get_export("mpc", "host").run(recording.script))


def test_bad_mpc_data_gives_an_error_code_and_changes_nothing(get_export):
    export, step = get_export("mpc", BASELINE_TARGET), "step " + format_arrays([np.zeros(3)])
    commands = [
        ("parameter " + format_arrays([5, 1.0]), error_codes.INVALID_INDEX),
        ("parameter " + format_arrays([-1, 1.0]), error_codes.INVALID_INDEX),
        ("parameter " + format_arrays([0, [1.0, np.inf]]), error_codes.NOT_FINITE),
        ("schedule " + format_arrays([2, np.r_[np.zeros(HORIZON), np.nan]]), error_codes.NOT_FINITE),
        ("previous_input " + format_arrays([[np.nan, 0.0]]), error_codes.NOT_FINITE),
        ("reset " + format_arrays([None, np.full(2 * HORIZON, np.inf)]), error_codes.NOT_FINITE),
        ("step", error_codes.NULL_ARGUMENT),
        ("limit 1 -1", error_codes.NOT_POSITIVE),
        ("parameter " + format_arrays([2, 2.5]), error_codes.OK),
        (step, error_codes.INVALID_BOUNDS),
    ]
    replies = export.run(["init", *(command for command, _ in commands), step], *VALGRIND)
    assert [reply["error"] for reply in replies[1:-1]] == [code for _, code in commands]
    assert replies[-1] == export.run(["init", step], *VALGRIND)[-1]
    limited = export.run(["init", "limit 1 2", step])[-1]
    assert (limited["status"], limited["iterations"]) == ("iteration_limit", 2)
    header = (export.directory / "solver.h").read_text("ascii")
    assert "SOLVER_PARAMETER_high 3 /* [2] */" in header and "SOLVER_PARAMETER_4 4" in header


def test_a_non_finite_state_of_the_filter_is_an_error(get_export):
    script = ["init", *("filter " + format_arrays([[position, 0.0], 0.5]) for position in (np.nan, 0.0))]
    _, rejected, accepted = get_export("filter", BASELINE_TARGET).run(script)
    assert rejected["error"] == error_codes.NOT_FINITE and accepted["u"] == [0.5]


def test_real_time_collocation_and_a_start_at_a_kink_agree_with_python(tmp_path):
    """The gradient of the cost is undefined at the guess, and the model is undefined at a negative position."""
    ocp = OCP(
        lambda s, u: [s[1], u[0] - 0.1 * ca.sqrt(s[0]) + 0.5 * u[1]],
        n_states=2,
        n_inputs=2,
        horizon=8,
        dt=0.3,
        integrator="collocation",
        final_time=(1.0, 5.0),
        stage_cost=lambda s, u, final_time: (s[0] - 5) ** 2 + ca.sumsqr(u) + 0.01 * ca.norm_2(u) ** 3 + final_time,
        u_min=-2,
        u_max=2,
    )
    ocp.add_constraint("speed", lambda s, u: s[1], upper=1.0, penalty=1.0, quadratic_penalty=5.0)
    controller = MPC(ocp, real_time=True)
    export, recording = Export(controller, tmp_path, TESTS / "c" / "replay_mpc.c"), MPCRecording(controller)
    for position in (2.0, 2.1, 2.2, -50.0, 2.3, 2.4):
        recording.step([position, 0.5])
    assert recording.actions[0].status == "optimal" and recording.actions[1].plan.result.iterations == 1
    recording.compare(export.run(recording.script))


def test_cold_starts_that_need_restarts_agree_with_python(tmp_path):
    """At the guess the car is at rest, where the violation is stationary for a goal at its side."""
    ocp = OCP(
        compute_derivative,
        n_states=3,
        n_inputs=2,
        horizon=HORIZON,
        dt=0.15,
        stage_cost=lambda s, u: ca.sumsqr(u),
        u_min=-2,
        u_max=2,
        parameters={"goal": [4, 0], "disc": [1, 0]},
    )
    ocp.add_constraint("clear", lambda s, u, disc: ca.norm_2(s[:2] - disc), lower=0.5)
    ocp.add_constraint("end", lambda s, goal: s[:2] - goal, lower=0, upper=0, terminal=True)
    recording = MPCRecording(MPC(ocp))
    for goal, disc in (([0, 2], [3, 3]), ([0, -3], [3, 0]), ([2, 0], [1, 0]), ([2, 1], [0, 0]), ([9, 0], [0, 3])):
        recording.reset(None, None)
        recording.step(np.zeros(3), goal=goal, disc=disc)
    assert [action.status for action in recording.actions] == 3 * ["optimal"] + 2 * ["infeasible"]
    recording.compare(Export(recording.controller, tmp_path, TESTS / "c" / "replay_mpc.c").run(recording.script))


def test_an_export_is_reproducible_and_leaves_the_controller_unchanged():
    used, untouched = create_mpc(), create_mpc()
    for controller in (used, untouched):
        controller.step(np.zeros(3))
    describe_controller(used, {})
    np.testing.assert_array_equal(used.step([0.1, 0, 0]).u, untouched.step([0.1, 0, 0]).u)
    for create in (create_mpc, create_filter):
        np.testing.assert_array_equal(*(describe_controller(create(), {}).image.code for _ in range(2)))


def create_scalar_mpc(dynamics, **settings):
    return MPC(OCP(dynamics, n_states=1, n_inputs=1, horizon=3, stage_cost=lambda s, u: s**2 + u**2), **settings)


def create_unsupported_models():
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    table = ca.interpolant("drag_table", "bspline", [np.arange(-3.0, 4.0)], np.arange(-3.0, 4.0) ** 2)
    integrator = ca.integrator("plant", "cvodes", {"x": x, "p": p, "ode": p - x}, 0.0, 0.1)
    return {
        "drag_table": lambda s, u: s + u - 0.1 * table(s),
        "plant": lambda s, u: integrator(x0=s, p=u)["xf"],
    }


@pytest.mark.parametrize("operation", ["drag_table", "plant"])
def test_a_model_that_needs_casadi_is_refused_by_its_operation(tmp_path, operation):
    dynamics = create_unsupported_models()[operation]
    guard = SafetyFilter(dynamics, lambda s: 1 - s, n_states=1, u_min=[-1], u_max=[1], horizon=3, decay=0.5)
    for controller in (create_scalar_mpc(dynamics), guard):
        with pytest.raises(ValueError, match=f"needs CasADi at run time.*it uses .*{operation}"):
            flexqp.export(controller, tmp_path / "generated")
    assert list(tmp_path.iterdir()) == []


def test_settings_that_need_python_are_refused(tmp_path):
    with pytest.raises(ValueError, match="deadline"):
        flexqp.export(create_scalar_mpc(lambda s, u: s + u, deadline=0.01), tmp_path)
    with pytest.raises(TypeError, match=r"eps_abs cannot be set in export. Pass it to MPC\(\)"):
        flexqp.export(create_scalar_mpc(lambda s, u: s + u), tmp_path, eps_abs=1e-3)
    assert list(tmp_path.iterdir()) == []
