"""flexqp's export and OSQP's generated code, each built with a loop that times warm steps in C."""

import ctypes
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

import flexqp
from benchmarks.baseline_solvers import OSQP
from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options

_MAX_OSQP_ITERATIONS = 20_000  # Generated code has no time limit.
_TIMING_LOOP = """
#include <string.h>
#include <time.h>

static double read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Row k of `updates` has the vectors of step k. The first `kept_count` steps write (x, y) to `solutions`. */
int run_steps(long count, long width, const double *updates, double *seconds, long kept_count, double *solutions) {
    int failure_count = 0;
    start();
    for (long k = 0; k < count; k++) {
        double start_time = read_clock();
        failure_count += !step(updates + k * width);
        seconds[k] = read_clock() - start_time;
        if (k < kept_count) solutions = copy_solution(solutions);
    }
    return failure_count;
}
"""
_APPEND = "static double *append(double *out, const double *v, int n) { while (n--) *out++ = *v++; return out; }\n"
_FLEXQP_STEP = """
#include "solver.h"
static solver_workspace workspace;
static solver_result result;
static void start(void) { solver_init(&workspace); solver_solve(&workspace, &result); }
static int step(const double *row) {
    solver_data data = {%s};
    return !solver_update(&workspace, &data) && !solver_solve(&workspace, &result) && result.status == SOLVER_OPTIMAL;
}
static double *copy_solution(double *out) {
    out = append(append(out, result.x, SOLVER_VARIABLE_COUNT), result.y_eq, SOLVER_EQUALITY_COUNT);
    return append(append(out, result.y_ineq, SOLVER_INEQUALITY_COUNT), result.y_bound, SOLVER_VARIABLE_COUNT);
}
"""
_OSQP_STEP = """
#include "osqp.h"
#include "workspace.h"
enum { N = %d, M = %d };
static const double *const none = 0;
static const double first[] = {%s};
static void start(void) {
    osqp_update_data_vec(&solver, first, first + N, first + N + M);
    osqp_solve(&solver);
}
static int step(const double *row) {
    return !osqp_update_data_vec(&solver, %s) && !osqp_solve(&solver) && solver.info->status_val == OSQP_SOLVED;
}
static double *copy_solution(double *out) { return append(append(out, solver.solution->x, N), solver.solution->y, M); }
"""

Updates = dict[str, np.ndarray]
"""For each of q, b and h that changes, a table with a row for each step."""


class TimedLibrary:
    """A shared library with `run_steps`. `sources` and `step_source` are compiled for this processor."""

    def __init__(self, directory: Path, step_source: str, sources: list[Any], solution_size: int) -> None:
        (directory / "timing.c").write_text(_APPEND + step_source + _TIMING_LOOP)
        flags = "-O3", "-march=native", "-flto", "-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-Bsymbolic"
        command = ["cc", *flags, "-I.", "timing.c", *sources, "-o", "timing.so", "-lm"]
        subprocess.run(command, cwd=directory, check=True)
        self._library, self._solution_size = ctypes.CDLL(str(directory / "timing.so")), solution_size

    def run_steps(self, rows: np.ndarray, kept_count: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the seconds of each step, the first `kept_count` solutions, and the number of failed steps."""
        rows, seconds = np.ascontiguousarray(rows), np.empty(len(rows))
        solutions = np.empty((kept_count, self._solution_size))
        arguments = *rows.shape, rows.ctypes.data, seconds.ctypes.data, kept_count, solutions.ctypes.data
        return seconds, solutions, self._library.run_steps(*map(ctypes.c_long, arguments))


class ExportedFlexQP:
    def __init__(self, qp: StackedQP, updates: Updates, directory: Path, settings: dict[str, Any]) -> None:
        flexqp.export(qp.problem, directory, **settings)
        self.n, self.rows = qp.n, np.hstack(list(updates.values()))
        offsets = np.cumsum([0, *(table.shape[1] for table in updates.values())])
        fields = ", ".join(f".{name} = row + {offset}" for name, offset in zip(updates, offsets, strict=False))
        self.library = TimedLibrary(directory, _FLEXQP_STEP % fields, ["solver.o"], qp.n + qp.l.size)
        self.object_size = (directory / "solver.o").stat().st_size
        self.workspace_size = int(re.findall(r"WORKSPACE_SIZE (\d+)", (directory / "solver.h").read_text())[0])

    def get_solution(self, values: np.ndarray) -> Solution:
        return Solution(values[: self.n], values[self.n :])


class GeneratedOSQP:
    """The code has the rho that a solve of the first problem adapted. With "matrices", it keeps adapting rho."""

    def __init__(
        self, problems: list[StackedQP], names: list[str], directory: Path, options: Options, mode: str, **settings: Any
    ) -> None:
        self._peer = peer = OSQP(problems[0], options, **settings)
        peer.settings["max_iter"] = _MAX_OSQP_ITERATIONS
        peer.solve()
        peer.solver.codegen(str(directory), mode, extension_name=None, force_rewrite=True)
        table = np.clip([np.r_[qp.q, qp.l[peer.rows], qp.u[peer.rows]] for qp in problems], -1e30, 1e30)
        cost, bounds = "row" if "q" in names else "none", "none, none" if names == ["q"] else "row + N, row + N + M"
        n, m, self.rows = problems[0].n, peer.rows.size, table[1:]
        step_source = _OSQP_STEP % (n, m, ", ".join(map(repr, table[0].tolist())), f"{cost}, {bounds}")
        sources = ["-Iinc/public", "-Iinc/private", "workspace.c", *sorted(directory.glob("src/*.c"))]
        self.library = TimedLibrary(directory, step_source, sources, n + m)

    def get_solution(self, values: np.ndarray) -> Solution:
        n = self._peer.qp.n
        return self._peer.get_solution(Solution(values[:n], values[n:]))
