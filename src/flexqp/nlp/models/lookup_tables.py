"""Lookup tables in an SX model, replaced by their Taylor polynomials for the purpose of differentiation.

CasADi differentiates a call with one more call for each direction, and the interpreter cannot run any of them. With
the polynomials, the derivatives are plain arithmetic on a few coefficients for each lookup.
"""

from typing import Any, NamedTuple

import numpy as np

from flexqp.nlp.models.base import Evaluator
from flexqp.nlp.models.evaluation import create_evaluator
from flexqp.nlp.models.symbolic import ca

_MAX_INSTRUCTIONS = 200_000  # The replacement takes some microseconds of Python for each.


def _is_lookup_table(function: ca.Function) -> bool:
    return function.class_name().endswith("Interpolant") and function.n_in() == 1 and function.numel_out() == 1


def _create_coefficient_function(table: ca.Function) -> ca.Function:
    """Return the function that maps a point to the value, the gradient and the Hessian of `table` there."""
    point = ca.MX.sym("point", table.nnz_in(0))
    value = table(point)
    hessian, gradient = ca.hessian(value, point)
    coefficients = ca.densify(ca.vertcat(value, gradient, ca.vec(hessian)))
    return ca.Function("coefficients", [point], [coefficients], {"never_inline": True})


class _Expansions:
    """The symbols of the polynomials, and the expressions that give their values."""

    def __init__(self) -> None:
        self.symbols: list[Any] = []
        self.values: list[Any] = []
        self._functions: dict[int, ca.Function] = {}

    def expand_lookup(self, table: ca.Function, original_point: Any, point: Any) -> Any:
        """Return a polynomial in `point` that agrees with `table` to second order at `original_point`."""
        if hash(table) not in self._functions:
            self._functions[hash(table)] = _create_coefficient_function(table)
        size = point.numel()
        centre, value, gradient = ca.SX.sym("centre", size), ca.SX.sym("value"), ca.SX.sym("gradient", size)
        hessian = ca.SX.sym("hessian", size, size)
        self.symbols += [centre, value, gradient, ca.vec(hessian)]
        self.values += [original_point, self._functions[hash(table)](original_point)]
        return value + ca.dot(gradient + 0.5 * hessian @ (point - centre), point - centre)


class ExpandedModel(NamedTuple):
    f: Any
    g: Any
    constants: Any  # The symbols that f and g have besides x: the parameters, and then those of the polynomials.
    compute_constants: ca.Function | None  # From x and the parameters. It is None if there are no polynomials.


def expand_lookup_tables(x: Any, p: Any, f: Any, g: Any) -> ExpandedModel:
    """Replace the tables in f and g, if these are SX expressions whose only calls are those of scalar interpolants."""
    inputs, outputs = [x, p], [ca.densify(f), ca.densify(g)]
    function = ca.Function("model", inputs, outputs)
    callees = function.find_functions(0) if function.is_a("SXFunction") else []
    if not (callees and all(map(_is_lookup_table, callees))) or function.n_instructions() > _MAX_INSTRUCTIONS:
        return ExpandedModel(f, g, p, None)
    nodes, expansions, registers = function.instructions_sx(), _Expansions(), dict[int, Any]()
    results = [[ca.SX(0)] * output.nnz() for output in outputs]
    for k in range(function.n_instructions()):
        operation, sources = function.instruction_id(k), function.instruction_input(k)
        target = function.instruction_output(k)
        if operation == ca.OP_OUTPUT:
            results[target[0]][target[1]] = registers[sources[0]]
        elif operation == ca.OP_INPUT:
            registers[target[0]] = inputs[sources[0]].nz[sources[1]]
        elif operation == ca.OP_CONST:
            registers[target[0]] = ca.SX(function.instruction_constant(k))
        elif operation == ca.OP_CALL:
            original_point = ca.vertcat(*(nodes[k].dep(index) for index in range(len(sources))))
            point = ca.vertcat(*(registers[source] for source in sources))
            registers[target[0]] = expansions.expand_lookup(nodes[k].which_function(), original_point, point)
        else:
            apply_operation: Any = ca.SX.unary if len(sources) == 1 else ca.SX.binary
            registers[target[0]] = apply_operation(operation, *(registers[source] for source in sources))
    f, g = (ca.vertcat(ca.SX(0, 1), *entries) for entries in results)
    compute_constants = ca.Function("constants", inputs, [ca.densify(ca.vertcat(p, *expansions.values))])
    return ExpandedModel(f, g, ca.vertcat(p, *expansions.symbols), compute_constants)


def create_derivative_evaluators(
    derivatives: ca.Function, compute_constants: ca.Function | None, inputs: list[Any], outputs: list[Any]
) -> list[Evaluator]:
    """`inputs` begins with the arrays of x and of the parameters, which `derivatives` takes as the constants."""
    if compute_constants is None:
        return [create_evaluator(derivatives, inputs, outputs)]
    constants = np.zeros((*inputs[0].shape[:-1], compute_constants.numel_out(0)))
    return [
        create_evaluator(compute_constants, inputs[:2], [constants]),
        create_evaluator(derivatives, [inputs[0], constants, *inputs[2:]], outputs),
    ]
