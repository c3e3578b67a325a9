"""The enumerations, constants and exception of OSQP's interface, under OSQP's names."""

import math
from enum import IntEnum, IntFlag
from typing import Any


class SolverStatus(IntEnum):
    OSQP_SOLVED = 1
    OSQP_SOLVED_INACCURATE = 2
    OSQP_PRIMAL_INFEASIBLE = 3
    OSQP_PRIMAL_INFEASIBLE_INACCURATE = 4
    OSQP_DUAL_INFEASIBLE = 5
    OSQP_DUAL_INFEASIBLE_INACCURATE = 6
    OSQP_MAX_ITER_REACHED = 7
    OSQP_TIME_LIMIT_REACHED = 8
    OSQP_NON_CVX = 9
    OSQP_SIGINT = 10
    OSQP_UNSOLVED = 11


class SolverError(IntEnum):
    OSQP_NO_ERROR = 0
    OSQP_DATA_VALIDATION_ERROR = 1
    OSQP_SETTINGS_VALIDATION_ERROR = 2
    OSQP_LINSYS_SOLVER_INIT_ERROR = 3
    OSQP_NONCVX_ERROR = 4
    OSQP_MEM_ALLOC_ERROR = 5
    OSQP_WORKSPACE_NOT_INIT_ERROR = 6
    OSQP_ALGEBRA_LOAD_ERROR = 7
    OSQP_CODEGEN_DEFINES_ERROR = 9
    OSQP_DATA_NOT_INITIALIZED = 10
    OSQP_FUNC_NOT_IMPLEMENTED = 11


class Capability(IntFlag):
    DIRECT_SOLVER = 1
    INDIRECT_SOLVER = 2
    CODEGEN = 4
    UPDATE_MATRICES = 8
    DERIVATIVES = 16


class OSQPException(ValueError):
    """Compares equal to its error code, as in OSQP 1.x, and is a `ValueError`, as in 0.6."""

    def __init__(self, error_code: int | None = None, message: str = "") -> None:
        super().__init__(error_code, message)

    def __str__(self) -> str:
        return self.args[1] or str(self.args[0])

    def __eq__(self, other: object) -> bool:
        return other is self or self.args[0] == other

    def __hash__(self) -> int:
        return hash(self.args[0])


INFINITY = 1e30
_CONSTANTS: dict[str, Any] = {code.name: code.value for code in (*SolverStatus, *SolverError)}
_CONSTANTS |= {"OSQP_INFTY": INFINITY, "OSQP_NAN": math.nan, "OSQP_USE_FLOAT": 0, "OSQP_USE_LONG": 0}
_CONSTANTS |= {"OSQP_DIRECT_SOLVER": 1, "OSQP_INDIRECT_SOLVER": 2, "QDLDL_SOLVER": 0, "MKL_PARDISO_SOLVER": 1}
_CONSTANTS |= {"OSQP_NO_PRECONDITIONER": 0, "OSQP_DIAGONAL_PRECONDITIONER": 1}


def constant(which: str, algebra: str = "builtin") -> Any:
    if which not in _CONSTANTS:
        raise RuntimeError(f"Unknown constant {which}")
    return _CONSTANTS[which]


def default_algebra() -> str:
    return "builtin"


def algebras_available() -> list[str]:
    return [default_algebra()]


def algebra_available(algebra: str) -> bool:
    return algebra == default_algebra()
