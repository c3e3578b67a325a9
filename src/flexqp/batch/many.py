"""`solve_many`: solves a stream of problems of any shapes, in chunks on an executor."""

import collections
import contextlib
import numbers
import os
import sys
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any

from flexqp.batch.cancellation import CancellationToken
from flexqp.batch.threads import count_usable_cores
from flexqp.data import standard_form
from flexqp.formats import read
from flexqp.policy.weights import Policy
from flexqp.problem import Problem
from flexqp.qp.configuration import NAMED_POLICIES, get_configuration
from flexqp.qp.solver import Solver
from flexqp.result import Result

Source = Problem | str | os.PathLike[str]

_MAX_CHUNK_LENGTH = 256
_MAX_CHUNK_ENTRIES = 500_000  # Tenths of a second of work, which amortises a scheduler's milliseconds per task.
_BYTES_PER_ENTRY = 8


class _Chunk:
    """One task. It takes no arguments, because Dask would search them for the keys of other tasks."""

    def __init__(self, sources: list[Source], settings: dict[str, Any], cancellation: CancellationToken) -> None:
        self.sources, self.settings, self.cancellation, self._token = sources, settings, cancellation, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        """A unique token stops Dask from hashing the data, and from treating a retry as the original task."""
        return self._token

    def __call__(self) -> list[Result]:
        return [self._solve_source(source) for source in self.sources if not self.cancellation.is_cancelled]

    def _solve_source(self, source: Source) -> Result:
        try:
            problem = source if isinstance(source, Problem) else read(source)
            return self.cancellation.run_solver(Solver(problem, **self.settings))
        except (ValueError, OSError, MemoryError) as error:
            return _create_error_result(source, str(error) or "Out of memory.")


def _create_error_result(source: Source, message: str) -> Result:
    if isinstance(source, Problem):
        return Result.from_invalid_input(message, source.sizes, source.lb, source.ub, source.names)
    return Result.from_invalid_input(message)


def _estimate_entry_count(source: Any, index: int) -> int:
    if isinstance(source, Problem):
        return sum(source.sizes) + sum(
            standard_form.get_csr_arrays(source.standard_form, part)[2].size for part in (True, False)
        )
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Problem {index} is a {type(source).__name__}, but must be a flexqp.Problem or a path.")
    try:
        return os.path.getsize(source) // _BYTES_PER_ENTRY
    except OSError:  # The file may exist only on the workers.
        return _MAX_CHUNK_ENTRIES


def _split_into_chunks(problems: Iterable[Source], max_length: int) -> Iterator[list[Source]]:
    chunk: list[Source] = []
    entry_count = 0
    try:
        for index, source in enumerate(problems):
            entry_count += _estimate_entry_count(source, index)
            chunk.append(source)
            if len(chunk) >= max_length or entry_count >= _MAX_CHUNK_ENTRIES:
                yield chunk
                chunk, entry_count = [], 0
    except Exception:
        yield chunk  # The problems before an exception in the stream are still solved.
        raise
    yield chunk


def _count_workers(executor: Any) -> int:
    """Executors have no public API for this. A cluster can grow, so the count is not cached."""
    if (client := getattr(executor, "_client", None)) is not None:
        return max(sum(client.nthreads().values()), 1)
    return getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None) or count_usable_cores()


def _collect_results(executor: Executor, chunk: _Chunk, future: Future[list[Result]]) -> list[Result]:
    """Return the results of `chunk`. If its task failed, retry each problem once in a task of its own."""
    if (error := future.exception()) is None:
        return future.result()
    if isinstance(error, BrokenExecutor):
        raise error
    results = []
    for source in chunk.sources:  # Sequentially, so that a crash of the worker affects only one problem.
        retry = executor.submit(_Chunk([source], chunk.settings, chunk.cancellation))
        if (error := retry.exception()) is None or isinstance(error, BrokenExecutor):
            results += retry.result()
        else:
            results.append(_create_error_result(source, f"Its task failed twice, with {type(error).__name__}: {error}"))
    return results


def _run_in_order(executor: Executor, chunks: Iterator[_Chunk], max_pending: int | None) -> Generator[list[Result]]:
    pending: collections.deque[tuple[_Chunk, Future[list[Result]]]] = collections.deque()
    deferred_error = None
    try:
        while True:
            try:
                for _ in range((max_pending or 2 * _count_workers(executor)) - len(pending)):
                    if deferred_error is None and (chunk := next(chunks, None)) is not None:
                        pending.append((chunk, executor.submit(chunk)))
            except Exception as error:  # Deferred until the preceding results have been yielded.
                deferred_error = error
            if not pending:
                break
            yield _collect_results(executor, *pending.popleft())
    finally:
        for _, future in pending:
            future.cancel()
    if deferred_error is not None:
        raise deferred_error


@contextlib.contextmanager
def _open_progress_bar(is_enabled: bool | None, total: int | None) -> Iterator[Callable[[int], None]]:
    if is_enabled is None:
        is_enabled = "ipykernel" in sys.modules or sys.stderr is not None and sys.stderr.isatty()
    if not is_enabled:
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    columns = "Solving", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    # Rich prints redirected output on its own console, which would send a piped stdout to stderr.
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


def solve_many(
    problems: Iterable[Source],
    executor: Any = None,
    *,
    chunk_size: int | None = None,
    max_pending: int | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Generator[Result]:
    """Yield the result of each problem or problem file, in order. Files are read by the workers.

    `executor` is a `concurrent.futures.Executor` or a Dask client, and by default a thread for each core. A task has at
    most `chunk_size` problems, and at most `max_pending` tasks are pending: by default two for each worker. A problem
    that cannot be read or solved has the status `numerical_error`, and the message in `error`. `progress` shows a
    progress bar, by default in a terminal or a notebook. An invalid argument raises `TypeError` or `ValueError`.
    """
    if isinstance(problems, Problem | str | os.PathLike):
        raise TypeError("problems must be a list or another iterable of problems or paths, not a single one.")
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
    for name, value in (("chunk_size", chunk_size), ("max_pending", max_pending)):
        if value is not None and not (isinstance(value, numbers.Integral) and value >= 1):
            raise ValueError(f"{name} must be a positive integer or None, got {value!r}.")
    policy = get_configuration(settings).settings.policy
    if not isinstance(policy, Policy) and policy not in (None, *NAMED_POLICIES):
        settings["policy"] = Policy.load(policy)  # Other machines may not have the file.
    total, sources = len(problems) if isinstance(problems, Sized) else None, iter(problems)

    def generate_results() -> Generator[Result]:
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(count_usable_cores())) if executor is None else executor
            stack.callback((cancellation := CancellationToken()).cancel_solves)  # Runs before the pool is joined.
            advance = stack.enter_context(_open_progress_bar(progress, total))
            balanced_length = _MAX_CHUNK_LENGTH if total is None else -(-total // (4 * _count_workers(pool)))
            source_lists = _split_into_chunks(sources, chunk_size or min(balanced_length, _MAX_CHUNK_LENGTH))
            chunks = (_Chunk(chunk_sources, settings, cancellation) for chunk_sources in source_lists if chunk_sources)
            for chunk_results in stack.enter_context(contextlib.closing(_run_in_order(pool, chunks, max_pending))):
                advance(len(chunk_results))
                yield from chunk_results

    return generate_results()
