"""A status is a verified claim, and a start where the model is singular is no obstacle."""

import casadi as ca
import numpy as np
import pytest
from scipy.optimize import minimize

from benchmarks.nonlinear import control_models, trajectories
from benchmarks.nonlinear.case import Case
from flexqp import SQP
from flexqp.control import MPC, OCP
from flexqp.interop.scipy import sqp
from flexqp.nlp import iteration

X = ca.SX.sym("x", 2)


@pytest.mark.parametrize("max_iterations", [10, 25, 50, 100])
def test_a_limit_is_never_infeasible(max_iterations):
    case = trajectories.dubins_straight(171)
    result = SQP(case.nlp, max_iterations=max_iterations).solve(**case.arguments)
    assert result.status == "optimal" or (result.status, result.iterations) == ("iteration_limit", max_iterations)


@pytest.mark.parametrize(
    ("f", "bounds", "expected"),
    [
        (-ca.exp(X[0]), {"lbx": 0, "ubx": 60}, 60),
        (-ca.exp(X[0]), {"lbg": 0, "ubg": 60}, 60),
        (-(X[0] ** 3), {"x0": 1, "ubx": 1e9}, 1e9),
        (1e30 * (X[0] ** 2 - 4 * X[0]), {"x0": 1}, 2),
    ],
)
def test_a_large_objective_is_not_unbounded(f, bounds, expected):
    result = SQP({"x": X[0], "f": f, "g": X[0]}).solve(**bounds)
    assert (result.status, result.x[0]) == ("optimal", pytest.approx(expected))


@pytest.mark.parametrize("f", [-X[0], -(X[0] ** 2) - X[0]])
def test_unbounded(f):
    assert SQP({"x": X, "f": f, "g": X[1] - X[0]}).solve(lbg=0, ubg=1).status == "unbounded"


def test_a_kink_is_not_optimal():
    result = SQP({"x": X, "f": (X[0] - 1) ** 2 + 1e-5 * ca.fmax(X[1] - 0.3, 0.6 - 2 * X[1])}).solve()
    assert result.status != "optimal"


@pytest.mark.parametrize(
    ("nlp", "arguments", "expected"),
    [
        ({"f": -ca.dot(ca.DM([1, 3]), ca.log(X)), "g": ca.sum1(X)}, {"lbx": 0, "lbg": 4, "ubg": 4}, [1, 3]),
        ({"f": ca.dot(X, ca.log(X)), "g": ca.sum1(X)}, {"lbx": 0, "lbg": 1, "ubg": 1}, [0.5, 0.5]),
        ({"f": -ca.sum1(X + ca.log(-X))}, {"ubx": 0}, [-1, -1]),
        ({"f": ca.sumsqr(X - ca.DM([3, 4])), "g": ca.norm_2(X)}, {"ubg": 1}, [0.6, 0.8]),
        ({"f": (X[0] - 2) ** 2 + ca.sqrt(X[1])}, {"lbx": [-9, 0], "ubx": [9, 0]}, [2, 0]),
    ],
)
def test_a_singular_start_is_moved(nlp, arguments, expected):
    result = SQP({"x": X} | nlp).solve(**arguments)
    assert result.status == "optimal"
    np.testing.assert_allclose(result.x, expected, atol=1e-5)


def test_mpc_starts_at_a_kink_of_the_dynamics():
    ocp = OCP(
        lambda s, u: u - 0.3 * ca.norm_2(s) * s,
        n_states=2,
        n_inputs=2,
        horizon=10,
        dt=0.1,
        stage_cost=lambda s, u: ca.sumsqr(s - 5),
        u_max=2,
    )
    action = MPC(ocp).step([0, 0])
    assert (action.status, action.u.tolist()) == ("optimal", pytest.approx([2, 2]))


def test_unstable_integration_is_not_infeasible():
    ocp = OCP(
        lambda s, u: -1e3 * s**3 + u, n_states=1, n_inputs=1, horizon=10, dt=0.1, u_min=-1, u_max=1, max_iterations=100
    )
    assert ocp.solve([1.0]).status != "infeasible"


def test_a_real_time_step_reports_a_conflict():
    ocp = OCP(
        lambda s, u: s + u + 0.01 * ca.sin(s),
        n_states=1,
        n_inputs=1,
        horizon=10,
        stage_cost=lambda s, u: s**2 + u**2,
        u_min=-0.1,
        u_max=0.1,
        s_max=1,
    )
    controller = MPC(ocp, real_time=True)
    actions = [controller.step([state]) for state in (0.5, 0.4, 3.0, 2.9, 0.5)]
    assert [action.status == "infeasible" for action in actions] == [False, False, True, True, False]
    assert actions[1].plan.result.iterations == 1 and actions[2].u[0] == pytest.approx(-0.1)


@pytest.mark.parametrize("factor", [1e-7, 1e-14])
def test_the_minimiser_does_not_depend_on_a_small_objective_factor(factor):
    objective = ca.sum1(X**6) + ca.sumsqr(X - 1)
    result = SQP({"x": X, "f": factor * objective}).solve(x0=[15, 30])
    assert result.status == "optimal"
    np.testing.assert_allclose(6 * result.x**5 + 2 * (result.x - 1), 0, atol=1e-3)


@pytest.mark.parametrize("start", [[3e-4, 1.2], [1, 1]])
@pytest.mark.parametrize("interface", ["casadi", "differences", "gradient"])
def test_a_fit_with_a_small_parameter(interface, start):
    times = np.linspace(0, 4, 40)
    error = ca.sumsqr(X[0] * ca.exp(-X[1] * times) - 2e-4 * np.exp(-0.7 * times))
    function = ca.Function("error", [X], [error, ca.gradient(error, X)])
    if interface == "casadi":
        result = SQP({"x": X, "f": error}).solve(x0=start)
    else:
        jac = (lambda x: function(x)[1].full().ravel()) if interface == "gradient" else None
        result = minimize(lambda x: float(function(x)[0]), start, method=sqp, jac=jac).details
    assert result.status == "optimal"
    np.testing.assert_allclose(result.x, [2e-4, 0.7], rtol=1e-2)


def test_a_nonsmooth_minimum_ends_before_the_iteration_limit():
    returns = np.array([[0.045, 0.012], [-0.003, 0.078]])
    result = minimize(
        lambda x: -(returns @ x).mean() / ((returns @ x).std() + 0.04),
        [0.5, 0.5],
        method=sqp,
        bounds=[(0, 1)] * 2,
        constraints={"type": "ineq", "fun": lambda x: 1 - x.sum()},
    )
    assert result.nit < 500 and result.x == pytest.approx([11 / 19, 8 / 19], abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_reactor_in_si_units_needs_no_guess(seed):
    nlp, arguments = control_models.build_reactor_collocation(seed)
    solver, case = SQP(nlp), Case.from_arguments("reactor", nlp, arguments)
    result = solver.solve(**arguments | {"x0": None})
    assert (result.status, case.find_error(result.x, result.lam_g, result.lam_x)) == ("optimal", "")
    assert result.objective == pytest.approx(solver.solve(**arguments).objective)


def test_a_solution_on_a_bound_where_the_derivative_is_infinite():
    """Two tanks with square-root outflow. The first one runs empty."""
    levels, inflow = ca.SX.sym("levels", 2, 30), ca.SX.sym("inflow", 1, 30)
    previous = ca.horzcat(ca.DM.ones(2), levels[:, :-1])
    outflow = ca.sqrt(previous)
    gaps = levels - previous - 0.1 * (ca.vertcat(inflow, outflow[0, :]) - outflow)
    cost = ca.sumsqr(previous[1, :] - 0.3) + 1e-3 * ca.sumsqr(inflow)
    result = SQP({"x": ca.vertcat(inflow, levels), "f": cost, "g": gaps}).solve(x0=1, lbx=0, ubx=3, lbg=0, ubg=0)
    assert (result.status, result.objective) == ("optimal", pytest.approx(5.18194, abs=1e-4))


@pytest.mark.parametrize(("horizon", "angle"), [(40, 0.2), (50, 0.12), (60, 0.2), (80, 0.2)])
def test_an_unstable_plant_with_only_input_bounds_is_feasible(horizon, angle):
    """The pendulum falls whatever the input, so the states grow to 1e7."""
    ocp = OCP(
        lambda s, u: [s[1], 19.6 * s[0] + u],
        n_states=2,
        n_inputs=1,
        horizon=horizon,
        dt=0.05,
        stage_cost=lambda s, u: ca.sumsqr(s) + 0.1 * u**2,
        u_min=-2,
        u_max=2,
    )
    plan = ocp.solve([angle, 0])
    assert plan.status == "optimal" and plan.violations["dynamics"].max() < 1e-6
    np.testing.assert_allclose(plan.inputs[: horizon // 2], -2)


def test_a_singular_system_of_equations_has_zero_multipliers():
    result = SQP({"x": X, "g": [ca.sum1(X) - 2, ca.sumsqr(X) - 2]}).solve(x0=[3, 0], lbg=0, ubg=0)
    assert result.status == "optimal" and result.violation < 1e-7 and abs(result.lam_g).max() < 1e-2


def test_an_sx_model_is_solved_in_one_call(monkeypatch):
    solver = SQP({"x": X, "f": 100 * (X[1] - X[0] ** 2) ** 2 + (1 - X[0]) ** 2, "g": ca.sumsqr(X)})
    resume, requests = iteration.run_iteration.entry_point, []

    def record_request(*arguments):
        requests.append(resume(*arguments))
        return requests[-1]

    monkeypatch.setattr(iteration.run_iteration, "entry_point", record_request)
    result = solver.solve(ubg=1)
    assert result.status == "optimal" and result.iterations > 5 and len(requests) == 1


@pytest.mark.parametrize("start", [[1.2, -1.2, 0.98], [30, -30, 1.0002], [-5, 5, 1]])
def test_an_endless_valley_of_the_violation_is_not_infeasible(start):
    """Fletcher's equations have a solution, and a violation that also decreases for ever as x[0] = -x[1] grows."""
    x = ca.SX.sym("x", 3)
    g = x[0] + x[1] * x[2] ** ca.DM([1, 2, 3]) - ca.DM([0.032, 0.056, 0.099])
    result = SQP({"x": x, "g": g}).solve(x0=start, lbg=0, ubg=0)
    assert result.status != "infeasible" and (result.status == "optimal") == (result.violation < 1e-7)


def test_a_real_time_step_does_bounded_work():
    task = trajectories.dubins(100).task
    controller, state = MPC(task.ocp(), real_time=True), task.start
    plan = controller.step(state).plan
    clearances = [float(ca.mmin(task.stage(s, [0, 0])[2])) for s in plan.states]
    on_disc, rng = plan.states[np.argmin(clearances)], np.random.default_rng(0)
    counts = [controller.step(on_disc + 0.3 * rng.standard_normal(3)).plan.result.iterations for _ in range(30)]
    assert 1 < max(counts) <= 4
