"""Print a table as the cases finish, then the geometric means."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.options import Options
from benchmarks.timing import Runner, compare_solvers


def _format_milliseconds(runner: Runner | None) -> str:
    if runner is None:
        return "-"
    decimals = 4 if runner.seconds < 1e-4 else 3 if runner.seconds < 0.01 else 1
    return "failed" if runner.error else f"{1e3 * runner.seconds:.{decimals}f}"


def _get_results(runner: Runner) -> list[Any]:
    return runner.outcome if isinstance(runner.outcome, list) else [runner.outcome]


def _format_counts(runner: Runner) -> str:
    """Format the factorisation count, iteration count and method; means if the runner solved a sequence."""
    results = _get_results(runner)
    factorizations = statistics.mean(result.factorizations for result in results)
    iterations = statistics.mean(result.iterations for result in results)
    methods = "+".join(sorted({str(result.method) for result in results}))
    return f"{round(factorizations, 2):>6g}{iterations:>7.0f}  {methods:10}"


class Table:
    """Times in ms of a candidate solver and its baselines. A ratio above 1 means that the candidate is faster.

    `variants` are other settings of the candidate. Each is summarised against the baselines, but is not one of them.
    """

    def __init__(
        self, candidate: str, baselines: Sequence[str], options: Options, variants: Sequence[str] = ()
    ) -> None:
        self.candidate, self.baselines, self.variants, self.options = candidate, baselines, variants, options
        self.names = (candidate, *variants, *baselines)
        self.rows: dict[str, dict[str, Runner]] = {}
        columns = "".join(f"{name:>10}" for name in self.names)
        print(
            f"{'ms at ' + format(options.eps, 'g'):26}{columns}{'ratio':>8}{'fact':>6}{'iter':>7}  method      against"
        )

    def run(self, case: str, runners: Iterable[Runner]) -> dict[str, Runner]:
        """Time the runners and print the line of `case`."""
        row = self.rows[case] = compare_solvers(runners, self.options.budget)
        times = "".join(f"{_format_milliseconds(row.get(name)):>10}" for name in self.names)
        ratio = self._compute_ratios(self.candidate, self.baselines).get(case)
        fastest = self._find_fastest(row, self.baselines)
        notes = [f"{fastest.solver} {fastest.setup}".strip()] if fastest else []
        notes += [f"[{runner.solver}: {runner.error}]" for runner in row.values() if runner.error]
        ratio_text = f"{ratio:.2f}" if ratio else "-"
        print(f"{case:26}{times}{ratio_text:>8}{_format_counts(row[self.candidate])} ", *notes, flush=True)
        return row

    @staticmethod
    def _find_fastest(row: dict[str, Runner], names: Sequence[str]) -> Runner | None:
        valid = [row[name] for name in names if name in row and not row[name].error]
        return min(valid, key=lambda runner: runner.seconds, default=None)

    def _compute_ratios(self, name: str, baselines: Sequence[str]) -> dict[str, float]:
        """Return the least time among `baselines` divided by that of `name`, for the cases that both solved."""
        return {
            case: fastest.seconds / row[name].seconds
            for case, row in self.rows.items()
            if not row[name].error and (fastest := self._find_fastest(row, baselines))
        }

    def _print_speedup(self, name: str, label: str, baselines: Sequence[str]) -> None:
        if ratios := self._compute_ratios(name, baselines):
            prefix = "" if name == self.candidate else f"{name}: "
            worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
            print(f"{prefix}{mean:.2f}x as fast as {label} on {len(ratios)} cases; least {ratios[worst]:.2f}x, {worst}")

    def summarize(self) -> None:
        """Print the solved counts, the geometric mean speed-ups, and the fraction that each method finished."""
        if not self.rows:
            raise SystemExit(f"No case matches {self.options.only!r}.")
        print()
        for name in self.names:
            runners = [row[name] for row in self.rows.values() if name in row]
            print(f"{name} solved {sum(not runner.error for runner in runners)} of {len(runners)}")
        for baseline in self.baselines:
            self._print_speedup(self.candidate, baseline, [baseline])
        for name in (self.candidate, *self.variants) if len(self.baselines) > 1 else self.variants:
            self._print_speedup(name, "the fastest of each case", self.baselines)
        if valid := [row[self.candidate] for row in self.rows.values() if not row[self.candidate].error]:
            results = [result for runner in valid for result in _get_results(runner)]
            methods = Counter(str(result.method) for result in results)
            print(
                f"geometric mean {1e3 * statistics.geometric_mean(runner.seconds for runner in valid):.4f} ms;",
                f"median {statistics.median(result.factorizations for result in results):g} factorisations;",
                "finished by " + ", ".join(f"{name} {count / len(results):.0%}" for name, count in methods.items()),
            )
        if self.options.profile:
            self._draw_profile(self.options.profile)

    def _draw_profile(self, path: Path) -> None:
        """Plot the Dolan-Moré performance profile: the fraction of cases solved within a factor of the least time."""
        from matplotlib.figure import Figure

        names = (self.candidate, *self.baselines)
        times = np.array(
            [[row[name].score if name in row else math.inf for name in names] for row in self.rows.values()]
        )
        with np.errstate(invalid="ignore"):
            factors = times / times.min(axis=1, keepdims=True)
        grid = np.geomspace(1, 2 * factors[np.isfinite(factors)].max(initial=1.0), 400)
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for name, column in zip(names, factors.T, strict=True):
            axes.step(grid, (column[:, None] <= grid).mean(axis=0), where="post", label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlim=(1, grid[-1]), ylim=(0, 1.02), xlabel="Time, as a multiple of the fastest solver's")
        axes.set_ylabel(f"Fraction of {len(self.rows)} problems solved")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        figure.savefig(path, dpi=150)
