"""Suites that solve each feasible problem from a cold start."""

import itertools
import statistics
from collections.abc import Sequence

from benchmarks import unseen_families
from benchmarks.cases import Cases, generate_cases, read_cases
from benchmarks.options import Options
from benchmarks.report import Table
from benchmarks.runners import ADMM_ONLY, create_flexqp_runner, create_flexqp_runners, create_peer_runners

_POLICIES = {"learned": "default", "adaptive": "adaptive", "fixed": "fixed"}


def _compare_with_peers(cases: Cases, options: Options) -> None:
    peers = options.select_peers("osqp", "piqp", "clarabel", "daqp")
    table = Table("flexqp", peers, options, variants=[ADMM_ONLY])
    for case, qp in cases:
        table.run(case, [*create_flexqp_runners(qp, options), *create_peer_runners(qp, peers, options)])
    table.summarize()


def _compare_policies(cases: Cases, baselines: Sequence[str], options: Options, **settings: object) -> None:
    table = Table("learned", baselines, options)
    names = ("learned", *baselines)
    for case, qp in cases:
        table.run(case, [create_flexqp_runner(qp, options, name, policy=_POLICIES[name], **settings) for name in names])
    table.summarize()
    for name in names:
        counts = [None if row[name].error else row[name].outcome.factorizations for row in table.rows.values()]
        if valid_counts := [count for count in counts if count is not None]:
            listed = " ".join("-" if count is None else str(count) for count in counts)
            print(f"{name} factorisations: median {statistics.median(valid_counts):g} of {listed}")


def _generate_unseen_cases(options: Options) -> Cases:
    return generate_cases(options, unseen_families.FAMILIES, unseen_families.LARGE)


def run_families(options: Options) -> None:
    """the nine families, small and large"""
    _compare_with_peers(generate_cases(options), options)


def run_unseen(options: Options) -> None:
    """families that the policy was not trained on"""
    _compare_with_peers(_generate_unseen_cases(options), options)


def run_mpc(options: Options) -> None:
    """the walking, balancing and quadruped MPC files (needs --data)"""
    _compare_with_peers(read_cases(options, "mpc/*.npz"), options)


def run_unseen_and_mpc(options: Options) -> None:
    """the cases of unseen and of mpc in one mean (needs --data)"""
    _compare_with_peers(itertools.chain(_generate_unseen_cases(options), read_cases(options, "mpc/*.npz")), options)


def run_maros(options: Options) -> None:
    """the Maros-Meszaros files against PIQP and Clarabel (needs --data)"""
    peers = options.select_peers("piqp", "clarabel")
    table = Table("flexqp", peers, options)
    for case, qp in read_cases(options, "maros_meszaros/*.mat"):
        table.run(case, [create_flexqp_runner(qp, options), *create_peer_runners(qp, peers, options)])
    table.summarize()


def run_policies(options: Options) -> None:
    """the learned, adaptive and fixed policies, without the interior-point fallback"""
    _compare_policies(generate_cases(options), ("adaptive", "fixed"), options, **options.get_admm_settings())


def run_unseen_policies(options: Options) -> None:
    """the learned against the adaptive policy on the unseen families, with the fallback"""
    _compare_policies(_generate_unseen_cases(options), ("adaptive",), options)
