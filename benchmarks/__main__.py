"""Time flexqp and its peers on one thread. Only independently validated solutions count."""

import argparse
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.options import DEFAULT_TOLERANCE, PEERS, Options
from benchmarks.suites import (
    batches,
    cold,
    conflicts,
    cost_model,
    decisions,
    export,
    gpu,
    infeasible,
    interfaces,
    large,
    layers,
    learning,
    netlib,
    nonlinear,
    paper,
    priorities,
    scale,
    small,
    startup,
    warm,
)

SUITES = {
    suite.__name__.removeprefix("run_"): suite
    for suite in (
        cold.run_families,
        cold.run_policies,
        warm.run_warm,
        warm.run_backtest,
        cold.run_mpc,
        infeasible.run_infeasible,
        infeasible.run_small_infeasible,
        cold.run_maros,
        cold.run_unseen,
        cold.run_unseen_and_mpc,
        cold.run_unseen_policies,
        small.run_small,
        priorities.run_priorities,
        netlib.run_netlib,
        conflicts.run_conflicts,
        nonlinear.run_trajectories,
        nonlinear.run_trajectories_jit,
        nonlinear.run_control,
        nonlinear.run_hs,
        nonlinear.run_cutest,
        nonlinear.run_cutest_held_out,
        nonlinear.run_nmpc,
        nonlinear.run_safety,
        interfaces.run_cvxpy,
        interfaces.run_cvxpy_nlp,
        interfaces.run_dropin,
        scale.run_scale,
        startup.run_startup,
        export.run_export,
        layers.run_layers,
        decisions.run_decisions,
        batches.run_batches,
        batches.run_mixed_batches,
        gpu.run_gpu,
        learning.run_training,
        learning.run_certificates,
        large.run_large,
        cost_model.run_cost_model,
        paper.run_paper,
        paper.run_subproblems,
    )
}
SUITES_AT_DEFAULT_TOLERANCE = ("small", "priorities", "netlib", "conflicts", "backtest", "unseen_policies", "training")


def parse_peer_names(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(text.split(","))
    if unknown := set(names) - set(PEERS):
        raise argparse.ArgumentTypeError(f"unknown peer {unknown.pop()!r}; choose from {', '.join(PEERS)} or none")
    return names


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:17} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("suite", choices=SUITES, metavar="SUITE")
    parser.add_argument("--data", type=Path, metavar="DIR", help="directory of the public test sets, such as mpc/")
    parser.add_argument("--seed", type=int, metavar="N", help="seed of the generated problems (default 0)")
    parser.add_argument("--only", metavar="PATTERN", help="run the cases whose name contains this regular expression")
    parser.add_argument("--peers", type=parse_peer_names, metavar="LIST", help=f"some of {','.join(PEERS)}, or none")
    eps_help = f"tolerance of every solver (default 1e-6, but 1e-8 in {', '.join(SUITES_AT_DEFAULT_TOLERANCE)})"
    parser.add_argument("--eps", type=float, help=eps_help)
    parser.add_argument("--default-tolerance", dest="eps", action="store_const", const=1e-8, help="same as --eps 1e-8")
    parser.add_argument("--budget", type=float, metavar="S", help="seconds of repeats per solver and case (0.1)")
    parser.add_argument("--time-limit", type=float, metavar="S", help="seconds for one solve (default 60)")
    parser.add_argument("--profile", type=Path, metavar="PICTURE", help="draw a performance profile into this file")
    parser.add_argument("--output", type=Path, metavar="DIR", help="directory for the paper's plots and policies")
    parser.add_argument("--set", dest="settings", action="append", metavar="NAME=VALUE", help="e.g. kkt=sparse")
    values = vars(parser.parse_args(arguments))
    if values["suite"] in SUITES_AT_DEFAULT_TOLERANCE:
        values.setdefault("eps", DEFAULT_TOLERANCE)
    suite = SUITES[values.pop("suite")]
    values["settings"] = dict(setting.split("=", 1) for setting in values.get("settings", []))
    with threadpool_limits(1):
        suite(Options(**values))


if __name__ == "__main__":
    main()
