"""Quadratic and nonlinear programming that always returns a usable point."""

import importlib
from typing import Any

from flexqp.batch.many import solve_many
from flexqp.batch.result import BatchResult
from flexqp.batch.solve import solve_batch
from flexqp.conflicts import Conflict, find_conflict
from flexqp.formats import read, write
from flexqp.names import Names
from flexqp.policy.weights import Policy
from flexqp.problem import Problem
from flexqp.qp.solver import Solver, solve, solve_qp
from flexqp.result import Certificate, Result, Status

__all__ = [
    "BatchResult",
    "Certificate",
    "Conflict",
    "Names",
    "Policy",
    "Problem",
    "Result",
    "Solver",
    "Status",
    "find_conflict",
    "read",
    "solve",
    "solve_batch",
    "solve_many",
    "solve_qp",
    "write",
]


def __getattr__(name: str) -> Any:
    """The parts that need optional packages are imported on first use."""
    if name == "SQP":
        return importlib.import_module("flexqp.nlp.sqp").SQP
    if name == "export":
        return importlib.import_module("flexqp.codegen.export").export
    if name in ("control", "families", "interop", "learn", "plots"):
        return importlib.import_module(f"flexqp.{name}")
    raise AttributeError(f"module 'flexqp' has no attribute {name!r}")
