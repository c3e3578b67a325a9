"""The paper's experiments. They import JAX, which would slow the start of the other suites."""

from benchmarks.options import Options


def run_paper(options: Options) -> None:
    """the paper's experiments, with plots in --output; takes about 25 minutes"""
    from benchmarks.paper import experiments

    experiments.compare_solvers(options, experiments.Protocol())
    experiments.compare_fine_tuning(options, experiments.Protocol())


def run_subproblems(options: Options) -> None:
    """one SQP method over OSQP, fixed FlexQP, Deep OSQP-Improved and Deep FlexQP; takes about 10 minutes"""
    from benchmarks.paper import subproblems

    subproblems.compare_subproblem_solvers(options, subproblems.Protocol())
