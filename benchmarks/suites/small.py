"""Cold solves of the small dense QPs of robotics, against DAQP. A case's time is the mean over its problems."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.applied_families import generate_barrier_qp, generate_weighted_ik
from benchmarks.cases import read_cases
from benchmarks.check import StackedQP
from benchmarks.options import Options
from benchmarks.protocol import generate_problems
from benchmarks.report import Table
from benchmarks.runners import ADMM_ONLY, combine_runners, create_flexqp_runners, create_peer_runners
from flexqp import Problem
from flexqp.families import random_qp

PROBLEM_COUNT = 15
_FAMILIES: dict[str, Callable[[int], Problem]] = {
    "barrier/3": generate_barrier_qp,
    "barrier/10": partial(generate_barrier_qp, obstacle_count=10),
    "weighted_ik/7": generate_weighted_ik,
    "weighted_ik/20": partial(generate_weighted_ik, joint_count=20),
    "weighted_ik/40": partial(generate_weighted_ik, joint_count=40),
    "random_qp/10": partial(random_qp, n=10, m=20),
    "random_qp/20": partial(random_qp, n=20, m=40),
    "random_qp/50": random_qp,
}
_DENSE_MPC_SETS = ("LIPMWALK", "WHLIPBAL")


def _generate_problem_sets(options: Options) -> Iterator[tuple[str, list[StackedQP]]]:
    for name in filter(options.is_selected, _FAMILIES):
        yield name, [StackedQP(problem) for problem in generate_problems(_FAMILIES[name], options, 0, PROBLEM_COUNT)]
    for name in filter(options.is_selected, _DENSE_MPC_SETS if options.data else ()):
        yield name, [qp for _, qp in read_cases(options, f"mpc/{name}*.npz")]


def run_small(options: Options) -> None:
    """barrier QPs, inverse kinematics, random QPs and (with --data) dense MPC, cold, against DAQP"""
    peers = options.select_peers("daqp")
    table = Table("flexqp", peers, options, variants=[ADMM_ONLY])
    for case, problems in _generate_problem_sets(options):
        runners = [[*create_flexqp_runners(qp, options), *create_peer_runners(qp, peers, options)] for qp in problems]
        table.run(case, map(combine_runners, zip(*runners, strict=True)))
    table.summarize()
