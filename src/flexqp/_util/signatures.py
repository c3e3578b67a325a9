"""Inspection of the functions that users pass."""

import annotationlib
import inspect
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with its annotations as strings, since they may name types that were never imported."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
