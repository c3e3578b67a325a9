"""The solver behind other packages' interfaces. Each module is imported on first use, as it may need an extra."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("cvxpy", "jax", "osqp", "scipy", "torch"):
        return importlib.import_module(f"flexqp.interop.{name}")
    raise AttributeError(f"module 'flexqp.interop' has no attribute {name!r}")
