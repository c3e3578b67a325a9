"""What training gains on a family of problems, and how tight the certificates are."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import unseen_families
from benchmarks.applied_families import generate_backtest
from benchmarks.check import StackedQP
from benchmarks.nonlinear.trajectories import cartpole, dubins, quadrotor
from benchmarks.options import Options
from benchmarks.protocol import generate_problems
from benchmarks.runners import validate_result
from flexqp import Policy, Problem, Result, learn
from flexqp.control import MPC
from flexqp.families import FAMILIES
from flexqp.learn.episodes import collect_episodes
from flexqp.learn.evaluation import evaluate_policy, replay_episode, time_policies

_CERTIFIED_FAMILIES = ("portfolio", "svm", "linear_ocp", "double_integrator", "kernel_svm")
_FAMILIES = FAMILIES | unseen_families.FAMILIES
_EPISODE_LENGTH = 10

EpisodeGenerator = Callable[[int], Any]
"""Maps a seed to a problem, a list of problems or a `Recorder`."""


def _record_mpc(family: Callable[[int], Any], seed: int) -> learn.Recorder:
    """Return the QPs of a noisy closed loop of real-time iterations."""
    task, recorder, rng = family(seed).task, learn.Recorder(), np.random.default_rng(seed)
    controller, state = MPC(task.ocp(), real_time=True, recorder=recorder), task.start
    controller.reset(u_guess=task.u_guess)
    for _ in range(_EPISODE_LENGTH):
        next_state, _, _ = task.stage(state, controller.step(state).u)
        state = next_state.full().ravel() + 0.005 * rng.standard_normal(state.size)
    return recorder


def _generate_backtest(asset_count: int, seed: int) -> list[Problem]:
    return list(generate_backtest(seed, _EPISODE_LENGTH, asset_count))


# The generator, and the number of training episodes. The test has three times as many.
_TRAINING_CASES: dict[str, tuple[EpisodeGenerator, int]] = {
    **{name: (_FAMILIES[name], 100) for name in ("kernel_svm", "radiotherapy", "index_tracking", "filter_design")},
    "backtest/100": (partial(_generate_backtest, 100), 10),
    "backtest/500": (partial(_generate_backtest, 500), 10),
    **{f"{family.__name__}_mpc": (partial(_record_mpc, family), 10) for family in (quadrotor, dubins, cartpole)},
}


def _train_and_compare(label: str, case: str, options: Options, **choices: Any) -> None:
    generate, count = _TRAINING_CASES[case]
    settings = options.get_flexqp_settings() | {"time_limit": None}
    examples = generate_problems(generate, options, 1, count)
    episodes = collect_episodes(generate_problems(generate, options, 2, 3 * count))
    start_time = time.process_time()
    policies = Policy.default(), learn.train(examples, progress=False, **choices, **settings)
    line = f"{label:20}{time.process_time() - start_time:8.0f}"
    before, after = (evaluate_policy(policy, episodes, settings)[0] for policy in policies)
    seconds = time_policies([*policies, None], episodes, settings, time.thread_time)
    before_us, after_us, automatic_us = 1e6 * np.array(seconds)
    line += f"{before.factorizations:10.2f}{after.factorizations:7.2f}{before_us:8.0f}{after_us:7.0f}"
    solvers = (solver for episode in episodes for solver in replay_episode(episode, policy=policies[1], **settings))
    error_count = sum(_is_invalid(solver.problem, solver.solve()) for solver in solvers)
    print(f"{line}{before_us / after_us:10.2f}{automatic_us:11.0f}{error_count:7}", flush=True)


def _is_invalid(problem: Problem, result: Result) -> bool:
    """The independent validation does not cover soft rows, so only the status of a problem with those is checked."""
    has_soft_rows = np.isfinite(problem.standard_form.penalty).any()
    return result.status != "optimal" or (not has_soft_rows and bool(validate_result(StackedQP(problem), result)))


def run_training(options: Options) -> None:
    """train on 100 problems of a family that the bundled policy was not trained on, and test on 300 more"""
    print("Each pair is the bundled policy's mean, then the trained one's.")
    print(
        f"{'':20}{'CPU s':>8}{'factorisations':>17}{'microseconds':>15}{'speed-up':>10}{'no policy':>11}{'errors':>7}"
    )
    for case in filter(options.is_selected, _TRAINING_CASES):
        _train_and_compare(case, case, options)
    for loss in ("residual", "log_error", "error"):
        if options.is_selected(label := f"scratch/{loss}"):
            _train_and_compare(label, "radiotherapy", options, policy="scratch", loss=loss, generations=0)


def _certify_and_test(name: str, rounds: int, options: Options) -> None:
    from flexqp.learn.certificates import estimate_mean_losses, is_success

    given, test = (
        generate_problems(_FAMILIES[name], options, 4, 1000),
        [[problem] for problem in generate_problems(_FAMILIES[name], options, 5, 2000)],
    )
    start_time, rng = time.process_time(), np.random.default_rng(options.seed)
    guarantees = learn.certify(given, "default", rounds=rounds, seed=options.seed, progress=False)
    seconds = time.process_time() - start_time
    log_loss, error = estimate_mean_losses(guarantees.posterior, test, rounds, guarantees.tolerance, 1, rng)
    settings = {"policy": "default", "eps_abs": guarantees.tolerance, "eps_rel": guarantees.tolerance}
    rate = np.mean([is_success(episode, settings, guarantees.factorizations) for episode in test])
    line = f"{name:20}{rounds:2}{guarantees.divergence:6.2f}{guarantees.log_loss.bound:10.3f}{log_loss:7.3f}"
    line += (
        f"{guarantees.relative_error.bound:9.4f}{error:9.1e}{guarantees.success_rate:10.1%}{rate:7.1%}{seconds:7.0f}"
    )
    print(line, flush=True)


def run_certificates(options: Options) -> None:
    """certify the bundled policy on 1,000 problems, and test the bounds on 2,000 more"""
    print("Each pair is the 99% bound, then the test's figure. K gives the loss nearest 0.35 on 30 other problems.")
    print(f"{'':20}{'K':>2}{'KL':>6}{'log-scale loss':>17}{'relative error':>18}{'1e-6 within 6':>17}{'CPU s':>7}")
    for name in filter(options.is_selected, _CERTIFIED_FAMILIES):
        pilot = generate_problems(_FAMILIES[name], options, 3, 30)
        losses = [learn.certify(pilot, rounds=K, updates=0, draws=1, progress=False).log_loss for K in range(1, 9)]
        rounds = 1 + int(np.argmin([abs(loss.measured - 0.35) for loss in losses]))
        _certify_and_test(name, rounds, options)
        if name == _CERTIFIED_FAMILIES[0]:  # A round later the errors are tiny, and only the log scale shows it.
            _certify_and_test(name, rounds + 1, options)
