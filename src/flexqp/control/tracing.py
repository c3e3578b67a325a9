"""Tracing: the user's Python functions, called on CasADi symbols."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flexqp._util.signatures import get_signature
from flexqp.nlp.models.symbolic import ca

_ADVICE = "It is called on CasADi symbols, so use casadi.sin for math.sin, and casadi.if_else for if."


def requires_argument(function: Any, name: str) -> bool:
    """Return True if `function` is a Python function with an argument `name` that has no default."""
    if not callable(function) or isinstance(function, ca.Function):
        return False
    argument = get_signature(function).parameters.get(name)
    return argument is not None and argument.default is argument.empty


def _select_keywords(name: str, function: Any, leading: tuple[Any, ...], symbols: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `symbols` that `function` names after its `leading` arguments, the state and possibly the input."""
    signature, roles = get_signature(function), ("the state", "the input")[: len(leading)]
    usage = f"{name} must take {' and '.join(roles)}, then any of {list(symbols)} by name"
    arguments = list(signature.parameters.values())
    for role, argument in zip(roles, arguments, strict=False):
        # In `lambda s, wall` and `lambda s, wall=wall`, the input is missing and would be bound to `wall`.
        default = argument.default
        is_bound_value = (
            default is not argument.empty and default is not None and not (np.isscalar(default) and default == 0)
        )
        if argument.name in symbols or is_bound_value and argument.name not in ("s", "u"):
            raise TypeError(f"{usage}, but its argument {argument.name!r} is in the position of {role}.")
    keywords = {argument.name: symbols[argument.name] for argument in arguments if argument.name in symbols}
    try:
        signature.bind(*leading, **keywords)
    except TypeError as error:
        raise TypeError(f"{usage}: {error}.") from None
    return keywords


def trace_function(
    name: str, function: Any, leading: tuple[Any, ...], symbols: Mapping[str, Any], size: int | None = None
) -> Any:
    """Call `function` on `leading` and on the `symbols` that it names, and return a dense column of `size` entries."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    keywords = {} if isinstance(function, ca.Function) else _select_keywords(name, function, leading, symbols)
    try:
        value = function(*leading, **keywords)
    except (RuntimeError, NotImplementedError) as error:
        reason = next((line for line in reversed(str(error).splitlines()) if line.strip()), "")
        raise TypeError(f"{name} cannot be traced. {_ADVICE} ({reason})") from error
    if value is None:
        raise TypeError(f"{name} returns None, but must return a CasADi expression.")
    if isinstance(value, list | tuple | np.ndarray):
        value = ca.vertcat(*(value.ravel() if isinstance(value, np.ndarray) else value))
    column = ca.densify(ca.vec(type(leading[0])(value)))
    if size is not None and column.numel() != size:
        raise ValueError(f"{name} returns {column.numel()} values, but must return {size}.")
    _validate_expression(name, column, [*leading, *symbols.values()])
    return column


def _validate_expression(name: str, value: Any, arguments: list[Any]) -> None:
    symbols = ca.symvar(ca.veccat(*arguments))
    function = ca.Function("validated", symbols, [value], {"allow_free": True})
    if function.has_free():
        raise ValueError(f"{name} uses the symbol {function.get_free()[0]}. Declare it as a parameter.")
    if function.is_a("SXFunction"):
        constants = (k for k in range(function.n_instructions()) if function.instruction_id(k) == ca.OP_CONST)
        if any(np.isnan(function.instruction_constant(k)) for k in constants):  # math.sin of a symbol returns NaN.
            raise ValueError(f"{name} has NaN in its formula. {_ADVICE}")


def trace_with_sx_or_mx[T](trace: Callable[[Any], T]) -> T:
    """Call `trace` with the symbol type SX or, if the model has operations that only MX supports, with MX."""
    try:
        return trace(ca.SX)
    except RuntimeError, NotImplementedError, TypeError:
        return trace(ca.MX)
