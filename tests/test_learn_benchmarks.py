"""The paper's experiments run, and every solver in them reaches the solution."""

import numpy as np
import pytest

from benchmarks.options import Options
from benchmarks.paper import experiments, subproblems, traces
from benchmarks.paper.baselines import LEARNED, create_initial_policy
from flexqp import Policy
from flexqp.families import random_eq_qp


@pytest.mark.parametrize("name", LEARNED)
def test_a_learned_solver_converges(name):
    variant, problem = LEARNED[name], random_eq_qp(0, 15)
    policy = Policy(variant.tie_weights(create_initial_policy().tensors))
    trace = traces.record_trace(problem, traces.iterate_variant(problem, variant, policy))
    assert np.isfinite(traces.get_totals_at_target(trace)).all()


def test_the_comparison_prints_and_draws(tmp_path, capsys):
    experiments.compare_solvers(Options(only="masses", output=tmp_path), experiments.Protocol(2, 3, update_count=0))
    lines = {line[:22].strip(): line[22:].split() for line in capsys.readouterr().out.splitlines()}
    assert lines["tuned OSQP"][0] == lines["ours"][0] == "100.0%" and set(LEARNED) < set(lines)
    assert len(list(tmp_path.glob("paper-*.png"))) == 3


def test_an_infeasible_subproblem_stops_osqp_but_not_flexqp(capsys):
    """The first subproblem of the parking task is infeasible, because the car cannot move sideways."""
    protocol = subproblems.Protocol(training_count=1, test_count=1, update_count=0)
    subproblems.compare_subproblem_solvers(Options(only="parking", seed=1), protocol)
    lines = {line[:22].strip(): line[22:].split() for line in capsys.readouterr().out.splitlines()}
    assert lines["OSQP"][:5] == ["0", "of", "1", "1", "100.0%"]
    assert lines["Deep FlexQP"][:3] == ["1", "of", "1"]
