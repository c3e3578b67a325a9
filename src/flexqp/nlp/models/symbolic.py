"""Symbolic differentiation with CasADi. Every module that needs CasADi imports it from here."""

from typing import Any

import numpy as np

from flexqp._util.optional_imports import require_extra
from flexqp.nlp.models.base import Pattern, create_block_pattern, find_coupled_groups

with require_extra("nlp", "A CasADi model"):
    import casadi as ca

_MIN_VECTORIZED_SIZE = 2000  # An MX function with few operations on this many variables gains nothing from expansion.
_MAX_HESSIAN_OPERATIONS = 2e7  # Above this estimate of scalar operations, MX's matrix operations are faster.


def get_transposed_pattern(matrix: Any) -> Pattern:
    """Return the CSR pattern of the transpose of `matrix`, which has its nonzeros in CasADi's order."""
    sparsity = matrix.sparsity()
    return np.array(sparsity.colind(), np.uint32), np.array(sparsity.row(), np.uint32)


def _compute_hessian_sparsity(x: Any, *expressions: Any) -> ca.Sparsity:
    """Return the union of the Hessian sparsities of all entries of `expressions`."""
    stacked = ca.vertcat(*expressions)
    gradient = ca.gradient(ca.dot(type(x).sym("weights", stacked.numel()), stacked), x)
    sparsity = ca.jacobian_sparsity(gradient, x)
    return sparsity + sparsity.T


def get_expressions(function: ca.Function) -> tuple[list[Any], list[Any]]:
    """Return the inputs and outputs of `function` as SX, or as MX if that is faster or expansion is impossible."""
    if not function.is_a("SXFunction"):
        inputs = function.mx_in()
        outputs = function.call(inputs, True)
        if function.nnz_in(0) > _MIN_VECTORIZED_SIZE + 20 * function.n_instructions():
            return inputs, outputs
        try:
            function = function.expand()
        except RuntimeError:
            return inputs, outputs
        max_column_count = np.diff(_compute_hessian_sparsity(inputs[0], *outputs).colind()).max()
        if function.n_instructions() * max_column_count > _MAX_HESSIAN_OPERATIONS:
            return inputs, outputs
    symbols = function.sx_in()
    return symbols, function.call(symbols)


def differentiate_model(
    x: Any, f: Any, g: Any, weight: Any, multipliers: Any, hessian: str
) -> tuple[list[Any], Pattern]:
    """Return [gradient, transposed Jacobian, Hessian] and the Hessian's pattern. Quasi-Newton omits the Hessian."""
    first_order = [ca.densify(ca.gradient(f, x)), ca.jacobian(g, x).T]
    if hessian == "quasi-newton":
        pattern = get_transposed_pattern(ca.DM(_compute_hessian_sparsity(x, f, g)))
        return first_order, create_block_pattern(find_coupled_groups(pattern))
    if hessian == "exact":
        matrix = ca.hessian(weight * f + ca.dot(multipliers, g), x)[0]
    else:
        matrix = weight * _compute_gauss_newton_hessian(f, x)
    matrix = ca.project(matrix, matrix.sparsity() + ca.Sparsity.diag(x.numel()))
    return [*first_order, matrix], get_transposed_pattern(matrix)


def _compute_gauss_newton_hessian(f: Any, x: Any) -> Any:
    """Return the Hessian of f, with each weighted square in its sum replaced by the squared linearisation."""
    residuals, weights, other_terms, stack = [], [], [], [(f, 1.0)]
    while stack:
        term, weight = stack.pop()
        operands = [term.dep(k) for k in range(term.n_dep())] if term.nnz() else []
        is_constant = [operand.is_scalar() and operand.is_constant() for operand in operands]
        is_elementwise = all(operand.is_dense() and operand.shape == term.shape for operand in operands)
        if is_elementwise and operands and term.op() in (ca.OP_ADD, ca.OP_SUB):
            stack += [(operands[0], weight), (operands[1], weight if term.op() == ca.OP_ADD else -weight)]
        elif is_elementwise and any(is_constant) and term.op() == ca.OP_MUL:
            stack.append((operands[is_constant[0]], weight * float(ca.evalf(operands[not is_constant[0]]))))
        elif is_elementwise and is_constant == [False, True] and term.op() == ca.OP_DIV:
            stack.append((operands[0], weight / float(ca.evalf(operands[1]))))
        elif weight > 0 and operands and _is_square(term, operands):
            residuals.append(ca.vec(operands[0]))
            weights += [2 * weight] * operands[0].numel()
        else:
            other_terms.append(weight * term)
    hessian = ca.hessian(sum(other_terms, type(x)(0)), x)[0]
    if residuals:
        jacobian = ca.jacobian(ca.vertcat(*residuals), x)
        hessian += jacobian.T @ ca.diag(ca.DM(weights)) @ jacobian
    return hessian


def _is_square(term: Any, operands: list[Any]) -> bool:
    return term.op() == ca.OP_SQ or term.op() in (ca.OP_MUL, ca.OP_DOT) and ca.is_equal(operands[0], operands[1], 1)
