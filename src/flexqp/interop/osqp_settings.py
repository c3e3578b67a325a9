"""OSQP's settings, and their translation to flexqp's."""

import math
from typing import Any

from flexqp.interop.osqp_constants import OSQPException, SolverError, constant

_NO_TIME_LIMIT = 1e10
_POLISHING_TOLERANCE = 1e-8
_POLISHING_TIME_FRACTION = 0.5  # The rest is left for a solve at the user's tolerance, if polishing fails.
DEFAULT_SETTINGS: dict[str, Any] = {
    "eps_abs": 1e-3,
    "eps_rel": 1e-3,
    "max_iter": 4000,
    "time_limit": _NO_TIME_LIMIT,
    "polishing": False,
    "warm_starting": True,
    "verbose": True,
    # The rest tune OSQP's own algorithm. They are stored and have no effect.
    "rho": 0.1,
    "rho_is_vec": True,
    "sigma": 1e-6,
    "alpha": 1.6,
    "scaling": 10,
    "adaptive_rho": True,
    "adaptive_rho_interval": 50,
    "adaptive_rho_fraction": 0.4,
    "adaptive_rho_tolerance": 5,
    "eps_prim_inf": 1e-4,
    "eps_dual_inf": 1e-4,
    "check_termination": 25,
    "check_dualgap": True,
    "scaled_termination": False,
    "delta": 1e-6,
    "polish_refine_iter": 3,
    "device": 0,
    "linsys_solver": constant("OSQP_DIRECT_SOLVER"),
    "cg_precond": constant("OSQP_DIAGONAL_PRECONDITIONER"),
    "cg_max_iter": 20,
    "cg_tol_fraction": 0.15,
    "cg_tol_reduction": 10,
}
_VERSION_0_6_NAMES = {"polish": "polishing", "warm_start": "warm_starting"}
# Keywords that set an enumerated setting by name.
_ENUMERATED_SETTINGS: dict[str, tuple[str, dict[Any, str]]] = {
    "solver_type": ("linsys_solver", {"direct": "OSQP_DIRECT_SOLVER", "indirect": "OSQP_INDIRECT_SOLVER"}),
    "cg_preconditioner": ("cg_precond", {"diagonal": "OSQP_DIAGONAL_PRECONDITIONER", None: "OSQP_NO_PRECONDITIONER"}),
}


def merge_settings(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with `changes` applied. Raise `ValueError` for an unknown name or enumerated value."""
    changes = {_VERSION_0_6_NAMES.get(name, name): value for name, value in changes.items()}
    for keyword, (name, choices) in _ENUMERATED_SETTINGS.items():
        if keyword in changes:
            if (choice := changes.pop(keyword)) not in choices:
                raise ValueError(f"{keyword} must be one of {list(choices)}, got {choice!r}.")
            changes[name] = constant(choices[choice])
    if unknown := [name for name in changes if name not in DEFAULT_SETTINGS]:
        raise ValueError(f"Unrecognized settings {unknown}. The settings are {', '.join(sorted(DEFAULT_SETTINGS))}.")
    return settings | changes


def translate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `Solver` for OSQP's `settings`. Raise `OSQPException` for an invalid value."""
    eps_abs, eps_rel = settings["eps_abs"], settings["eps_rel"]
    max_iter, time_limit = settings["max_iter"], settings["time_limit"]
    try:
        are_tolerances_valid = 0 <= eps_abs < math.inf and 0 <= eps_rel < math.inf and eps_abs + eps_rel > 0
        is_valid = are_tolerances_valid and max_iter >= 1 and time_limit >= 0
    except TypeError:
        is_valid = False
    if not is_valid:
        raise OSQPException(
            SolverError.OSQP_SETTINGS_VALIDATION_ERROR,
            f"eps_abs ({eps_abs!r}), eps_rel ({eps_rel!r}) and time_limit ({time_limit!r}) must be non-negative "
            f"numbers, one tolerance must be positive, and max_iter ({max_iter!r}) must be at least 1.",
        )
    time_limit = time_limit if 0 < time_limit < _NO_TIME_LIMIT else None  # In 0.6, zero means no limit.
    if settings["polishing"]:
        eps_abs, eps_rel = min(eps_abs, _POLISHING_TOLERANCE), min(eps_rel, _POLISHING_TOLERANCE)
        time_limit = time_limit and _POLISHING_TIME_FRACTION * time_limit
    return {
        "eps_abs": eps_abs,
        "eps_rel": eps_rel,
        "max_iterations": int(min(max_iter, 2**60)),
        "time_limit": time_limit,
    }
