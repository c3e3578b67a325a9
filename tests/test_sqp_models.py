"""The SX interpreter, the forms of CasADi arguments, `casadi.Opti`, interrupts and pickling."""

import pickle
import signal

import casadi as ca
import numpy as np
import pytest
import scipy.sparse as sp
from casadi.tools import entry, struct_SX, struct_symMX, struct_symSX
from scipy.special import erfinv

from flexqp import SQP
from flexqp.nlp.models.casadi_model import CasadiModel
from flexqp.nlp.models.evaluation import create_evaluator

UNARY_NAMES = "sin cos tan exp log sqrt tanh asin acos atan sinh cosh asinh acosh atanh log1p expm1 erf fabs sign"
BINARY_NAMES = (
    "plus minus times rdivide power atan2 hypot fmod remainder fmin fmax copysign lt le eq ne logic_and logic_or"
)


@pytest.mark.parametrize("instance_count", [1, 7, 150])
@pytest.mark.parametrize("is_supported", [True, False])
def test_evaluators_agree_with_casadi(instance_count, is_supported):
    a, b = ca.SX.sym("a"), ca.SX.sym("b", 2)
    unary = [getattr(ca, name)(a) for name in f"{UNARY_NAMES} floor ceil logic_not".split()]
    binary = [getattr(ca, name)(a, b[0]) for name in BINARY_NAMES.split()]
    others = [-a, a**2, 2 * a, 1 / a, a**2.5, np.pi, b[1], b[0] * a, ca.if_else(a < b[1], a, b[0])]
    others += [] if is_supported else [ca.interpolant("table", "linear", [[-9, 0, 9]], [1, 0, 2])(a)]
    function = ca.Function("terms", [a, b], [ca.vertcat(*unary, *binary), ca.vertcat(*others)])
    table = np.random.default_rng(0).standard_normal((instance_count, 3))
    table[1::3] = table[1::3].round() + 0.0
    outputs = [np.zeros((instance_count, function.numel_out(k))) for k in range(2)]
    evaluate = create_evaluator(function, [table[:, :1], table[:, 1:]], outputs)
    evaluate()
    assert (evaluate.program is not None) == is_supported
    for actual, expected in zip(outputs, function(table[:, :1].T, table[:, 1:].T), strict=True):
        np.testing.assert_allclose(actual, expected.full().T, rtol=1e-13)


def test_erfinv():
    """CasADi's own has only six digits."""
    x, values = ca.SX.sym("x", 47), np.r_[np.linspace(-1, 1, 41), 1e-200, 1e-9, -1e-5, 0.999, 2, np.nan]
    actual = np.zeros(47)
    evaluate = create_evaluator(ca.Function("erfinv", [x], [ca.erfinv(x)]), [values], [actual])
    evaluate()
    assert evaluate.program is not None
    np.testing.assert_allclose(actual, erfinv(values), rtol=1e-13)


@pytest.mark.parametrize("symbol_type", [ca.SX, ca.MX])
def test_matrix_arguments_have_the_shape_of_their_symbol(symbol_type):
    x, p = symbol_type.sym("x", 2, 3), symbol_type.sym("p", 2, 3)
    solver, value = SQP({"x": x, "p": p, "f": ca.sumsqr(x - p), "g": x}), np.arange(6.0).reshape(2, 3)
    for form in (value, value.tolist(), ca.DM(value), value.ravel(order="F"), ca.vec(ca.DM(value)).T):
        np.testing.assert_allclose(solver.solve(x0=form, p=form).x, value.ravel(order="F"), atol=1e-6)
        np.testing.assert_allclose(solver.solve(lbg=form, p=-1).x, value.ravel(order="F"), atol=1e-6)
    for name in ("p", "x0", "lbx", "ubg", "lam_g0"):
        for transposed in (value.T, ca.DM(value).T):
            with pytest.raises(ValueError, match=rf"{name} has shape \(3, 2\), but needs shape \(2, 3\)"):
                solver.solve(**{"p": 0} | {name: transposed})


@pytest.mark.parametrize("symbol_type", [ca.SX, ca.MX])
def test_sparse_parameter(symbol_type):
    x, p = symbol_type.sym("x", 2), symbol_type.sym("p", ca.Sparsity.upper(2))
    solver = SQP({"x": x, "p": p, "f": ca.sumsqr(p @ x - 1)})
    for value in (np.array([[1, 3], [0, 2]]), ca.sparsify(ca.DM([[1, 3], [0, 2]])), np.array([1.0, 3, 2])):
        np.testing.assert_allclose(solver.solve(p=value).x, [-0.5, 0.5], atol=1e-6)
    with pytest.raises(ValueError, match="outside the sparsity pattern"):
        solver.solve(p=np.ones((2, 2)))


@pytest.mark.parametrize("create_struct", [struct_symSX, struct_symMX])
def test_structs(create_struct):
    x, p = create_struct([entry("position", shape=2), entry("speed")]), create_struct(["target"])
    nlp = {"x": x, "p": p, "f": ca.sumsqr(x["position"] - p["target"]) + (x["speed"] + 3) ** 2}
    np.testing.assert_allclose(SQP(nlp).solve(x0=x(0), lbx=x(-1), p=p(2)).x, [2, 2, -1], atol=1e-6)
    if create_struct is struct_symSX:
        g = struct_SX([entry("limit", expr=x["position"])])
        np.testing.assert_allclose(SQP(nlp | {"g": g}).solve(ubg=g(1), p=2).x, [1, 1, -3], atol=1e-6)


def create_opti():
    opti = ca.Opti()
    point, unused, radius = opti.variable(1, 2), opti.variable(), opti.parameter()
    disc = ca.sumsqr(point) <= radius
    opti.minimize(ca.sumsqr(point - ca.DM([[4, 3]])))
    opti.subject_to(disc)
    opti.set_value(radius, 1)
    opti.set_initial(unused, 7)
    return opti, point, unused, radius, disc


def test_opti_is_read_back_by_its_own_symbols():
    opti, point, unused, radius, disc = create_opti()
    solver = SQP(opti)
    setup_time, first = solver.setup_time, solver.solve()
    opti.set_value(radius, 4)
    np.testing.assert_allclose(solver.solve().value(point), [1.6, 1.2], atol=1e-6)
    assert solver.setup_time == setup_time  # New values need no new set-up.
    np.testing.assert_allclose(solver.solve(p=9).value(point), [2.4, 1.8], atol=1e-6)
    np.testing.assert_allclose(first.value(point), [0.8, 0.6], atol=1e-6)
    assert [first.value(each) for each in (radius, unused, opti.dual(disc))] == pytest.approx([1, 7, 4], abs=1e-5)
    assert pickle.loads(pickle.dumps(first)).explain() == first.explain()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(solver)).solve().x, [1.6, 1.2], atol=1e-6)


def test_opti_changes_after_construction_apply():
    opti, point, *_ = create_opti()
    solver = SQP(opti)
    opti.subject_to(point[1] == 0)
    np.testing.assert_allclose(solver.solve().value(point), [1, 0], atol=1e-6)
    opti.minimize(-ca.sumsqr(point))
    for sign in (-1, 1):
        opti.set_initial(point[0], 0.5 * sign)
        np.testing.assert_allclose(solver.solve().value(point), [sign, 0], atol=1e-6)


def test_invalid_opti():
    opti, point, unused, *_ = create_opti()
    opti.subject_to(point[0] <= opti.parameter())
    with pytest.raises(ValueError, match="has no value"):
        SQP(opti).solve()
    opti.subject_to(unused >= 0)
    opti.set_domain(unused, "integer")
    with pytest.raises(ValueError, match="integer variable"):
        SQP(opti)


class InterruptedFunction(ca.Callback):
    """(x - 2)^2, which calls `interrupt` at the first x above 0.3."""

    def __init__(self, interrupt):
        ca.Callback.__init__(self)
        self.interrupts = [interrupt]
        self.construct("objective", {"enable_fd": True})

    def eval(self, arguments):
        if float(arguments[0]) > 0.3 and self.interrupts:
            self.interrupts.pop()()
        return [(arguments[0] - 2) ** 2]


def raise_interrupt():
    raise KeyboardInterrupt


def swallow_signal():
    """CasADi's integrators do this."""
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("interrupt", [raise_interrupt, swallow_signal, lambda: signal.raise_signal(signal.SIGINT)])
def test_an_interrupt_inside_casadi_ends_the_solve(interrupt):
    function, x = InterruptedFunction(interrupt), ca.MX.sym("x")
    solver, handler = SQP({"x": x, "f": function(x)}), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solver.solve()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert solver.solve().x[0] == pytest.approx(2, abs=1e-5)


@pytest.mark.parametrize("symbol_type", [ca.SX, ca.MX])
def test_a_pickled_solver_gives_the_same_result(symbol_type):
    x, p = symbol_type.sym("x", 2), symbol_type.sym("p", 2, 2)
    solver = SQP({"x": x, "p": p, "f": ca.sumsqr(p @ x - 1), "g": x[0] * x[1]}, hessian="quasi-newton")
    copy, arguments = pickle.loads(pickle.dumps(solver)), {"p": [[1, 2], [0, 1]], "lbg": 0.5, "x0": 1}
    assert copy.settings == solver.settings and copy.solve(**arguments).status == "optimal"
    np.testing.assert_array_equal(copy.solve(**arguments).x, solver.solve(**arguments).x)


@pytest.mark.parametrize("method", ["linear", "bspline"])
@pytest.mark.parametrize("symbol_type", [ca.SX, ca.MX])
def test_derivatives_through_nested_lookup_tables(symbol_type, method):
    rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 9)
    curve = ca.interpolant("curve", method, [grid], rng.uniform(-1, 1, 9))
    surface = ca.interpolant("surface", method, [grid, grid], rng.uniform(-1, 1, 81))
    x, p, multipliers = symbol_type.sym("x", 3), symbol_type.sym("p"), rng.standard_normal(2)
    f = curve(p * x[0] + curve(x[1] * x[2])) ** 2
    g = ca.vertcat(surface(ca.vertcat(ca.sin(x[0]), curve(x[1]) * x[2])), x[0] * curve(0.3))
    model = CasadiModel(ca.Function("nlp", [x, p], [f, g]), "exact")
    model.point[:3], model.parameters[:], model.multipliers[:] = rng.uniform(-1, 1, 3), 0.7, multipliers
    model.compute_derivatives()
    assert model.derivative_evaluators[-1].program is not None
    derivatives = [ca.gradient(f, x), ca.jacobian(g, x), ca.hessian(f + ca.dot(multipliers, g), x)[0]]
    gradient, *matrices = ca.Function("expected", [x, p], derivatives)(model.point[:3], 0.7)
    np.testing.assert_allclose(model.gradient, gradient.full().ravel(), atol=1e-12)
    actual = (model.jacobian, model.jacobian_pattern), (model.hessian, model.hessian_pattern)
    for (values, (start, column)), expected in zip(actual, matrices, strict=True):
        matrix = sp.csr_array((values, column, start), expected.shape)
        np.testing.assert_allclose(matrix.toarray(), expected.full(), atol=1e-12)
