"""`QPLayer`: a QP as a PyTorch module. The solve and its derivative run on the host's cores, in double precision."""

from typing import Any

import numpy as np

from flexqp._util.optional_imports import require_extra
from flexqp.data.conversion import convert_to_floats
from flexqp.interop.layer import LayerResult, Sizes, align_batch_axes, create_layer_result, get_sizes, split_arguments

with require_extra("torch", "flexqp.interop.torch"):
    import torch

from flexqp.interop.torch_host import HostProblem, convert_to_numpy
from flexqp.interop.torch_operator import solve_as_operator

_POSITIONAL_NAMES = ("P", "q", "G", "h", "A", "b", "lb", "ub")


def _convert_to_tensor(name: str, value: Any) -> torch.Tensor:
    """Other arrays are copied, because autograd would not detect their modification before the backward pass."""
    if isinstance(value, torch.Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise ValueError(f"{name} must be real and dense. A constant matrix may be a SciPy sparse matrix.")
        return value
    if torch.compiler.is_compiling():  # Dynamo traces NumPy values as tensors.
        is_numpy = isinstance(value, (np.ndarray, np.generic))
        return torch.as_tensor(value).clone() if is_numpy else torch.tensor(value, dtype=torch.float64)
    array = convert_to_floats(name, value)
    dtype = getattr(value, "dtype", None)
    return torch.from_numpy(array.astype(dtype if dtype in (np.float16, np.float32) else np.float64))


class _EagerSolve(torch.autograd.Function):
    """Keeps the workspace for the backward pass, and avoids the dispatch cost of an operator."""

    @staticmethod
    def forward(context: Any, problem: HostProblem, width: int, *tensors: torch.Tensor) -> torch.Tensor:
        context.problem = problem
        context.save_for_backward(*tensors)  # `problem` shares their memory, so an in-place change must be detected.
        return torch.from_numpy(problem.table[..., :width].copy())

    @staticmethod
    def backward(context: Any, cotangents: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("QPLayer has first derivatives only, so it cannot be used with create_graph=True.")
        problem = context.problem
        inputs = zip(problem.tensors, context.saved_tensors, context.needs_input_grad[2:], strict=True)
        names = [name for name, _, needs_gradient in inputs if needs_gradient]
        gradients = problem.compute_gradients(names, problem.table, problem.status, convert_to_numpy(cotangents))
        return None, None, *map(gradients.get, problem.tensors)


def _solve(arguments: dict[str, Any], returns_x_only: bool) -> tuple[Sizes, torch.Tensor, Any]:
    """Return the sizes, the differentiable outputs or x, and the auxiliary outputs or None."""
    tensors, constants = split_arguments(arguments, _convert_to_tensor)
    dtype, device = None, torch.device("cpu")
    for name, tensor in tensors.items():
        if isinstance(arguments[name], torch.Tensor):
            device = device if tensor.is_cpu else tensor.device
            if tensor.is_floating_point() and tensor.dtype != dtype:
                dtype = tensor.dtype if dtype is None else torch.promote_types(dtype, tensor.dtype)
    dtype = torch.float64 if dtype is None else dtype

    auxiliary: Any
    if tensors and (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
        tensors = align_batch_axes(tensors)
        sizes = get_sizes(tensors | constants)
        table, auxiliary = solve_as_operator(tensors, constants, sizes, returns_x_only)
        table = table[..., : sizes[0]].contiguous() if returns_x_only else table
    else:
        problem = HostProblem(tensors, constants)
        problem.solve(returns_x_only)
        sizes = problem.layer.sizes
        table = _EagerSolve.apply(problem, sizes[0] if returns_x_only else problem.layer.table_width, *tensors.values())
        auxiliary = None if returns_x_only else problem.create_auxiliary_outputs()
    if not returns_x_only:  # Half precision would round the iteration counts.
        auxiliary = auxiliary.to(device, torch.promote_types(dtype, torch.float32))
    return sizes, table.to(device, dtype), auxiliary


class QPLayer(torch.nn.Module):
    """Maps the data of a QP, or of a batch of QPs, to x. It is differentiable in all data and penalties.

    `options` are settings, `threads`, `smoothing`, and arguments of `flexqp.solve_qp` that every call shares.
    A `Parameter` among them is registered as one. Only the symmetric part of P is used.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._names = tuple(options)
        for name, value in options.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *data: Any, **options: Any) -> torch.Tensor:
        """Return x for the arguments of `flexqp.solve_qp`, which may have leading batch axes.

        Invalid data raises `ValueError`. A status other than optimal and infeasible gives a `RuntimeWarning`.
        """
        return _solve(self._merge_arguments(data, options), returns_x_only=True)[1]

    def solve(self, *data: Any, **options: Any) -> LayerResult:
        """Like `forward`, but return all fields of the result. They are NaN for a batch member with invalid data."""
        sizes, table, auxiliary = _solve(self._merge_arguments(data, options), returns_x_only=False)
        return create_layer_result(sizes, table, auxiliary, lambda tensor: tensor.long())

    def _merge_arguments(self, data: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        if len(data) > len(_POSITIONAL_NAMES) or any(name in options for name in _POSITIONAL_NAMES[: len(data)]):
            raise TypeError(f"The arguments are {', '.join(_POSITIONAL_NAMES)}, each given once, and then keywords.")
        positional = {name: value for name, value in zip(_POSITIONAL_NAMES, data, strict=False) if value is not None}
        return {name: getattr(self, name) for name in self._names} | positional | options
