"""Solves a batch on a JAX device. The host scales each problem, and the device runs the ADMM rounds.

The device's iterates are only starting points: the host verifies each one, and continues the solve if it fails.
"""

import math
import warnings
from time import perf_counter
from typing import Any

import numpy as np

from flexqp._jit.arrays import Array2D
from flexqp._util.optional_imports import require_extra
from flexqp.batch import kernels
from flexqp.batch.result import BatchResult, get_column_layout
from flexqp.batch.solve import Batch
from flexqp.batch.threads import run_in_ranges
from flexqp.data import standard_form
from flexqp.policy.weights import Policy
from flexqp.qp.stepping import EXPORTED_PART_COUNT
from flexqp.settings import Settings

with require_extra("jax", 'solve_batch(device="gpu")'):
    import jax

from flexqp.unfolded.solver import InitialState, run_rounds

_CHUNK_BYTES = 2**31  # Of the device's memory.
_DOUBLES_PER_ROW = 100  # The state of the rounds and of the policy.
_MAX_DENSE_VARIABLES = 2000  # Above this, or if a dense problem fills a chunk, conjugate gradients are used.
_TOLERANCE_FACTOR = 0.1  # The host's optimality test is stricter than the device's merit function.
_MAX_WARM_START_MERIT = 1e-2  # Above this, the host discards the device's iterate.


def _select_device(device: Any) -> Any:
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise ValueError(f"device must be 'cpu', 'gpu' or a jax.Device, got {device!r}.")
    try:
        return jax.devices("gpu")[0]
    except RuntimeError:
        advice = 'Install JAX with GPU support, such as "jax[cuda12]", or use device="cpu", which is much faster.'
        warnings.warn(f"JAX finds no GPU, so the rounds run on its CPU back end. {advice}", RuntimeWarning, 4)
        return jax.devices("cpu")[0]


def _load_learned_policy(settings: Settings) -> Policy:
    if settings.method not in ("auto", "flexqp") or settings.policy in ("adaptive", "fixed"):
        raise ValueError('A device runs only the rounds of a learned policy. Use device="cpu" for other methods.')
    if isinstance(settings.policy, Policy):
        return settings.policy
    return Policy.default() if settings.policy in (None, "default") else Policy.load(settings.policy)


def _export_scaled_problems(
    batch: Batch, first: int, length: int, entry_counts: list[int]
) -> tuple[InitialState, Array2D]:
    """Return `length` scaled problems starting at index `first`, and the factors that unscale their x and y."""
    n, row_count = batch.sizes[0], sum(batch.sizes)
    vectors = np.full((length, EXPORTED_PART_COUNT * row_count), np.nan)
    P, C = (np.zeros((length, size)) for size in entry_counts)

    def export_range(thread: int, start: int, end: int) -> None:
        tables = vectors[start:end], P[start:end], C[start:end]
        kernels.export_range(batch.get_workspace(thread), first + start, *tables)

    run_in_ranges(min(length, batch.data.count - first), batch.solve_work / 5, batch.threads, export_range)
    *row_vectors, curvature, x_scale, y_scale = np.hsplit(vectors, EXPORTED_PART_COUNT)
    return InitialState._make([*row_vectors, curvature[:, :n], P, C]), np.hstack([x_scale[:, :n], y_scale])


def solve_on_device(batch: Batch, device: Any) -> BatchResult:
    """Solve `batch` with ADMM rounds on `device`, which is "gpu" or a `jax.Device`."""
    start_time, settings, count = perf_counter(), batch.settings, batch.data.count
    tensors, device = _load_learned_policy(settings).tensors, _select_device(device)
    n, row_count, steps_per_round = batch.sizes[0], sum(batch.sizes), tensors["first_relaxation"].shape[1]
    P, C = (standard_form.get_csr_arrays(batch.data.template.standard_form, part)[:2] for part in (True, False))
    entry_counts, dense_doubles = [P[1].size, C[1].size], n * (2 * row_count + 3 * n)
    is_too_large = n > _MAX_DENSE_VARIABLES or 8 * dense_doubles > _CHUNK_BYTES
    uses_cg = settings.kkt == "cg" or settings.kkt != "dense" and is_too_large
    doubles = _DOUBLES_PER_ROW * row_count + (6 * sum(entry_counts) if uses_cg else dense_doubles)
    chunk_count = max(math.ceil(8 * doubles * count / _CHUNK_BYTES), 1)
    length = max(math.ceil(count / chunk_count), 1)  # Equal chunks make JAX compile once.
    target_merit = _TOLERANCE_FACTOR * max(settings.eps_abs, settings.eps_rel)
    max_rounds = int(settings.max_iterations) // steps_per_round
    table, columns = batch.create_table(), get_column_layout(batch.sizes)
    for first in range(0, count, length):
        deadline = perf_counter() + (math.inf if settings.time_limit is None else settings.time_limit)
        start, unscaling = _export_scaled_problems(batch, first, length, entry_counts)
        with jax.enable_x64(True), jax.default_device(device), jax.default_matmul_precision("highest"):
            best = run_rounds(start, P, C, uses_cg, tensors, target_merit, max_rounds, deadline)
        usable = np.flatnonzero((best.merit < max(target_merit, _MAX_WARM_START_MERIT)) & ~best.is_elastic)
        table[first + usable, : n + row_count] = (unscaling * np.hstack([best.w[:, :n], best.y]))[usable]
        table[first + usable, columns["status"]] = kernels.HAS_INITIAL_POINT
        table[first + usable, columns["iterations"]] = best.rounds[usable] * steps_per_round
        table[first + usable, columns["factorizations"]] = best.rounds[usable]
    is_straggler = table[:, columns["status"]] == kernels.UNSOLVED
    counter_columns = [columns["iterations"], columns["factorizations"]]
    device_counters = table[:, counter_columns]
    result = batch.solve(table)
    is_straggler |= (result.table[:, counter_columns] != device_counters).any(axis=1) | (result.method != "flexqp")
    result.stragglers = np.union1d(result.stragglers, np.flatnonzero(is_straggler))
    result.solve_time = perf_counter() - start_time
    return result
