"""CasADi's solvers, each with the best options that we found for it."""

from typing import Any

import casadi as ca

from benchmarks.nonlinear.case import Case

_QUIET = dict.fromkeys(("print_time", "error_on_fail", "show_eval_warnings", "calc_lam_p"), False)


def _get_ipopt_options(case: Case, eps: float) -> tuple[str, dict[str, Any]]:
    tolerances = dict.fromkeys(("tol", "dual_inf_tol", "constr_viol_tol", "compl_inf_tol"), eps)
    own = {"print_level": 0, "sb": "yes", "max_iter": 1000, "mu_strategy": "adaptive", "bound_relax_factor": 0.0}
    return "ipopt", {"ipopt": own | tolerances}


def _get_fatrop_options(case: Case, eps: float) -> tuple[str, dict[str, Any]]:
    own = {"print_level": 0, "max_iter": 1000, "tolerance": eps, "mu_init": 1.0}
    return "fatrop", {"fatrop": own, "structure_detection": "auto", "equality": (case.lbg == case.ubg).tolist()}


def _get_sqp_osqp_options(case: Case, eps: float) -> tuple[str, dict[str, Any]]:
    """A loose QP with polishing beats a tight one, and on trajectories full steps beat the line search."""
    osqp = {"verbose": False, "eps_abs": 1e-4, "eps_rel": 1e-4, "polish": True, "max_iter": 20000}
    return "sqpmethod", {
        "qpsol": "osqp",
        "qpsol_options": {"osqp": osqp, "error_on_fail": False},
        "max_iter": 200,
        "max_iter_ls": 0,
        "tol_pr": eps,
        "tol_du": eps,
        "convexify_strategy": "eigen-clip",
        "convexify_margin": 1e-4,
        "max_iter_eig": 1000,
    } | dict.fromkeys(("print_header", "print_iteration", "print_status"), False)


def _get_compiled_fatrop_options(case: Case, eps: float) -> tuple[str, dict[str, Any]]:
    """The model is unrolled over the stages, so higher optimisation levels take minutes to compile."""
    plugin, options = _get_fatrop_options(case, eps)
    compiler = {"compiler": "gcc", "flags": ["-O1", "-march=native"]}
    return plugin, options | {"jit": True, "compiler": "shell", "jit_options": compiler}


_OPTIONS = {
    "fatrop": _get_fatrop_options,
    "fatrop_jit": _get_compiled_fatrop_options,
    "ipopt": _get_ipopt_options,
    "osqp": _get_sqp_osqp_options,
}


def create_peer(name: str, case: Case, eps: float) -> ca.Function:
    """The peer "osqp" is CasADi's SQP method with OSQP."""
    plugin, options = _OPTIONS[name](case, eps)
    return ca.nlpsol(name, plugin, case.nlp, _QUIET | options)
