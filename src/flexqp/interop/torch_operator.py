"""The solve and its backward pass as PyTorch operators, for `torch.compile` and `torch.func`."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flexqp.batch.arguments import ARGUMENT_NDIM
from flexqp.interop.layer import Sizes, get_output_widths
from flexqp.interop.torch_host import HostProblem


class _StaticArguments:
    """The arguments of a call that are not tensors. Operators accept no objects, so they refer to these by `key`."""

    def __init__(self, names: tuple[str, ...], constants: dict[str, Any], is_strict: bool) -> None:
        self.names, self.constants, self.is_strict = names, constants, is_strict
        self.key = next(_KEYS)
        _LIVE_ARGUMENTS[self.key] = self

    def create_problem(self, tensors: Sequence[torch.Tensor], *batch_shapes: tuple[int, ...]) -> HostProblem:
        return HostProblem(dict(zip(self.names, tensors, strict=True)), self.constants, *batch_shapes)


_KEYS = itertools.count()
_LIVE_ARGUMENTS = weakref.WeakValueDictionary[int, _StaticArguments]()
_COMPILED_ARGUMENTS: list[_StaticArguments] = []  # Compiled graphs refer to these until the process ends.


@torch.compiler.assume_constant_result
def _register_arguments(names: tuple[str, ...], is_strict: bool, keywords: tuple[str, ...], *values: Any) -> int:
    """Dynamo runs this once for each compilation, and does not trace it."""
    _COMPILED_ARGUMENTS.append(_StaticArguments(names, dict(zip(keywords, values, strict=True)), is_strict))
    return _COMPILED_ARGUMENTS[-1].key


def _specialize_constant(value: Any) -> Any:
    """Make Dynamo recompile when `value` changes, instead of treating it as symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import, and loaded by Dynamo anyway.

    return guard_scalar(value) if isinstance(value, (int, float)) else value


@torch.library.custom_op("flexqp::solve", mutates_args=())
def _solve(
    tensors: list[torch.Tensor], key: int, core_ndims: list[int], widths: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the differentiable and the auxiliary outputs, in float64 on the CPU."""
    arguments = _LIVE_ARGUMENTS[key]
    problem = arguments.create_problem(tensors)
    problem.solve(arguments.is_strict)
    return torch.from_numpy(problem.table.copy()), problem.create_auxiliary_outputs()


@_solve.register_fake
def _create_fake_outputs(tensors: list[torch.Tensor], key: int, core_ndims: list[int], widths: list[int]) -> Any:
    shapes = (tensor.shape[: tensor.ndim - ndim] for tensor, ndim in zip(tensors, core_ndims, strict=True))
    batch_shape = torch.broadcast_shapes(*shapes)
    return tuple(tensors[0].new_empty((*batch_shape, width), dtype=torch.float64, device="cpu") for width in widths)


def _move_mapped_axis(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
    return tensor[None] if axis is None else tensor.movedim(axis, 0)


@_solve.register_vmap
def _map_solve(info: Any, axes: Any, tensors: list[torch.Tensor], *static: Any) -> Any:
    return _solve(list(map(_move_mapped_axis, tensors, axes[0], strict=True)), *static), (0, 0)


@torch.library.custom_op("flexqp::solve_backward", mutates_args=())
def _compute_gradients(
    tensors: list[torch.Tensor], outputs: list[torch.Tensor], key: int, indices: list[int]
) -> list[torch.Tensor]:
    """Return the gradients in the `tensors` at `indices`. `outputs` are the results of `_solve` and cotangents."""
    arguments = _LIVE_ARGUMENTS[key]
    table, auxiliary, cotangents = (output.numpy(force=True) for output in outputs)
    problem = arguments.create_problem(tensors, table.shape[:-1], cotangents.shape[:-1])
    names = [arguments.names[index] for index in indices]
    gradients = problem.compute_gradients(names, table, auxiliary[..., 0], cotangents)
    return [gradients[name].clone() for name in names]  # The outputs of an operator must not share memory.


@_compute_gradients.register_fake
def _create_fake_gradients(tensors: list[torch.Tensor], outputs: Any, key: int, indices: list[int]) -> Any:
    return [tensors[index].new_empty(tensors[index].shape) for index in indices]


@_compute_gradients.register_vmap
def _map_gradients(info: Any, axes: Any, tensors: Any, outputs: Any, key: int, indices: list[int]) -> Any:
    tensors = list(map(_move_mapped_axis, tensors, axes[0], strict=True))
    for index in indices:  # Even a shared tensor has a separate gradient for each mapped index.
        tensors[index] = tensors[index].expand(info.batch_size, *tensors[index].shape[1:])
    outputs = list(map(_move_mapped_axis, outputs, axes[1], strict=True))
    return _compute_gradients(tensors, outputs, key, indices), [0] * len(indices)


@dataclass
class _Call:
    names: tuple[str, ...]
    sizes: Sizes
    key: int
    arguments: _StaticArguments | None  # Keeps `key` valid until the backward pass.


class _Backward(torch.autograd.Function):
    """Lets `torch.func` record the backward pass, and raises if that is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(key: int, indices: tuple[int, ...], *tensors: torch.Tensor) -> Any:
        return tuple(_compute_gradients(list(tensors[3:]), list(tensors[:3]), key, list(indices)))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        raise RuntimeError("QPLayer has first derivatives only.")


class _Solve(torch.autograd.Function):
    """`torch.func` does not support the autograd formulas of custom operators, so this function supplies one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> Any:
        core_ndims = [ARGUMENT_NDIM[name] for name in call.names]
        return _solve(list(tensors), call.key, core_ndims, list(get_output_widths(call.sizes)))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.call = inputs[0]
        context.save_for_backward(*output, *inputs[1:])
        context.mark_non_differentiable(output[1])

    @staticmethod
    def backward(context: Any, cotangents: torch.Tensor, _: Any) -> Any:
        call, (table, auxiliary, *tensors) = context.call, context.saved_tensors
        indices = [
            index
            for index, name in enumerate(call.names)
            if context.needs_input_grad[1 + index] and not name.startswith("priority")
        ]
        if torch.compiler.is_compiling():
            gradients = _compute_gradients(tensors, [table, auxiliary, cotangents], call.key, indices)
        else:
            gradients = _Backward.apply(call.key, tuple(indices), table, auxiliary, cotangents, *tensors)
        by_index = dict(zip(indices, gradients, strict=True))
        return None, *(by_index.get(index) for index in range(len(tensors)))


def solve_as_operator(
    tensors: dict[str, torch.Tensor], constants: dict[str, Any], sizes: Sizes, is_strict: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the differentiable and the auxiliary outputs for the aligned `tensors`, in float64 on the CPU."""
    names = tuple(tensors)
    if torch.compiler.is_compiling():
        values = [_specialize_constant(value) for value in constants.values()]
        call = _Call(names, sizes, _register_arguments(names, is_strict, tuple(constants), *values), None)
    else:
        arguments = _StaticArguments(names, constants, is_strict)
        call = _Call(names, sizes, arguments.key, arguments)
    return _Solve.apply(call, *tensors.values())
