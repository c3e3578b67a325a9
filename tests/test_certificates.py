"""The bounds have their stated confidence, and `certify` computes them on the compiled solver."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy import stats
from scipy.special import expit
from test_cli import parse_strict_json, run_cli

import flexqp
from flexqp import Policy, learn
from flexqp.families import masses, random_qp
from flexqp.learn import confidence_bounds as bounds
from flexqp.learn import posterior
from flexqp.learn.certificates import compute_log_scale_loss, estimate_mean_losses
from flexqp.learn.residuals import compute_kkt_residual, stack_multipliers

MINIMAL_OPTIONS = {"updates": 0, "draws": 1, "progress": False}


def generate_small_qps(seeds):
    return [random_qp(seed, 12, 24) for seed in seeds]


def test_the_inverse_of_kl():
    assert bounds.invert_kl(0.0, 0.1) == pytest.approx(1 - math.exp(-0.1))
    assert bounds.invert_kl(1.0, 0.1) == 1.0
    p = bounds.invert_kl(0.3, 0.02)
    assert p > 0.3 and stats.entropy([0.3, 0.7], [p, 1 - p]) == pytest.approx(0.02)


@pytest.mark.parametrize("trials", [8, 50, 1000])
def test_the_binomial_bound_is_valid_and_tight(trials):
    lower = np.array([bounds.compute_min_success_rate(k, trials, 0.05) for k in range(trials + 1)])
    failures = [stats.binom.pmf(np.flatnonzero(lower > rate), trials, rate).sum() for rate in np.linspace(0, 1, 301)]
    assert 0.045 < max(failures) <= 0.05
    samples = np.random.default_rng(0).binomial(trials, 0.9, 20_000)
    assert np.mean(lower[samples] > 0.9) <= 0.05


def test_the_pac_bayes_bound_covers_a_posterior_that_overfits():
    """1,000 hypotheses of equal expected loss and a uniform prior. The posterior favours a low empirical loss."""
    rng, problems, bias, failures = np.random.default_rng(0), 40, 0.4, np.zeros(2)
    for _ in range(300):
        losses = rng.random((1000, problems)) < bias
        weights = np.exp(-100 * losses.mean(axis=1))
        weights /= weights.sum()
        mean = losses[rng.choice(1000, (20, problems), p=weights), np.arange(problems)].mean()
        divergences = (
            stats.entropy(weights, np.ones(1000)),
            -bounds.compute_complexity_term(problems, 0.1) + math.log(10),
        )
        failures += [
            bounds.compute_pac_bayes_bound(mean, 20 * problems, KL, problems, 0.1) < bias for KL in divergences
        ]
    assert failures[0] <= 0.1 * 300 < failures[1]  # A bound that took these for held-out problems would fail.


def test_the_error_of_sampling_is_counted():
    """With 1e9 problems, the Monte Carlo error dominates the bound."""
    means = expit(5 * np.random.default_rng(0).standard_normal((1000, 20))).mean(axis=1)
    assert np.mean([bounds.compute_pac_bayes_bound(mean, 20, 0.0, 10**9, 0.1) < 0.5 for mean in means]) <= 0.1


def test_the_divergence_is_that_of_the_sampled_weights():
    rng, start = np.random.default_rng(0), posterior.create_prior(Policy.default(), 0.01)
    shifted = start._replace(shift=rng.normal(0, 0.2, start.shift.size), log_scale=rng.normal(0, 0.2, start.shift.size))

    def flatten_weights(policy):
        return np.concatenate([policy.tensors[name].ravel() for name in sorted(start.prior_mean.tensors)])

    prior_mean, samples = (
        flatten_weights(start.prior_mean),
        np.array([flatten_weights(shifted.sample(rng)) for _ in range(300)]),
    )
    log_density = stats.norm.logpdf(samples, prior_mean + 0.01 * shifted.shift, 0.01 * np.exp(shifted.log_scale))
    assert start.compute_divergence() == 0
    assert shifted.compute_divergence() == pytest.approx(
        (log_density - stats.norm.logpdf(samples, prior_mean, 0.01)).sum(axis=1).mean(), 0.05
    )


@pytest.mark.parametrize(
    ("residual", "loss"), [(50, 1), (2, 1), (2e-3, 0.7), (2e-10, 0), (0, 0), (np.nan, 1), (np.inf, 1)]
)
def test_the_log_scale_loss(residual, loss):
    assert compute_log_scale_loss(residual, 2.0) == pytest.approx(loss)


@pytest.mark.parametrize(("x", "y", "residual"), [(1, -1, 0), (1, 0, 1), (0, 0, 1), (2, -2, 1), (1, 1, math.sqrt(5))])
def test_the_residual_is_zero_only_at_the_solution(x, y, residual):
    problem = flexqp.Problem([[1.0]], [0.0], lb=1)
    assert compute_kkt_residual(problem.standard_form, np.array([x], float), np.array([y], float)) == pytest.approx(
        residual
    )


def test_certify_holds_on_new_problems():
    given, new = generate_small_qps(range(200)), generate_small_qps(range(1000, 1400))
    guarantees = learn.certify(given, "default", rounds=1, factorizations=3, updates=10, draws=2000, progress=False)
    results = [flexqp.solve(problem, policy="default", eps_abs=1e-6, eps_rel=1e-6) for problem in given + new]
    reached = [result.status == "optimal" and result.factorizations <= 3 for result in results]
    assert guarantees.successes == sum(reached[:200])
    assert 0 < guarantees.success_rate < np.mean(reached[200:])
    assert guarantees.divergence > 0 and guarantees.draws == 2000
    loss, error = estimate_mean_losses(
        guarantees.posterior, [[problem] for problem in new], 1, 1e-6, 1, np.random.default_rng(0)
    )
    assert loss < guarantees.log_loss.bound < loss + 0.2 and error < guarantees.relative_error.bound

    steps, digits = Policy.default().tensors["first_relaxation"].shape[1], []
    for problem in given:
        result = flexqp.solve(problem, method="flexqp", max_iterations=steps)
        points = (result.x, stack_multipliers(result)), (0 * result.x, 0 * stack_multipliers(result))
        digits.append(np.log10(np.divide(*(compute_kkt_residual(problem.standard_form, *point) for point in points))))
    assert guarantees.log_loss.measured == pytest.approx(1 + np.mean(digits) / 10, abs=0.01)


def test_the_text():
    text = " ".join(
        str(learn.certify(generate_small_qps(range(50)), rounds=6, factorizations=20, **MINIMAL_OPTIONS)).split()
    )
    assert "With 99% confidence, at least 91.2% of such problems reach 1e-6 within 20 factorisations" in text
    assert "not the deployed weights" in text and "This says nothing" in text


def generate_prioritized_conflict(seed):
    """On these, the methods differ widely in their factorisation counts."""
    rng = np.random.default_rng(seed)
    G, h = rng.standard_normal((24, 6)), rng.standard_normal(24)
    G[1], h[1] = -G[0], -h[0] - 1
    return flexqp.Problem(np.eye(6), 100 * rng.standard_normal(6), G, h, priority_ineq=10.0 ** rng.integers(0, 5, 24))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"policy": "default"},
        {"policy": Policy.default()},
        {"method": "flexqp"},
        {"method": "interior", "kkt": "sparse"},
    ],
)
@pytest.mark.parametrize("limit", [8, 20])
def test_the_success_count_is_that_of_the_named_call(keywords, limit):
    problems = [generate_prioritized_conflict(seed) for seed in range(30)]
    guarantees = learn.certify(problems, factorizations=limit, **keywords, **MINIMAL_OPTIONS)
    assert guarantees.call in " ".join(str(guarantees).split())
    assert {name for name in ("policy", "method", "kkt") if f"{name}=" in guarantees.call} == set(keywords)
    names = {"flexqp": flexqp, "policy": keywords.get("policy")}
    results = [eval(guarantees.call, names | {"problem": problem}) for problem in problems]
    assert guarantees.successes == sum(r.status == "infeasible" and r.factorizations <= limit for r in results)


@pytest.mark.parametrize(
    ("create_sample", "message"),
    [
        (lambda problems: problems[:1] * 1000, "999 of these 1000"),
        (lambda problems: problems + generate_small_qps(range(5, 8)), "3 of these 23 .* index 20"),
        (lambda problems: [*problems, problems[0].replace(G=sp.csc_array(problems[0].G), offset=1.0)], "1 of these 21"),
        (lambda problems: [problems[k : k + 5] for k in range(15)], "14 of these 15"),
    ],
)
def test_duplicates_are_rejected(create_sample, message):
    with pytest.raises(ValueError, match=message):
        learn.certify(create_sample(generate_small_qps(range(20))), **MINIMAL_OPTIONS)


def test_distinct_problems_with_equal_values_are_accepted():
    base = flexqp.Problem(np.eye(5), -np.ones(5), np.eye(1, 5), [0])
    patterns = [base.replace(G=np.eye(1, 5, column)) for column in range(5)]
    priorities = [base.replace(priority_ineq=priority) for priority in (2, 3, 4)]
    assert learn.certify(patterns + priorities, **MINIMAL_OPTIONS).problems == 8
    assert learn.certify([[base, problem] for problem in generate_small_qps(range(8))], **MINIMAL_OPTIONS).problems == 8


def test_an_episode_counts_once():
    episodes = [[(start := masses(seed, 2, 5)), start.replace(b=start.b / 2), start] for seed in range(9)]
    guarantees = learn.certify(episodes, **MINIMAL_OPTIONS)
    assert guarantees.problems == 9 and guarantees == learn.certify(episodes, **MINIMAL_OPTIONS)
    with pytest.raises(ValueError, match="sequence counts as one"):
        learn.certify([generate_small_qps(range(30))], **MINIMAL_OPTIONS)


@pytest.mark.parametrize("option", [{"confidence": 1}, {"confidence": 99}, {"rounds": 0}, {"spread": 0}, {"draws": 0}])
def test_invalid_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        learn.certify(generate_small_qps(range(10)), **option)


def test_the_command(tmp_path):
    run_cli("generate", "double_integrator", "-o", tmp_path, "--count", 10)
    arguments = "certify", tmp_path, "--updates", 0, "--draws", 10, "--confidence", 0.9
    assert "With 90% confidence" in run_cli(*arguments).stdout
    fields = parse_strict_json(run_cli(*arguments, "--json").stdout)
    assert fields["flexqp_guarantees_format"] == 1 and fields["problems"] == 10
    assert fields["log_loss"]["measured"] < fields["log_loss"]["bound"] <= 1


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_and_certify.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "before" in output and "With 99% confidence" in output
