"""Secant updates of the Hessian, with one dense block for each group of variables that the functions couple."""

import numpy as np

from flexqp._jit.arrays import UInt32Vector, Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.data.csr import add_transposed_product, multiply_vector
from flexqp.nlp.state import State, create_zeros

_MIN_CURVATURE_FRACTION = 0.2  # Powell's damping of BFGS keeps this fraction of s'Bs.
_MIN_SR1_COSINE = 1e-4  # SR1 skips a block whose denominator is relatively smaller.


class QuasiNewton(Record):
    """The secant equation is B s = y."""

    group: UInt32Vector  # The block of each variable.
    is_initialized: Vector  # For each block, 1 after its first update.
    s: Vector
    y: Vector
    Bs: Vector
    products: Vector  # For each block: s's, s'y, s'Bs and |y - Bs|^2.


@builder
def create_quasi_newton(group: UInt32Vector, group_count: int) -> QuasiNewton:
    secant, n = QuasiNewton(), group.size
    secant.group, secant.is_initialized, secant.products = (
        group,
        create_zeros(group_count),
        create_zeros(4 * group_count),
    )
    secant.s, secant.y, secant.Bs = create_zeros(n), create_zeros(n), create_zeros(n)
    return secant


@entry
def reset_hessian(secant: QuasiNewton, state: State, diagonal: float) -> None:
    for k in unsigned_range(0, state.hessian.value.size):
        state.hessian.value[k] = 0.0
    for j in unsigned_range(0, state.n):
        state.hessian.value[state.diagonal_indices[j]], secant.is_initialized[secant.group[j]] = diagonal, 0.0


@entry
def record_previous_point(secant: QuasiNewton, state: State) -> None:
    """Store minus x and minus the gradient of the Lagrangian, before a step replaces them."""
    for j in unsigned_range(0, state.n):
        secant.s[j], secant.y[j] = -state.w[j], state.objective_weight * state.gradient[j]
    add_transposed_product(state.jacobian, state.step_y[state.n :], secant.y)
    for j in unsigned_range(0, state.n):
        secant.y[j] = -secant.y[j]


@kernel
def _compute_products(secant: QuasiNewton, state: State) -> None:
    """Also scale each block that has had no update by its first step."""
    s, y, Bs, products, is_partitioned = secant.s, secant.y, secant.Bs, secant.products, secant.is_initialized.size > 1
    for k in unsigned_range(0, products.size):
        products[k] = 0.0
    for j in unsigned_range(0, state.n):
        products[4 * secant.group[j]] += s[j] ** 2
        products[4 * secant.group[j] + 1] += s[j] * y[j]
    for j in unsigned_range(0, state.n):
        ss, sy = products[4 * secant.group[j]], products[4 * secant.group[j] + 1]
        if not secant.is_initialized[secant.group[j]] and ss > 0.0 and (sy > 0.0 or is_partitioned):
            state.hessian.value[state.diagonal_indices[j]] = abs(sy) / ss
    multiply_vector(state.hessian, s, Bs)
    for j in unsigned_range(0, state.n):
        products[4 * secant.group[j] + 2] += s[j] * Bs[j]
        products[4 * secant.group[j] + 3] += (y[j] - Bs[j]) ** 2
        if s[j] != 0.0:
            secant.is_initialized[secant.group[j]] = 1.0


@kernel
def _update_bfgs(secant: QuasiNewton, state: State) -> None:
    B, y, Bs, sy, sBs = state.hessian, secant.y, secant.Bs, secant.products[1], secant.products[2]
    if sy < _MIN_CURVATURE_FRACTION * sBs:
        weight, sy = (1.0 - _MIN_CURVATURE_FRACTION) * sBs / (sBs - sy), _MIN_CURVATURE_FRACTION * sBs
        for j in unsigned_range(0, state.n):
            y[j] = Bs[j] + weight * (y[j] - Bs[j])
    for j in unsigned_range(0, state.n if sBs > 0.0 else 0):
        for k in unsigned_range(B.start[j], B.start[j + to_unsigned(1)]):
            B.value[k] += y[j] * y[B.column[k]] / sy - Bs[j] * Bs[B.column[k]] / sBs


@kernel
def _update_sr1(secant: QuasiNewton, state: State) -> None:
    B, y, Bs = state.hessian, secant.y, secant.Bs
    for j in unsigned_range(0, state.n):
        products = secant.products[4 * secant.group[j] :]
        denominator = products[1] - products[2]
        if abs(denominator) > _MIN_SR1_COSINE * np.sqrt(products[0] * products[3]):
            for k in unsigned_range(B.start[j], B.start[j + to_unsigned(1)]):
                B.value[k] += (y[j] - Bs[j]) * (y[B.column[k]] - Bs[B.column[k]]) / denominator


@entry
def update_hessian(secant: QuasiNewton, state: State) -> None:
    """Apply damped BFGS if there is one block. Several blocks can be indefinite at a minimum, so they get SR1."""
    for j in unsigned_range(0, state.n):
        secant.s[j] += state.w[j]
        secant.y[j] += state.objective_weight * state.gradient[j]
    add_transposed_product(state.jacobian, state.step_y[state.n :], secant.y)
    _compute_products(secant, state)
    if secant.is_initialized.size == 1:
        _update_bfgs(secant, state)
    else:
        _update_sr1(secant, state)
