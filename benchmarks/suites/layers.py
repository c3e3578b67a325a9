"""A forward and a backward pass through a QP layer, with gradients in all the data. Each solver may use all cores."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import flexqp
from benchmarks.options import Options
from benchmarks.timing import Runner, compare_solvers, time_call
from flexqp.families import random_eq_qp

CASES = {"batch": (256, 50), "small": (1, 50), "large": (1, 500)}  # Problems and variables.
NAMES = ("P", "q", "G", "h", "A", "b")
X_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2


def create_stacked_data(seed: int, count: int, n: int) -> list[np.ndarray]:
    problems = [random_eq_qp(seed * count + k, n) for k in range(count)]
    return [np.stack([getattr(problem, name) for problem in problems]) for name in NAMES]


def _compute_reference(data: list[np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return x and the gradient of weights'x in q by NumPy, on an active set that flexqp finds and NumPy verifies."""
    solutions = []
    for P, q, G, h, A, b, weight in zip(*data, weights, strict=True):
        active = flexqp.solve_qp(P, q, G, h, A, b, eps_abs=1e-11, eps_rel=1e-11).y_ineq > 1e-8
        H = np.r_[G[active], A]
        K = np.block([[P, H.T], [H, np.zeros((len(H), len(H)))]])
        point, adjoint = np.linalg.solve(K, np.c_[np.r_[-q, h[active], b], np.r_[-weight, np.zeros(len(H))]]).T
        assert (point[q.size :][: active.sum()] > -1e-7).all() and (G @ point[: q.size] < h + 1e-7).all()
        solutions.append((point[: q.size], adjoint[: q.size]))
    x, gradient = map(np.array, zip(*solutions, strict=True))
    return x, gradient


def _compute_errors(reference: tuple[np.ndarray, np.ndarray], outcome: Any) -> tuple[float, float]:
    """Return the maximum relative error in x, and the median in the gradient, which the peers smooth."""
    x, gradient = (
        np.linalg.norm(np.asarray(actual) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        for actual, expected in zip(outcome, reference, strict=True)
    )
    return x.max(), np.median(gradient)


def _validate_outcome(reference: tuple[np.ndarray, np.ndarray], outcome: Any) -> str:
    x, gradient = _compute_errors(reference, outcome)
    return "" if x <= X_TOLERANCE and gradient <= GRADIENT_TOLERANCE else f"x {x:.0e}, gradient {gradient:.0e}"


def _create_jax_pass(solve: Callable[..., Any], data: list[np.ndarray], weights: np.ndarray) -> Callable[[], Any]:
    import jax

    def compute_loss(*arrays: Any) -> Any:
        x = jax.vmap(solve)(*arrays) if len(weights) > 1 else solve(*(array[0] for array in arrays))[None]
        return (weights * x).sum(), x

    def run() -> Any:
        gradients, x = jax.block_until_ready(compiled(*arrays))
        return x, gradients[1]

    compiled, arrays = jax.jit(jax.grad(compute_loss, range(len(data)), has_aux=True)), jax.device_put(data)
    run()
    return run


def _create_torch_pass(solve: Callable[..., Any], data: list[np.ndarray], weights: np.ndarray) -> Callable[[], Any]:
    import torch

    tensors, seed = [torch.tensor(array, requires_grad=True) for array in data], torch.tensor(weights)

    def run() -> Any:
        x = solve(*tensors)
        return x.detach(), torch.autograd.grad(x, tensors, seed)[1]

    return run


def _create_cvxpylayer(data: list[np.ndarray], solver: str, settings: dict[str, Any]) -> Callable[..., Any]:
    """The Moreau back end takes P itself as a parameter. The others need its Cholesky factor, which is not timed."""
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    P, q, G, h, A, b = parameters = [cp.Parameter(array.shape[1:]) for array in data]
    x = cp.Variable(q.size)
    if solver == "MOREAU":
        P = parameters[0] = cp.Parameter(P.shape, PSD=True)
    cost = cp.quad_form(x, P) if solver == "MOREAU" else cp.sum_squares(P @ x)
    problem = cp.Problem(cp.Minimize(0.5 * cost + q @ x), [G @ x <= h, A @ x == b])
    layer = CvxpyLayer(problem, parameters, [x], solver=solver, solver_args=settings)
    return lambda *tensors: layer(*tensors)[0]


def _generate_passes(data: list[np.ndarray], weights: np.ndarray, options: Options) -> Iterator[tuple[str, str, Any]]:
    from flexqp.interop.jax import solve_qp
    from flexqp.interop.torch import QPLayer

    settings, eps = options.get_flexqp_settings(), options.eps
    yield "flexqp.jax", "", _create_jax_pass(lambda *arrays: solve_qp(*arrays, **settings).x, data, weights)
    yield "flexqp.torch", "", _create_torch_pass(QPLayer(**settings), data, weights)
    if not options.peers:
        return
    import qpax

    def solve_with_qpax(backend: str, P: Any, q: Any, G: Any, h: Any, A: Any, b: Any) -> Any:
        return qpax.solve_qp_primal(P, q, A, b, G, h, backend=backend, solver_tol=eps, target_kappa=eps)

    for backend in "ei":
        yield "qpax", f"backend {backend}", _create_jax_pass(partial(solve_with_qpax, backend), data, weights)
    yield "cvxpylayers", "Moreau", _create_torch_pass(_create_cvxpylayer(data, "MOREAU", {}), data, weights)
    if data[1].shape[1] > 100:  # diffcp is the slowest by far, and its dense derivative grows as the cube.
        return
    factored_data = [np.linalg.cholesky(data[0]).mT, *data[1:]]
    yield (
        "cvxpylayers",
        "diffcp",
        _create_torch_pass(_create_cvxpylayer(data, "DIFFCP", {"eps": eps, "mode": "dense"}), factored_data, weights),
    )


def _compare_layers(count: int, n: int, options: Options) -> None:
    data = create_stacked_data(options.seed, count, n)
    reference = _compute_reference(data, weights := np.random.default_rng(options.seed).standard_normal((count, n)))
    passes = _generate_passes(data, weights, options)
    runners = [
        Runner(name, setup, partial(time_call, run), partial(_validate_outcome, reference))
        for name, setup, run in passes
    ]
    row = compare_solvers(runners, 10 * options.budget)
    best = min((runner.score for name, runner in row.items() if "flexqp" not in name), default=np.nan)
    print(f"{f'{count} x {n} variables':30}{'ms':>10}{'ratio':>8}{'x error':>10}{'gradient':>10}")
    for runner in runners:
        errors = "".join(f"{error:10.0e}" for error in _compute_errors(reference, runner.outcome))
        ratio = "failed" if runner.error else f"{best / runner.seconds:.2f}"
        print(f"  {runner.solver + ' ' + runner.setup:28}{1e3 * runner.seconds:10.2f}{ratio:>8}{errors}", flush=True)


def run_layers(options: Options) -> None:
    """forward and backward through the JAX and PyTorch layers, against qpax and cvxpylayers"""
    import jax

    with jax.enable_x64(True):
        for case in filter(options.is_selected, CASES):
            _compare_layers(*CASES[case], options)
