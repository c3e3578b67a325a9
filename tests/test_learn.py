"""Training, recording and their commands. Most runs share their options, so that JAX compiles one update."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse as sp
from known_solutions import assert_optimal
from test_cli import run_cli, run_python

import flexqp
from benchmarks.unseen_families import generate_radiotherapy
from flexqp import Policy, Problem, Solver, learn
from flexqp.families import FAMILIES, double_integrator, make_infeasible, masses, random_eq_qp, svm
from flexqp.learn import optimizer
from flexqp.learn.batches import HostAlgebra
from flexqp.learn.episodes import collect_episodes, compute_fingerprint
from flexqp.learn.evaluation import evaluate_policy
from flexqp.learn.evolution import EvolutionOptions, EvolutionStrategy
from flexqp.learn.pretraining import recipe as pretraining_recipe
from flexqp.learn.selection import is_significantly_less

OPTIONS = {"updates": 40, "rounds": 5, "progress": False}
PROBLEMS = [generate_radiotherapy(seed) for seed in range(25)]


def have_equal_weights(first, second):
    return all(np.array_equal(first.tensors[name], second.tensors[name]) for name in first.tensors)


def compute_mean_count(field, problems, **settings):
    results = [flexqp.solve(problem, **settings) for problem in problems]
    for problem, result in zip(problems, results, strict=True):
        assert_optimal(problem, result)
    return np.mean([getattr(result, field) for result in results])


@pytest.fixture(scope="module")
def trained_policy():
    return learn.train(PROBLEMS, **OPTIONS)


def test_training_reduces_factorizations_on_new_problems(trained_policy):
    new = [generate_radiotherapy(seed) for seed in range(100, 160)]
    assert compute_mean_count("factorizations", new, policy=trained_policy) < 0.95 * compute_mean_count(
        "factorizations", new, policy="default"
    )


@pytest.mark.parametrize("phase", [optimizer.GradientDescent, EvolutionStrategy])
def test_an_interrupted_run_resumes_to_the_same_weights(phase, trained_policy, tmp_path, monkeypatch):
    take_step, call_count = phase.take_step, itertools.count(1)

    def interrupt_step_33(self):
        if next(call_count) == 33:
            raise KeyboardInterrupt
        return take_step(self)

    monkeypatch.setattr(phase, "take_step", interrupt_step_33)
    with pytest.raises(KeyboardInterrupt):
        learn.train(PROBLEMS, checkpoint=tmp_path / "run", **OPTIONS)
    with pytest.raises(ValueError, match="other problems"):
        learn.train(PROBLEMS[1:], checkpoint=tmp_path / "run", **OPTIONS)
    assert have_equal_weights(learn.train(PROBLEMS, checkpoint=tmp_path / "run", **OPTIONS), trained_policy)
    assert next(call_count) <= 45
    (tmp_path / "run").write_bytes((tmp_path / "run").read_bytes()[:-100])
    with pytest.raises(ValueError, match="Cannot resume"):
        learn.train(PROBLEMS, checkpoint=tmp_path / "run", **OPTIONS)


def test_evolution_strategies_reduce_the_work_on_new_problems():
    examples = [(None, problem) for problem in PROBLEMS]
    strategy = EvolutionStrategy(Policy.default(), examples, {}, 50, 0, EvolutionOptions())
    *_, policy = (strategy.take_step() for _ in range(50))
    episodes = [[generate_radiotherapy(seed)] for seed in range(100, 140)]
    before, after = (evaluate_policy(weights, episodes, {})[0] for weights in (Policy.default(), policy))
    assert after.work < 0.9 * before.work and after.failures == 0


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.7, 0.8, 0.75, 0.9, 0.8], True),
        ([0.3, 1.1, 1.1, 1.1, 1.1], False),  # One outlier lowers the total.
        ([0.99] * 5, False),
        ([0.5], False),
    ],
)
def test_only_a_significant_gain_counts(ratios, expected):
    assert is_significantly_less(1e4 * np.array(ratios), np.full(len(ratios), 1e4)) == expected


def test_a_checkpoint_of_format_version_1_resumes(tmp_path, monkeypatch):
    """The stored run was interrupted after 10 of its 12 updates."""
    k = np.arange(1.0, 7.0)
    costs = [(-1) ** k * (k + index) ** 2 % 7 - 3 for index in range(10)]
    problems = [Problem(np.diag(k) + 1, q, np.tri(6), k / (4 + index), lb=-0.5) for index, q in enumerate(costs)]
    path = shutil.copy(Path(__file__).parent / "stored" / "version1.checkpoint", tmp_path)
    stored_weights, resumed = safetensors.numpy.load_file(path), []

    def record_step(descent):
        resumed.append((descent.step_count, descent.parameters))
        descent.step_count += 1
        return optimizer.StepResult(descent.policy, 0.0, 0.0)

    monkeypatch.setattr(optimizer.GradientDescent, "take_step", record_step)
    learn.train(problems, updates=12, checkpoint=path, progress=False)
    assert [step_count for step_count, _ in resumed] == [10, 11]
    for index, (_, tensor) in enumerate(sorted(resumed[0][1].items())):
        np.testing.assert_array_equal(tensor, stored_weights[str(index)])


def test_weights_with_a_higher_cost_are_not_returned(monkeypatch, capsys):
    def negate_weights(descent):
        descent.step_count += 1
        return optimizer.StepResult(Policy({name: -value for name, value in descent.parameters.items()}), 0.0, 0.0)

    monkeypatch.setattr(optimizer.GradientDescent, "take_step", negate_weights)
    assert have_equal_weights(learn.train(PROBLEMS, updates=5, generations=0), Policy.default())
    assert "starting weights are kept" in capsys.readouterr().out


def test_from_scratch_on_a_mix_of_sizes_statuses_and_sequences():
    unbounded = Problem(sp.diags([1.0, 0.0]), [0.0, -1.0], [[1.0, -1.0]], [1.0])
    mix = [unbounded, Problem([[1.0]], [1.0])]
    for seed in range(6):
        start = masses(seed, 2, 5 + seed)
        mix += [random_eq_qp(seed, 10 + 5 * seed), make_infeasible(svm(seed, 4, 40), seed)]
        mix += [[start.replace(b=start.b * 0.8**k) for k in range(3)]]
    recipe = learn.train(mix, policy="scratch", validation=0.4, **OPTIONS).recipe
    assert recipe["after"]["factorizations"] < recipe["before"]["factorizations"]
    assert recipe["after"]["failures"] == 0


def test_training_for_cg_reduces_its_iterations():
    problems = [random_eq_qp(seed, 60) for seed in range(26)]
    policy = learn.train(
        problems[:20], kkt="cg", loss="log_error", updates=15, rounds=4, rate=0.03, generations=0, progress=False
    )
    before, after = (
        compute_mean_count("cg_iterations", problems[20:], kkt="cg", policy=p) for p in ("default", policy)
    )
    assert after < 0.8 * before


def test_a_large_sparse_problem_stays_sparse():
    problem = double_integrator(0, T=100_000)  # Dense, it would take 720 GB.
    host = HostAlgebra(sum(problem.sizes), 2)
    batch = host.pack([(None, problem)], Policy.default())
    diagonal, (solution, product) = np.where(batch.rows.is_bound, 1.0, -1.0), np.empty((2, host.capacity))
    host.solve(solution, diagonal, np.ones(host.capacity))
    host.multiply(product, solution)
    np.testing.assert_allclose(product + diagonal * solution, 1.0)


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        ([], {}, "no problems"),
        (PROBLEMS[:1], {}, "at least two"),
        ([PROBLEMS[0], Problem([[-1.0]], [0.0])], {}, "Problem 1: P is not"),
        (PROBLEMS, {"loss": "huber"}, "residual, error, log_error"),
        (PROBLEMS, {"updates": 0}, "updates is 0"),
        (PROBLEMS, {"generations": -1}, "generations is -1"),
        (PROBLEMS, {"rounds": 10**6}, "rounds is"),
        (PROBLEMS, {"validation": 1}, "validation is 1"),
        (PROBLEMS, {"policy": "missing.safetensors"}, "policy is"),
        (PROBLEMS, {"checkpoint": "no/such/directory"}, "checkpoint is"),
        (PROBLEMS, {"method": "interior"}, "uses no policy"),
    ],
)
def test_invalid_input(problems, options, message):
    with pytest.raises(ValueError, match=message):
        learn.train(problems, **options)


def test_a_recorder_records_a_solvers_episodes(tmp_path):
    recorder, problem = learn.Recorder(), masses(0, 2, 5)
    solver = Solver(problem, recorder=recorder)
    for step in range(14):
        solver.update(b=problem.b / (1 + step))
        if step == 12:
            solver.warm_start()
        solver.solve()
    assert [len(episode) for episode in recorder.episodes] == [12, 2]
    np.testing.assert_array_equal(recorder.episodes[0][3].b, problem.b / 4)
    recorder.save(tmp_path / "log")
    recorded, loaded = (
        [list(map(compute_fingerprint, e)) for e in collect_episodes(source)] for source in (recorder, tmp_path / "log")
    )
    assert recorded == loaded and len(set(recorded[0])) == 12
    with pytest.raises(ValueError, match="not empty"):
        recorder.save(tmp_path / "log")


def test_a_recorder_records_the_qps_of_a_controller():
    recorder = learn.Recorder()
    ocp = flexqp.control.OCP(
        lambda s, u: [s[1], u[0] - s[0] ** 3],
        n_states=2,
        n_inputs=1,
        horizon=8,
        dt=0.2,
        stage_cost=lambda s, u: s[0] ** 2 + s[1] ** 2 + u[0] ** 2,
        u_min=-0.3,
        u_max=0.3,
    )
    controller = flexqp.control.MPC(ocp, recorder=recorder)
    for angle in (1.0, 0.5):
        controller.reset()
        for step in range(3):
            controller.step([angle, -0.1 * step])
    assert len(recorder.episodes) == 2 and len(recorder) >= 6
    for problem in recorder.episodes[0]:
        assert flexqp.solve(problem).status == "optimal"


def test_recording_does_not_import_jax():
    assert (
        run_python("-c", "import sys, flexqp; flexqp.learn.Recorder(); print('jax' in sys.modules)").stdout == "False\n"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, tmp_path):
    assert run_cli("generate", family, "-o", tmp_path, "--count", 2).exit_code == 0
    assert [compute_fingerprint(p) for (p,) in collect_episodes(tmp_path)] == [
        compute_fingerprint(FAMILIES[family](k)) for k in (0, 1)
    ]
    assert "not empty" in run_cli("generate", family, "-o", tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no family"),
        (["svm", "--size", "k=3"], "sizes of svm are n, m, density"),
        (["svm", "--size", "n=1.5"], "whole number"),
        (["masses", "--size", "k=3"], "even"),
        (["svm", "--format", "csv"], "--format"),
        (["random_qp", "--size", "n=1000000"], "entries"),
    ],
)
def test_generate_rejects_invalid_arguments(arguments, message, tmp_path):
    outcome = run_cli("generate", *arguments, "-o", tmp_path / "new")
    assert outcome.exit_code == 2 and message in outcome.stderr
    assert not (tmp_path / "new").exists()


def test_generate_train_and_solve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("generate", "svm", "-o", "qps", "--count", 10, "--size", "m=40", "--conflicts", 1, "--format", "json")
    outcome = run_cli("train", "qps", "-o", "tuned.safetensors", "--updates", 40, "--rounds", 5)
    assert outcome.exit_code == 0 and "factorisations" in outcome.stdout and "time (ms)" in outcome.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["qps", "tuned.safetensors"]
    assert run_cli("solve", "qps/svm_00000.json", "--policy", "tuned.safetensors").exit_code == 3
    assert "trained on 10 of these 10" in run_cli("certify", "qps", "--policy", "tuned.safetensors").stderr
    (tmp_path / "tuned.safetensors").write_bytes(b"damaged")
    assert "not a policy that can be read" in run_cli("train", "qps", "--policy", "tuned.safetensors").stderr
    assert "nowhere" in run_cli("train", "nowhere").stderr
    assert "--output" in run_cli("train", "qps", "-o", "nowhere/p.safetensors").stderr


def test_the_recipe_of_the_bundled_policy_runs(monkeypatch):
    counts = {"EXAMPLE_COUNT": 20, "SQP_EXAMPLE_COUNT": 0, "LARGE_EXAMPLE_COUNT": 2, "GENERATION_COUNT": 1}
    for name, count in counts.items():
        monkeypatch.setattr(pretraining_recipe, name, count)
    policy = pretraining_recipe.train_bundled_policy()
    assert policy.recipe.keys() == Policy.default().recipe.keys()
    assert_optimal(PROBLEMS[0], flexqp.solve(PROBLEMS[0], policy=policy))
