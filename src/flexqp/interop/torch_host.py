"""Solves and differentiates a QP given as PyTorch tensors, on the host and outside autograd."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from flexqp.interop.layer import UNBOUNDED_CODE, Layer, Shape, align_batch_axes, get_batch_shape


def convert_to_numpy(tensor: torch.Tensor) -> Any:
    """Return a float64 array, which shares the memory of `tensor` if it can."""
    return (tensor if tensor.dtype == torch.float64 else tensor.detach().cpu().double()).numpy(force=True)


def _convert_like(tensor: torch.Tensor, array: Any) -> torch.Tensor:
    array = np.asarray(array, order="C").reshape(tensor.shape)
    return torch.from_numpy(array) if tensor.is_cpu and tensor.dtype == torch.float64 else tensor.new_tensor(array)


class HostProblem:
    """The batch of one call. Its batch axes are those of `tensors`, broadcast with `batch_shapes`."""

    def __init__(self, tensors: dict[str, torch.Tensor], constants: dict[str, Any], *batch_shapes: Shape) -> None:
        arrays = align_batch_axes({name: convert_to_numpy(tensor) for name, tensor in tensors.items()})
        epsilons = {
            name: torch.finfo(tensor.dtype).eps
            for name, tensor in tensors.items()
            if tensor.dtype != torch.float64 and tensor.is_floating_point() and tensor.numel()
        }
        self.tensors, self.layer = tensors, Layer(arrays, constants, epsilons)
        self._batch_shape = get_batch_shape(arrays, *batch_shapes)
        self._batch = self.layer.create_batch(arrays, self._batch_shape)

    def solve(self, is_strict: bool) -> None:
        """Set `table` and `status`. If `is_strict`, raise for invalid data and warn if there is no solution."""
        self._result = result = self._batch.solve()
        self.table = self.layer.get_table(result, self._batch_shape)
        self.status = result.status_code.reshape(self._batch_shape)
        if is_strict:
            for index, message in result.errors.items():
                raise ValueError(f"Problem {index} of the batch: {message}")
            for index in (result.status_code >= UNBOUNDED_CODE).nonzero()[0][:1]:
                warnings.warn(f"Problem {index} of QPLayer has the status {result[index].status}.", RuntimeWarning, 1)

    def create_auxiliary_outputs(self) -> torch.Tensor:
        return torch.from_numpy(self.layer.create_auxiliary_outputs(self._result, self._batch_shape))

    def compute_gradients(self, names: Iterable[str], table: Any, status: Any, cotangents: Any) -> dict[str, Any]:
        """Return the gradient in each differentiable tensor among `names`, with its shape, dtype and device."""
        adjoints = self.layer.compute_adjoints(self._batch, self._batch_shape, table, status, cotangents)
        x = table[..., self.layer.columns["x"]]
        if status.any():
            x = np.nan_to_num(x)
        if x.shape[:-1] != self._batch_shape:
            x = np.broadcast_to(x, (*self._batch_shape, x.shape[-1]))
        gradients = self.layer.compute_gradients(names, x, adjoints)
        return {name: _convert_like(self.tensors[name], gradient) for name, gradient in gradients.items()}
