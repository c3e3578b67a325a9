"""A model from CasADi's {"x", "f", "g", "p"} dict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.models.base import EvaluatorModel
from flexqp.nlp.models.evaluation import create_evaluator
from flexqp.nlp.models.lookup_tables import create_derivative_evaluators, expand_lookup_tables
from flexqp.nlp.models.symbolic import ca, differentiate_model, get_expressions, get_transposed_pattern


class Layout(NamedTuple):
    """The shape of x, p or g as the user defined it. The solver stores the nonzeros in column-major order."""

    shape: tuple[int, int]
    nonzeros: list[int] | None = None  # Their column-major indices, if the symbol is sparse.

    def flatten_value(self, name: str, value: Any) -> Any:
        """Convert a struct, a DM or a matrix to a vector of the nonzeros. The caller validates the vector's length."""
        if value is None or type(value) is np.ndarray and value.ndim == 1 and self.nonzeros is None:
            return value
        value = _unwrap_struct(value)
        array = convert_to_floats(name, value.full() if isinstance(value, ca.DM) else value)
        if array.size == 1:
            return array.item()
        if array.shape != self.shape and array.squeeze().ndim > 1 and array.size:
            raise ValueError(
                f"{name} has shape {array.shape}, but needs shape {self.shape}, or a vector in column order."
            )
        vector = array.ravel(order="F")
        if self.nonzeros is None or vector.size != np.prod(self.shape):
            return vector
        if np.delete(vector, self.nonzeros).any():
            raise ValueError(f"{name} has a nonzero entry outside the sparsity pattern of its symbol.")
        return vector[self.nonzeros]


class NLPDefinition(NamedTuple):
    """A validated program. It can be pickled."""

    function: ca.Function  # (x, p) -> (f, g), all dense columns.
    x: Layout
    p: Layout
    g: Layout


class CasadiModel(EvaluatorModel):
    def __init__(self, function: ca.Function, hessian: str) -> None:
        (x, p), (f, g) = get_expressions(function)
        weight, multipliers = type(x).sym("weight"), type(x).sym("multipliers", g.numel())
        expanded = expand_lookup_tables(x, p, f, g)
        derivatives, hessian_pattern = differentiate_model(x, expanded.f, expanded.g, weight, multipliers, hessian)
        super().__init__(get_transposed_pattern(derivatives[1]), hessian_pattern)
        self.parameters = np.zeros(p.numel())
        inputs = [self.point[: self.n], self.parameters, self.objective_weight, self.multipliers]
        value_function = ca.Function("values", [x, p], [f, g])
        function = ca.Function("derivatives", [x, expanded.constants, weight, multipliers], derivatives)
        outputs = [self.gradient, self.jacobian, self.hessian][: len(derivatives)]
        self.value_evaluators = [create_evaluator(value_function, inputs[:2], [self.objective, self.point[self.n :]])]
        self.derivative_evaluators = create_derivative_evaluators(function, expanded.compute_constants, inputs, outputs)


def parse_nlp(nlp: Mapping[str, Any]) -> NLPDefinition:
    """Validate the dict that `casadi.nlpsol` takes. Raises TypeError or ValueError with the name of the invalid key."""
    if not isinstance(nlp, Mapping):
        expected = 'a dict with the keys "x", "f", "g" and "p", or a casadi.Opti'
        raise TypeError(f"nlp must be {expected}, not {type(nlp).__name__}.")
    if unknown := [key for key in nlp if key not in ("x", "f", "g", "p")]:
        raise ValueError(f'nlp has the key {unknown[0]!r}, but its keys are "x", "f", "g" and "p".')
    x = _unwrap_struct(nlp.get("x"))
    if (symbol_type := type(x)) not in (ca.SX, ca.MX):
        raise TypeError(f'nlp["x"] must be a CasADi SX or MX symbol, not {symbol_type.__name__}.')
    p, f, g = (_convert_to_expression(symbol_type, key, nlp.get(key)) for key in "pfg")
    if not x.numel():
        raise ValueError('nlp["x"] is empty, but a problem needs at least one variable.')
    if not (x.is_valid_input() and x.is_dense()):
        raise ValueError('nlp["x"] must consist of plain symbols, not of expressions or structural zeros.')
    if p.nnz() and not p.is_valid_input():
        raise ValueError('nlp["p"] must consist of plain symbols, not of expressions.')
    if f.numel() > 1:
        raise ValueError(f'nlp["f"] has shape {f.shape}, but the objective must be a scalar.')
    inputs = [x, p if p.nnz() else symbol_type.sym("p", 0)]
    outputs = [ca.densify(f) if f.numel() else symbol_type(0), ca.densify(ca.vec(g))]
    try:
        function = ca.Function("nlp", inputs, outputs, {"allow_free": True})
    except RuntimeError as error:
        raise ValueError('A symbol appears twice in nlp["x"] and nlp["p"].') from error
    if function.has_free():
        raise ValueError(f'f or g uses {", ".join(function.get_free()[:5])}, which is in neither "x" nor "p".')
    if not all(symbol.is_column() and symbol.is_dense() for symbol in inputs):
        columns = [symbol_type.sym("column", symbol.nnz()) for symbol in inputs]
        matrices = [ca.sparsity_cast(column, symbol.sparsity()) for column, symbol in zip(columns, inputs, strict=True)]
        function = ca.Function("nlp", columns, function.call(matrices))
    parameter_layout = Layout(p.shape, None if p.is_dense() else p.sparsity().find())
    return NLPDefinition(function, Layout(x.shape), parameter_layout, Layout(g.shape))


def _unwrap_struct(value: Any) -> Any:
    """Return the column of a `casadi.tools` struct, and any other `value` unchanged."""
    return value.cat if type(value).__module__.startswith("casadi.tools") else value


def _convert_to_expression(symbol_type: Any, key: str, value: Any) -> Any:
    try:
        if isinstance(value, list | tuple):
            value = ca.vertcat(*map(_unwrap_struct, value))
        return symbol_type(ca.DM(0, 1) if value is None else _unwrap_struct(value))
    except NotImplementedError, TypeError, RuntimeError:
        expected = f'{symbol_type.__name__} like nlp["x"], or numbers'
        raise TypeError(f'nlp["{key}"] is {type(value).__name__}, but must be {expected}.') from None
