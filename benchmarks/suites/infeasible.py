"""Infeasible problems. The peers solve the penalised problem, at a penalty whose search is not timed."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.applied_families import generate_barrier_qp, generate_weighted_ik
from benchmarks.baseline_solvers import SoftDAQP
from benchmarks.cases import Cases, generate_cases
from benchmarks.check import StackedQP
from benchmarks.elastic import Reference, add_slacks, compute_reference
from benchmarks.options import Options
from benchmarks.report import Table
from benchmarks.runners import create_flexqp_runner, create_peer_runners
from benchmarks.timing import Runner, time_call
from flexqp import Problem
from flexqp.families import make_infeasible, random_eq_qp, random_qp

_MAX_DENSE_SIZE = 500  # Variables. The dense peers are not competitive above this.
_SMALL_FAMILIES: dict[str, Callable[[int], Problem]] = {
    "barrier/3": generate_barrier_qp,
    "weighted_ik/7": generate_weighted_ik,
    "weighted_ik/20": partial(generate_weighted_ik, joint_count=20),
    "random_qp/10": partial(random_qp, n=10, m=20),
    "random_qp/20": partial(random_qp, n=20, m=40),
    "random_qp/50": random_qp,
    "random_eq_qp/20": partial(random_eq_qp, n=20),
    "random_eq_qp/50": random_eq_qp,
}


def _create_elastiqp_runners(qp: StackedQP, reference: Reference, options: Options) -> Iterator[Runner]:
    """ElastiQP keeps equalities hard, so its solution is valid only where the least violation satisfies them."""
    import elastiqp

    C, lower, upper = qp.C[qp.p :].toarray(), qp.l[qp.p :], qp.u[qp.p :]
    penalty = reference.penalty * np.r_[np.ones(qp.m), np.full(qp.n, 1e3)]
    is_finite = np.isfinite(np.r_[upper, lower])
    G, h = np.asfortranarray(np.r_[C, -C][is_finite]), np.r_[upper, -lower][is_finite]
    arguments = qp.P.toarray(order="F"), qp.q, G, h, np.tile(penalty, 2)[is_finite]
    equalities = {"A": qp.A.toarray(order="F"), "b": qp.b} if qp.p else {}
    for method in elastiqp.METHODS:
        solve = partial(elastiqp.solve, *arguments, **equalities, method=method, eps_abs=options.eps)
        yield Runner("elastiqp", method, partial(time_call, solve), lambda out: reference.validate_point(qp, out.x))


def _create_daqp_runners(qp: StackedQP, reference: Reference, options: Options) -> Iterator[Runner]:
    def validate(outcome: Any) -> str:
        return reference.validate_point(qp, np.array(outcome[0]))

    for inverse_weight in (1.0, 1e3, 1e6):
        solver = SoftDAQP(qp, options, reference.penalty, inverse_weight)
        yield Runner("daqp", f"rho_soft={inverse_weight:g}", partial(time_call, solver.solve), validate)


def _compare_on_infeasible(cases: Cases, peers: tuple[str, ...], options: Options) -> None:
    if "elastiqp" in peers and importlib.util.find_spec("elastiqp") is None:
        raise SystemExit("elastiqp is not installed. Install the bench-infeasible extra, or omit it from --peers.")
    table, errors = Table("flexqp", peers, options), []
    for case, feasible in cases:
        qp = StackedQP(make_infeasible(feasible.problem, options.seed))
        reference = compute_reference(qp)
        candidate = create_flexqp_runner(qp, options)
        candidate = dataclasses.replace(candidate, validate=partial(reference.validate_result, qp))
        elastic, _ = add_slacks(qp, reference.penalty)
        runners = [candidate, *create_peer_runners(elastic, options.select_peers("piqp", "clarabel"), options)]
        for name, create_runners in (("daqp", _create_daqp_runners), ("elastiqp", _create_elastiqp_runners)):
            if name in peers and qp.n <= _MAX_DENSE_SIZE:
                runners += create_runners(qp, reference, options)
        table.run(case, runners)
        errors.append(reference.compute_violation_error(qp, candidate.outcome.x))
    table.summarize()
    print(f"largest difference from HiGHS's least violation: {np.max(errors):.1e}")


def run_infeasible(options: Options) -> None:
    """the families with contradictory rows, against peers with slacks or soft rows"""
    peers = options.select_peers("piqp", "clarabel", "daqp", "elastiqp")
    _compare_on_infeasible(generate_cases(options), peers, options)


def run_small_infeasible(options: Options) -> None:
    """small dense infeasible problems, against ElastiQP and DAQP with soft rows"""
    selected = filter(options.is_selected, _SMALL_FAMILIES)
    cases = ((name, StackedQP(_SMALL_FAMILIES[name](options.seed))) for name in selected)
    peers = options.select_peers("daqp", "elastiqp")
    _compare_on_infeasible(cases, peers, dataclasses.replace(options, peers=peers))
