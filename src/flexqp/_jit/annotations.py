"""The mapping from Python annotations to Numba types."""

import typing
from collections.abc import Callable
from typing import Any

from numba import types

_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}


def get_numba_type(annotation: Any) -> Any:
    """Return the Numba type of a scalar, array, record or tuple annotation."""
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([get_numba_type(element) for element in typing.get_args(annotation)])
    return _SCALAR_TYPES.get(annotation) or getattr(annotation, "_numba_type_", None) or annotation.__metadata__[0]


def get_annotated_signature(function: Callable[..., Any]) -> Any:
    """Return the Numba signature that the annotations of `function` declare."""
    annotations = typing.get_type_hints(function, include_extras=True)
    return_type = get_numba_type(annotations.pop("return"))
    return return_type(*map(get_numba_type, annotations.values()))
