"""Training a policy on your own problems, and certifying it. Everything but `Recorder` requires JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from flexqp._util.optional_imports import require_extra
from flexqp.learn.episodes import Recorder

if TYPE_CHECKING:
    from flexqp.learn.certificates import Guarantees, certify
    from flexqp.learn.training import train

__all__ = ["Guarantees", "Recorder", "certify", "train"]

_LAZY_MODULES = {"Guarantees": "certificates", "certify": "certificates", "train": "training"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_extra("learn", f"flexqp.learn.{name}"):
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
