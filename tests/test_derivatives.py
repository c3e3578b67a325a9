"""The layers' gradients against finite differences of the plain solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import flexqp
from flexqp._util import jax_callback
from flexqp.families import make_infeasible, masses, random_eq_qp
from flexqp.interop.jax import solve_qp
from flexqp.interop.torch import QPLayer
from flexqp.qp.inspection import get_workspace
from flexqp.qp.kkt_system import NO_OWNER

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ACCURATE_SETTINGS = {"eps_abs": 1e-11, "eps_rel": 1e-11}
FIELDS = ("x", "objective", "violation", "violation_eq", "violation_ineq", "y_eq", "y_ineq", "y_bound")


def create_feasible_data(seed, n=8):
    problem = random_eq_qp(seed, n)
    data = {name: getattr(problem, name) for name in ("P", "q", "G", "h", "A", "b")}
    interior_point = flexqp.solve(problem.replace(q=-problem.q, h=problem.h - 0.1)).x
    return data | {
        "h_lower": problem.G @ interior_point - 0.7,
        "lb": interior_point - 0.6,
        "ub": interior_point + 0.6,
        "offset": np.array(2.0),
    }


def create_infeasible_data(seed, n=8):
    problem = make_infeasible(random_eq_qp(seed, n), seed, conflicts=2)
    return {name: getattr(problem, name) for name in ("P", "q", "G", "h", "A", "b")}


def create_soft_data(seed):
    data, rng = create_infeasible_data(seed), np.random.default_rng(seed)
    return data | {
        "penalty_ineq": rng.uniform(0.1, 2, data["h"].size),
        "penalty_eq": rng.uniform(0.1, 2, data["b"].size),
    }


def compute_loss(result, fields):
    """Return a fixed linear combination of `fields`, in NumPy, JAX or PyTorch."""
    parts = [getattr(result, name) for name in fields]
    parts = [part.reshape(-1) if hasattr(part, "reshape") else [part] for part in parts]
    return sum(np.cos(7.0 * k + 3 * j).item() * entry for k, part in enumerate(parts) for j, entry in enumerate(part))


def differentiate_with_torch(data, fields, **options):
    tensors = {name: torch.tensor(value, device=DEVICE, requires_grad=True) for name, value in data.items()}
    compute_loss(QPLayer(**options).solve(**tensors), fields).backward()
    return {name: tensor.grad.numpy(force=True) for name, tensor in tensors.items()}


def differentiate_with_jax(data, fields, **options):
    with jax.enable_x64(True):
        return jax.device_get(jax.grad(lambda data: compute_loss(solve_qp(**data, **options), fields))(data))


def assert_matches_finite_differences(gradients, data, fields, names, **options):
    rng, step = np.random.default_rng(0), 1e-5
    for name in names:
        direction = rng.standard_normal(data[name].shape)
        direction = direction + direction.T if name == "P" else direction
        perturbed = (data | {name: data[name] + sign * step * direction} for sign in (1, -1))
        forward_loss, backward_loss = (
            compute_loss(flexqp.solve_qp(**member, **options | ACCURATE_SETTINGS), fields) for member in perturbed
        )
        expected = pytest.approx((forward_loss - backward_loss) / (2 * step), rel=3e-4, abs=3e-4)
        assert (gradients[name] * direction).sum() == expected, name


@pytest.mark.parametrize("create_data", [create_feasible_data, create_soft_data])
@pytest.mark.parametrize(
    "differentiate, seed", [(differentiate_with_jax, 0), *((differentiate_with_torch, seed) for seed in range(12))]
)
def test_all_data_and_penalties(differentiate, seed, create_data):
    data = create_data(seed)
    result = flexqp.solve_qp(**data)
    assert result.status == "optimal" and (result.violation > 0.1) == (create_data is create_soft_data)
    assert_matches_finite_differences(differentiate(data, FIELDS), data, FIELDS, data)


@pytest.mark.parametrize(
    "differentiate, seed", [(differentiate_with_jax, 0), *((differentiate_with_torch, seed) for seed in range(12))]
)
def test_infeasible_gradients_in_objective_and_bounds(differentiate, seed):
    data, fields = create_infeasible_data(seed), FIELDS[:5]
    assert flexqp.solve_qp(**data).status == "infeasible"
    assert_matches_finite_differences(differentiate(data, fields), data, fields, ("P", "q", "h", "b"))


def test_infeasible_matrix_gradients_are_those_of_the_active_rows():
    data = create_infeasible_data(3)
    data["q"] = 20 * data["q"]
    C, bounds = np.r_[data["A"], data["G"]], np.r_[data["b"], data["h"]]
    is_active = abs(C @ flexqp.solve_qp(**data, **ACCURATE_SETTINGS).x - bounds) < 1e-7
    reduced, actual = (
        {"P": data["P"], "q": data["q"], "A": C[is_active], "b": bounds[is_active]},
        differentiate_with_torch(data, ["x"]),
    )
    actual = np.r_[actual["A"], actual["G"]]
    assert_matches_finite_differences({"A": actual[is_active]}, reduced, ["x"], ["A"])
    assert actual[is_active].any() and not actual[~is_active].any()


def test_unique_least_violation_point_is_differentiable_in_the_matrices():
    data = {
        "P": np.eye(2),
        "q": np.ones(2),
        "G": np.array([[-2.0, 0.1], [0.2, -3], [1, 1]]),
        "h": np.array([-1.0, -1, 0]),
    }
    assert_matches_finite_differences(differentiate_with_torch(data, FIELDS[:5]), data, FIELDS[:5], data)


@pytest.mark.parametrize("options", [{"maximize": True}, {"method": "interior"}, {"eps_abs": 1e-5, "eps_rel": 1e-5}])
def test_options(options):
    data, sense = create_feasible_data(1), -1 if "maximize" in options else 1
    data |= {"P": sense * data["P"], "q": sense * data["q"]}
    assert_matches_finite_differences(differentiate_with_torch(data, FIELDS, **options), data, FIELDS, data, **options)


@pytest.mark.parametrize("kkt", ["dense", "sparse", "cg"])
def test_every_back_end(kkt):
    assert_matches_finite_differences(
        differentiate_with_torch(create_feasible_data(4), FIELDS, kkt=kkt),
        create_feasible_data(4),
        FIELDS,
        create_feasible_data(4),
    )


def test_repeated_rows_and_a_linear_objective():
    data = {"q": np.array([1.0, 2]), "G": -np.array([[1.0, 0], [1, 0], [1, 1]]), "h": np.array([-1.0, -1, -3])}
    data["ub"] = np.array([2.5, 9])
    assert_matches_finite_differences(differentiate_with_torch(data, ["x"]), data, ["x"], data, P=None)
    data["q"] = np.array([3.0, 2])
    actual = differentiate_with_torch(data, ["x"])
    assert actual["h"][0] == pytest.approx(actual["h"][1]) and actual["h"][:2].sum() == pytest.approx(np.cos(3) - 1)


def test_badly_scaled_data():
    data, rng = create_feasible_data(2), np.random.default_rng(2)
    d, e = 10 ** rng.uniform(-3, 3, 8), 10 ** rng.uniform(-3, 3, 4)
    scales = {"P": 1e4 * d[:, None] * d, "q": 1e4 * d, "G": e[:, None] * d, "h": e, "h_lower": e, "A": d}
    scales = dict.fromkeys(data, 1.0) | scales | {"lb": 1 / d, "ub": 1 / d}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in data.items()}
    result = QPLayer().solve(**{name: tensors[name] * torch.tensor(scales[name], dtype=float) for name in data})
    compute_loss(result._replace(x=result.x * torch.tensor(d)), ["x"]).backward()
    assert_matches_finite_differences({name: tensors[name].grad.numpy() for name in data}, data, ["x"], data)


def test_single_problem_reuses_its_factorization(monkeypatch):
    batches, differentiate = [], flexqp.batch.solve.Batch.differentiate

    def record_batch(batch, *arguments, **keywords):
        batches.append(batch)
        differentiate(batch, *arguments, **keywords)

    monkeypatch.setattr(flexqp.batch.solve.Batch, "differentiate", record_batch)
    data = {"P": np.eye(2), "q": np.ones(2), "A": np.array([[1.0, 2]]), "b": np.ones(1)}
    differentiate_with_torch(data, ["x"], method="flexqp"), differentiate_with_jax(data, ["x"], method="flexqp")
    owners = [get_workspace(batch.get_workspace(0).driver).kkt.owner for batch in batches]
    assert len(owners) == 2 and NO_OWNER not in owners  # A factorisation for the derivative has no owner.


def test_batches_broadcast_and_sum_their_gradients():
    data, rng = create_soft_data(0) | {"penalty_eq": np.array(0.7)}, np.random.default_rng(0)
    batch = data | {"q": rng.standard_normal((2, 3, 8)), "G": data["G"] + 0.1 * rng.standard_normal((3, 6, 8))}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in batch.items()}
    QPLayer()(**tensors).square().sum().backward()
    expected = {name: np.zeros(value.shape) for name, value in batch.items()}
    for i, j in np.ndindex(2, 3):
        member_tensors = {name: torch.tensor(value, requires_grad=True) for name, value in data.items()}
        member_tensors |= {
            "q": torch.tensor(batch["q"][i, j], requires_grad=True),
            "G": torch.tensor(batch["G"][j], requires_grad=True),
        }
        QPLayer()(**member_tensors).square().sum().backward()
        for name in batch:
            expected[name][{"q": (i, j), "G": j}.get(name, ())] += member_tensors[name].grad.numpy()

    def compute_mapped_loss(batch):
        member = jax.vmap(lambda q, G: solve_qp(**batch | {"q": q, "G": G}).x)
        return jnp.square(jax.vmap(member, (0, None))(batch["q"], batch["G"])).sum()

    with jax.enable_x64(True):
        actual = [
            jax.jit(jax.grad(compute_mapped_loss))(batch),
            jax.grad(lambda batch: jnp.square(solve_qp(**batch).x).sum())(batch),
        ]
    for name in batch:
        for gradient in (tensors[name].grad, *(each[name] for each in actual)):
            np.testing.assert_allclose(gradient, expected[name], atol=1e-5)


@pytest.mark.parametrize("uses_host_memory", [True, False])
@pytest.mark.parametrize("uses_float64", [True, False])
def test_jacobian_with_sparse_constants(monkeypatch, uses_host_memory, uses_float64):
    monkeypatch.setattr(jax_callback, "uses_host_memory", lambda: uses_host_memory)
    problem = masses(int(uses_host_memory), k=2, T=3 + uses_host_memory)
    with jax.enable_x64(uses_float64):
        actual = jax.jacrev(lambda b: solve_qp(problem.P, problem.q, A=problem.A, b=b, lb=problem.lb, ub=problem.ub).x)(
            problem.b
        )
    perturbed = [
        flexqp.solve(problem.replace(b=problem.b + step * np.eye(problem.b.size)[0]), **ACCURATE_SETTINGS).x
        for step in (1e-5, 0)
    ]
    assert actual.dtype == (np.float64 if uses_float64 else np.float32)
    np.testing.assert_allclose(actual[:, 0], (perturbed[0] - perturbed[1]) / 1e-5, atol=1e-4)


def test_jax_statuses_and_isolation_of_invalid_members():
    P, h = np.array([1.0, 1, np.nan, 0])[:, None, None], np.array([[5.0], [-1], [5], [np.inf]])

    def sum_solutions(q, P=P, h=h):
        result = solve_qp(P, q, [[1.0]], h, lb=0.0)
        return jnp.nansum(result.x), result

    with pytest.warns(RuntimeWarning, match=r"P\[0, 0\] is NaN"):
        gradient, result = jax.block_until_ready(jax.grad(sum_solutions, has_aux=True)(-np.ones((4, 1))))
        assert np.isnan(sum_solutions(np.ones(1), P[2], h[2])[1].x).all()
    assert [list(flexqp.Status)[code] for code in result.status] == [
        "optimal",
        "infeasible",
        "numerical_error",
        "unbounded",
    ]
    np.testing.assert_allclose(gradient[:, 0], [-1, 0, 0, 0], atol=1e-5)
    assert result.certificate.y_ineq[1] == pytest.approx(1) and result.ray[3] > 0 and np.isnan(result.x[2])


@pytest.mark.parametrize("solve", [solve_qp, QPLayer()])
@pytest.mark.parametrize(
    "invalid_arguments, message",
    [
        ({"lb": np.zeros(3)}, "lb has shape"),
        ({"G": np.ones((1, 2))}, "G is given without h"),
        ({"P": sp.eye(3)}, "P has shape"),
        ({"q": np.ones((3, 2)), "lb": np.zeros((4, 2))}, "batch axes"),
        ({"q": np.ones(2) * 1j}, "q must be real"),
        ({"smoothing": -1.0}, "smoothing must be"),
        ({"eps": 1}, "not a setting"),
        ({"ub": np.ones((2, 1))}, "ub has the ambiguous shape"),
    ],
)
def test_invalid_arguments_are_named(solve, invalid_arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**{"P": np.eye(2), "q": np.ones(2)} | invalid_arguments)


def test_torch_module():
    layer = QPLayer(G=torch.ones(1, 1), h=[0.0], penalty_ineq=torch.nn.Parameter(torch.tensor(0.5)))
    x = layer(torch.ones(1, 1), q := torch.tensor([[-2.0], [-3]], requires_grad=True))
    x.sum().backward()
    assert x.dtype == torch.float32 and set(layer.state_dict()) == {"G", "penalty_ineq"}
    assert (x[:, 0].tolist(), layer.penalty_ineq.grad) == (pytest.approx([1.5, 2.5]), pytest.approx(-2))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(layer([[1.0]], q).sum(), q, create_graph=True)
    with pytest.raises(ValueError, match="Problem 1 of the batch: P is not"):
        layer(torch.tensor([[[1.0]], [[-1.0]]]), q)
    with pytest.warns(RuntimeWarning, match="unbounded"):
        layer(None, q)
    assert layer([[1.0]], q[:0]).shape == (0, 1)


def test_torch_detects_in_place_modification():
    q, h = torch.ones(2, 1, dtype=float, requires_grad=True), torch.zeros(2, 1, dtype=float)
    x = QPLayer()([[1.0]], q, [[1.0]], h)
    h -= 5
    with pytest.raises(RuntimeError, match="inplace"):
        x.sum().backward()


@pytest.mark.parametrize("kkt", ["dense", "sparse"])
@pytest.mark.parametrize("angle", [1e-2, 1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("is_row_repeated", [False, True])
def test_nearly_dependent_active_rows(angle, kkt, is_row_repeated):
    A = np.array([[1.0, 1, 1, 0], [1, 1 + angle, 1 - angle, 0]])
    repeats = [0, 1, 0] if is_row_repeated else [0, 1]
    b = torch.tensor(A @ np.ones(4), requires_grad=True)
    QPLayer(kkt=kkt)(np.eye(4), np.zeros(4), A=A[repeats], b=b[repeats])[1].backward()
    np.testing.assert_allclose(b.grad, np.linalg.pinv(A)[1], rtol=1e-4)


@pytest.mark.parametrize("nullity", [0, 2])
def test_ill_conditioned_hessian(nullity):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((60, 60)))[0][:, nullity:]
    eigenvalues = np.logspace(0, -8, 60 - nullity)
    P = basis * eigenvalues @ basis.T
    q = torch.tensor(P @ np.ones(60), requires_grad=True)
    (QPLayer()(P, q) @ torch.tensor(basis @ basis[0])).backward()  # Constant along the null space of P.
    expected = -(basis / eigenvalues @ basis.T)[0]
    np.testing.assert_allclose(q.grad.numpy() @ basis, expected @ basis, atol=1e-4 * np.linalg.norm(expected))


@pytest.mark.parametrize("compute_gradients", [differentiate_with_jax, differentiate_with_torch])
@pytest.mark.parametrize(
    "limit, status", [({"max_iterations": 1}, "iteration_limit"), ({"time_limit": 0}, "time_limit")]
)
def test_unfinished_solve_has_nan_gradient(compute_gradients, limit, status):
    with pytest.warns(RuntimeWarning, match=f"NaN, because its status is {status}"):
        gradients = compute_gradients(create_feasible_data(0, n=30), ["x"], **limit)
    assert np.isnan(gradients["q"]).all()


def test_masked_unfinished_solve_has_zero_gradient():
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in create_feasible_data(0, n=30).items()}
    result = QPLayer(max_iterations=1).solve(**tensors)
    torch.where(result.status <= 1, result.objective, 0.0).backward()
    assert result.status > 2 and not any(tensor.grad.any() for tensor in tensors.values())


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int32"])
def test_layers_report_the_precision_of_constraint_data(monkeypatch, dtype):
    epsilons, solve = [], flexqp.batch.solve.Batch.solve
    monkeypatch.setattr(
        flexqp.batch.solve.Batch, "solve", lambda batch: epsilons.append(batch.data.data_epsilon) or solve(batch)
    )
    QPLayer()(torch.eye(2), torch.ones(2), lb=0.0, ub=torch.ones(2, dtype=getattr(torch, dtype)))
    with jax.enable_x64(True):
        solve_qp(jnp.eye(2, dtype="float32"), jnp.ones(2), lb=0.0, ub=jnp.ones(2, dtype)).x.block_until_ready()
    assert epsilons == [jnp.finfo("float64" if dtype == "int32" else dtype).eps] * 2


@pytest.mark.parametrize(
    "matrix_shape, vector_shape", [((0,), (0,)), ((0, 2), (0,)), ((0, 0), (0,)), ((1, 0, 2), (1, 0))]
)
def test_empty_constraints_are_absent(matrix_shape, vector_shape):
    data = {"P": np.eye(2), "q": np.array([1.0, -2]), "ub": np.ones(2)}
    empty = {name: np.empty(matrix_shape) for name in "AG"} | {name: np.empty(vector_shape) for name in "bh"}
    gradients = differentiate_with_torch(data | empty, ["objective"])
    np.testing.assert_allclose(gradients["q"], [-1, 1], atol=1e-6)
    assert (gradients["A"].shape, gradients["b"].shape) == (matrix_shape, vector_shape)
    np.testing.assert_allclose(differentiate_with_jax(data | empty, ["objective"])["q"], [-1, 1], atol=1e-6)


@pytest.mark.parametrize("is_jit_disabled", [False, True])
@pytest.mark.parametrize("lb", [0, 0.0, False, np.zeros(2, np.int32)])
def test_jax_integers_and_python_scalars_do_not_widen_the_result(lb, is_jit_disabled):
    with jax.enable_x64(True), jax.disable_jit(is_jit_disabled):
        x = solve_qp(jnp.eye(2, dtype="float32"), jnp.array([-0.5, 1], "float32"), lb=lb, ub=10**30).x
    assert x.dtype == np.float32
    np.testing.assert_allclose(x, [0.5, 0], atol=1e-6)


@pytest.mark.parametrize(
    "create_data, options",
    [
        (create_feasible_data, {}),
        (create_infeasible_data, {}),
        (create_soft_data, {}),
        (create_soft_data, {"smoothing": 0.01}),
        (create_feasible_data, {"maximize": True}),
    ],
)
def test_forward_mode_matches_reverse_mode(create_data, options):
    data, rng = create_data(1), np.random.default_rng(0)
    if "maximize" in options:
        data["P"] = -data["P"]
    tangents = {name: rng.standard_normal(value.shape) for name, value in data.items()}
    with jax.enable_x64(True):
        _, actual = jax.jvp(lambda data: compute_loss(solve_qp(**data, **options), FIELDS), (data,), (tangents,))
    gradients = differentiate_with_torch(data, FIELDS, **options)
    assert float(actual) == pytest.approx(sum((gradients[name] * tangents[name]).sum() for name in data), rel=1e-6)


def test_jacfwd_under_vmap_matches_jacrev():
    data = create_feasible_data(2)
    q = data["q"] + np.random.default_rng(0).standard_normal((3, 8))

    def solve(q, h):
        return solve_qp(**data | {"q": q, "h": h}).x

    with jax.enable_x64(True):
        forward = jax.jit(jax.vmap(jax.jacfwd(solve, (0, 1)), (0, None)))(q, data["h"])
        reverse = jax.vmap(jax.jacrev(solve, (0, 1)), (0, None))(q, data["h"])
        with pytest.raises(ValueError, match="JVP"):
            jax.hessian(solve)(q[0], data["h"])
    np.testing.assert_allclose(np.concatenate(forward, axis=-1), np.concatenate(reverse, axis=-1), atol=1e-7)


def test_forward_mode_of_an_unfinished_solve_is_nan():
    data = create_feasible_data(0, n=30)
    with jax.enable_x64(True), pytest.warns(RuntimeWarning, match="iteration_limit"):
        _, tangent = jax.jvp(lambda q: solve_qp(**data | {"q": q}, max_iterations=1).x, (data["q"],), (data["q"],))
        assert np.isnan(tangent).all()


@pytest.mark.parametrize("create_data", [create_feasible_data, create_soft_data])
def test_smoothed_gradient_converges_to_the_exact_gradient(create_data):
    data = create_data(3)
    assert_matches_finite_differences(differentiate_with_torch(data, FIELDS, smoothing=1e-11), data, FIELDS, data)


@pytest.mark.parametrize("q", [-40.0, -2.0, 3.0, 50.0])
def test_smoothed_gradient_is_that_of_the_central_path(q):
    """x (x + q) = smoothing is the central path of minimising ½x² + qx subject to x >= 0."""
    tensor, smoothing = torch.tensor([q], dtype=float, requires_grad=True), 1e-3
    x = QPLayer(lb=0.0, smoothing=smoothing)([[1.0]], tensor)
    x.backward()
    expected = 0.5 * (q / np.sqrt(q**2 + 4 * smoothing) - 1)
    assert x.item() == pytest.approx(max(-q, 0), abs=1e-6)
    assert (tensor.grad.item(), 1 + tensor.grad.item()) == pytest.approx((expected, 1 + expected), rel=0.02)


@pytest.mark.parametrize("kkt", ["dense", "sparse"])
@pytest.mark.parametrize("n", [6, 12, 18])
def test_loss_in_the_multipliers_of_dependent_rows(n, kkt):
    """The multipliers are not unique, but A'y = -(x + q) is, and so is the gradient of a loss in it."""
    rng = np.random.default_rng(n)
    independent_rows = rng.standard_normal((n - 1, n))
    A = np.r_[independent_rows, rng.standard_normal((3, n - 1)) @ independent_rows]
    q, weights = torch.zeros(n, dtype=float, requires_grad=True), rng.standard_normal(n)
    y = QPLayer(kkt=kkt).solve(np.eye(n), q, A=A, b=A @ np.ones(n)).y_eq
    (actual,) = torch.autograd.grad(y, q, torch.tensor(A @ weights), retain_graph=True)
    np.testing.assert_allclose(actual, -np.linalg.pinv(A) @ A @ weights, atol=1e-6)
    (least_squares,) = torch.autograd.grad(y[0], q)
    assert least_squares.isfinite().all() and least_squares.any()
