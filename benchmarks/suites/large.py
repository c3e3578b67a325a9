"""Problems of 10,000 variables and more. Each solve has a process of its own, so that its peak memory can be read."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

from benchmarks.baseline_solvers import OSQP, generate_configurations
from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options
from benchmarks.protocol import generate_problems, load_or_train_policy
from benchmarks.timing import get_peak_megabytes
from flexqp import Problem, learn, solve_qp
from flexqp.families import portfolio, svm

PAPER_SIZES = {"portfolio": partial(portfolio, n=10_000, k=200), "svm": partial(svm, n=200, m=10_000, density=1.0)}
RANDOM_SPARSE_SIZES = (5_000, 20_000, 100_000)
HEADING = f"{'':44}{'iterations':>11}{'fact':>6}{'CG':>8}{'CPU s':>8}{'peak MB':>9}"


class Run(NamedTuple):
    solution: Solution
    iterations: float
    factorizations: float
    cg_iterations: float = 0


Preparation = Callable[[Problem, Options], Callable[[], Run]]
"""Converts the data, and returns the timed function: set-up and solve."""


def generate_random_sparse_qp(seed: int, n: int = 100_000) -> Problem:
    """Return a QP with uniformly random sparsity, whose factor has heavy fill-in under any ordering."""
    rng = np.random.default_rng(seed)

    def generate_matrix(width: int) -> sp.csr_array:
        positions = np.repeat(np.arange(n), width), rng.integers(n, size=n * width)
        return sp.csr_array((rng.standard_normal(n * width), positions), shape=(n, n))

    root = generate_matrix(4)
    return Problem(
        root.T @ root + sp.eye_array(n), rng.standard_normal(n), generate_matrix(5), rng.random(n), lb=-1, ub=1
    )


def prepare_flexqp(problem: Problem, options: Options, **settings: Any) -> Callable[[], Run]:
    arrays = problem.P, problem.q, problem.G, problem.h, problem.A, problem.b, problem.lb, problem.ub

    def run() -> Run:
        result = solve_qp(*arrays, **options.get_flexqp_settings() | settings)
        solution = Solution(result.x, np.r_[result.y_eq, result.y_ineq, result.y_bound])
        return Run(solution, result.iterations, result.factorizations, result.cg_iterations)

    return run


def _prepare_peer(name: str, problem: Problem, options: Options) -> Callable[[], Run]:
    _, peer = next(generate_configurations(name, StackedQP(problem), options))
    if isinstance(peer, OSQP):
        peer.settings["time_limit"] = options.time_limit

    def run() -> Run:
        info = (outcome := peer.solve()).info
        return Run(peer.get_solution(outcome), info.iter, 1 + info.rho_updates if name == "osqp" else info.iter)

    return run


def _measure_solves(family: Callable[..., Problem], prepare: Preparation, options: Options, count: int) -> str:
    measurements, error, peak_megabytes = [], "", 0.0
    with threadpool_limits(1):
        for k, problem in enumerate(generate_problems(family, options, 2, count)):
            run = prepare(problem, options)
            if k == 0:  # Load the compiled code.
                prepare(problem, Options(time_limit=0.3, settings=options.settings))()
            start_time = time.process_time()
            solution, *counts = run()
            measurements.append([*counts, time.process_time() - start_time])
            # Read before the first validation, which copies the data.
            peak_megabytes = peak_megabytes or get_peak_megabytes()
            if error := StackedQP(problem).validate_solution(solution):
                break
    iterations, factorizations, cg_iterations, seconds = np.mean(measurements, axis=0)
    line = f"{iterations:11.0f}{factorizations:6.1f}{cg_iterations:8.0f}{seconds:8.2f}"
    return f"{line}{peak_megabytes:9.0f}  {error and f'[failed: {error}]'}"


def print_measurements(
    label: str, family: Callable[..., Problem], prepare: Preparation, options: Options, count: int = 3
) -> None:
    """Print the means over `count` problems, or up to the first failure."""
    # A fork server's children, unlike spawned ones, do not inherit this process's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        line = pool.submit(_measure_solves, family, prepare, options, count).result()
    print(f"{label:44}{line}".rstrip(), flush=True)


def _fine_tune_policy(family: Callable[..., Problem], options: Options) -> Any:
    problems, start_time = generate_problems(family, options, 1, 100), time.process_time()
    policy = learn.train(problems, updates=500, rate=0.003, progress=False, eps_abs=options.eps, eps_rel=options.eps)
    print(f"  500 updates on 100 problems of this size took {time.process_time() - start_time:.0f} CPU seconds.")
    return policy


def run_large(options: Options) -> None:
    """10,000 variables by factor and by CG, beside OSQP and PIQP, before and after fine-tuning"""
    print(HEADING)
    for name in filter(options.is_selected, PAPER_SIZES):
        family = PAPER_SIZES[name]
        for peer in options.select_peers("osqp", "piqp"):
            print_measurements(f"{name}, {peer}", family, partial(_prepare_peer, peer), options, 1)
        print_measurements(f"{name}, flexqp", family, prepare_flexqp, options, 1)
        print_measurements(f"{name}, flexqp by CG", family, partial(prepare_flexqp, kkt="cg"), options, 1)
        policy = load_or_train_policy(options, f"{name}-full", partial(_fine_tune_policy, family, options))
        print_measurements(f"{name}, flexqp fine-tuned", family, partial(prepare_flexqp, policy=policy), options, 1)
    for n in RANDOM_SPARSE_SIZES:
        if options.is_selected(case := f"random_sparse/{n}"):
            for kkt in ("auto", "cg"):
                print_measurements(
                    f"{case}, kkt={kkt}",
                    partial(generate_random_sparse_qp, n=n),
                    partial(prepare_flexqp, kkt=kkt),
                    options,
                    1,
                )
