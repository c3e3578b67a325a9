"""`QPLayer` under `torch.func` and `torch.compile`, compared with eager autograd."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import func

from flexqp.families import random_eq_qp
from flexqp.interop.torch import QPLayer

PROBLEM = random_eq_qp(0, n=6)
Q_BATCH = torch.tensor(np.random.default_rng(0).standard_normal((3, 6)))
P, G = torch.tensor(PROBLEM.P), torch.tensor(PROBLEM.G)
LAYER = QPLayer(h=PROBLEM.h, A=sp.csr_array(PROBLEM.A), b=PROBLEM.b.tolist(), lb=-5.0, eps_abs=1e-9)


def compute_loss(P, q, G):
    result = LAYER.solve(P, q, G)
    return result.x.sin().sum() + result.y_ineq.sum() + result.objective.sum()


def compute_eager_gradients(*tensors):
    inputs = [tensor.clone().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(compute_loss(*inputs), inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_grad_of_vmap_sums_over_shared_tensors():
    gradients = func.grad(lambda *data: func.vmap(compute_loss, (None, 1, None))(*data).sum(), (0, 1, 2))(
        P, Q_BATCH.T, G
    )
    expected = compute_eager_gradients(P, Q_BATCH, G)
    assert_close(gradients, (expected[0], expected[1].T, expected[2]))


def test_vmap_of_grad_gives_per_sample_gradients():
    gradients = func.vmap(func.grad(compute_loss, (0, 1, 2)), (None, 0, None))(P, Q_BATCH, G)
    for index, q in enumerate(Q_BATCH):
        assert_close(tuple(gradient[index] for gradient in gradients), compute_eager_gradients(P, q, G))


@pytest.mark.parametrize("q", [Q_BATCH[0], Q_BATCH])
def test_jacrev(q):
    assert_close(func.jacrev(LAYER, (0, 1, 2))(P, q, G), torch.autograd.functional.jacobian(LAYER, (P, q, G)))


def test_functional_call_differentiates_parameters():
    layer = QPLayer(G=[[1.0]], h=0.0, penalty_ineq=torch.nn.Parameter(torch.tensor(0.5)))
    data = torch.ones(1, 1), torch.tensor([-2.0])
    gradients = func.grad(lambda state: func.functional_call(layer, state, data).sum())(dict(layer.named_parameters()))
    assert_close(gradients, {"penalty_ineq": torch.tensor(-1.0)})


def test_errors_are_raised_under_transforms():
    with pytest.raises(RuntimeError, match="first derivatives only"):
        func.jacrev(func.grad(compute_loss, 1), 1)(P, Q_BATCH[0], G)
    with pytest.raises(ValueError, match="Problem 1 of the batch: P is not"):
        func.vmap(LAYER, (0, None, None))(torch.stack([P, -P]), Q_BATCH[0], G)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_has_no_graph_break(dynamic):
    inputs = [tensor.clone().requires_grad_() for tensor in (P, Q_BATCH, G)]
    loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)(*inputs)
    assert_close(torch.autograd.grad(loss, inputs), compute_eager_gradients(P, Q_BATCH, G))


def test_compiled_graph_has_one_operator_and_follows_its_constants():
    targets = []

    def record_graph(module, example_inputs):
        targets.append([str(node.target) for node in module.graph.nodes])
        return module

    layer = torch.compile(QPLayer(b=1.0), fullgraph=True, backend=record_graph)
    for scale, tolerance in [(1.0, 1e-9), (2.0, 1e-9), (4.0, 1e-10)]:
        x = layer(torch.eye(1), torch.zeros(1), A=sp.csr_array([[scale]]), eps_abs=tolerance)
        assert_close(x, torch.tensor([1 / scale]))
    assert [names.count("flexqp.solve.default") for names in targets] == [1] * len(targets)
