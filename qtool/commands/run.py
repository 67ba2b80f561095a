"""What every command does around its own work: opening, selecting, running, reporting."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from qtool.arrays.pipeline import Advance, Execute, Job, Task, backend, run_tasks, thread_count
from qtool.arrays.prefetch import prefetch
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.like import resolve_like
from qtool.checkpoints.reading.pipelines import models_of, open_model
from qtool.checkpoints.reading.source import PathName, split_source
from qtool.errors import Finding, QtoolError, Severity, from_os_error
from qtool.layouts import LAYOUT_FILES, MODEL_CONFIGS
from qtool.results.records import Record, Result, Rows, records
from qtool.schemes.settings import SOURCE_KEYS, JsonSource, Rules, Settings, load_json, matching
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile, identity, verify_all
from qtool.version import VERSION

if TYPE_CHECKING:
    from qtool.cluster.client import Workers

#: A Dask scheduler's address or file, a Dask `Client`, or a `concurrent.futures.Executor`.
Cluster = Any
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
#: What one job on a cluster is given at most: enough to outweigh sending it.
_BATCH_BYTES, _BATCH_ITEMS = 256 << 20, 500

#: A path, or a checkpoint that the Python API made of tensors in memory.
Source = PathName | Checkpoint
Globs = str | Iterable[str]


def no_progress(total: int, in_bytes: bool = True) -> AbstractContextManager[Advance]:
    return nullcontext()


#: Given the bytes that a job will move, shows its progress. Only the command line sets this.
progress: ContextVar[Callable[..., AbstractContextManager[Advance]]] = ContextVar(
    "progress", default=no_progress
)


class Run:
    """One command in progress. Leaving it closes the sources and translates system errors."""

    def __init__(self, threads: int | None = None, cluster: Cluster = None) -> None:
        backend()
        self.threads = thread_count(threads)
        self.cluster = cluster
        self._threads_each = threads or 1  # a worker runs as many jobs as it has threads
        self._workers: Workers | None = None
        self._held = ExitStack()
        self.notes: list[Finding] = []
        self.sources: list[Checkpoint] = []
        self._by_path: dict[str, Checkpoint] = {}
        self._read_stdin = False
        self._borrowed: list[Checkpoint] = []  # open already, and not ours to close
        self._options: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for checkpoint in self.sources:
            checkpoint.close()
        self._held.close()
        if isinstance(error, OSError):
            raise from_os_error(error) from error
        if isinstance(error, MemoryError):
            raise QtoolError("memory", "out of memory; try --threads 1") from error

    def params(self, source: JsonSource | Rules | None, option: str = "--params") -> Rules:
        return source if isinstance(source, Rules) else self.rules(source, option, SOURCE_KEYS)

    def rules(self, source: JsonSource | None, option: str, keys: tuple[str, ...]) -> Rules:
        document = load_json(source, option)
        self.remember(option, document)
        entries = Rules.parse(document, option, keys).entries
        return Rules({glob: self._resolved(entry, keys) for glob, entry in entries.items()}, option)

    def settings(self, options: Mapping[str, Any], keys: tuple[str, ...]) -> Settings:
        self.remember(options)
        return self._resolved(Settings.parse(options, keys), keys)

    def _resolved(self, settings: Settings, keys: tuple[str, ...]) -> Settings:
        return resolve_like(settings, self._open_once, of_source="shape" in keys)

    def _open_once(self, path: str) -> Checkpoint:
        if path not in self._by_path:
            self._by_path[path] = self.survey(path)
        return self._by_path[path]

    def survey(
        self,
        source: Source,
        params: JsonSource | Rules | None = None,
        *,
        tolerant: bool = False,
        reads_values: bool = True,
    ) -> Checkpoint:
        """Open a source whatever its problems, as `inspect` and `check` do."""
        rules = self.params(params)
        if self.cluster is not None and _is_private(source):
            advice = "save it as a file that they all see, or leave out --cluster"
            raise QtoolError("usage", f"workers cannot read a pipe or this memory; {advice}")
        if isinstance(source, Checkpoint):
            if rules.entries:
                advice = "for tensors in memory, make a QTensor or pass `params` to qtool.load"
                raise QtoolError("usage", f"{rules.option} describes files; {advice}")
            self._borrowed.append(source)
            return source
        if split_source(source)[0] == "-":
            if self._read_stdin:
                raise QtoolError("usage", "only one source can be standard input")
            self._read_stdin = True
        self.sources.append(open_model(source, rules, tolerant, reads_values))
        self.remember(split_source(source)[1])
        return self.sources[-1]

    def open(self, source: Source, params: JsonSource | Rules | None = None) -> Checkpoint:
        """Open a source in order to read values. Tensors may still have problems of their own."""
        checkpoint = self.survey(source, params)
        if checkpoint.problems:
            raise checkpoint.problems[0]
        # To a command that reads values, weights that are compiled away are a loss.
        self.relay(
            f._replace(severity="warning") if f.code == "compiled" else f
            for f in checkpoint.findings
        )
        return checkpoint

    def note(self, code: str, severity: Severity, message: str) -> None:
        self.notes.append(Finding(code, severity, message))

    def relay(self, findings: Iterable[Finding]) -> None:
        """Pass on what opening found. It did not stop this command, so it is at most a warning."""
        for code, severity, message in findings:
            self.note(code, "note" if severity == "note" else "warning", message)

    @contextmanager
    def executing(self, total: int) -> Iterator[Execute]:
        """A function that runs tasks, under one progress bar of `total` bytes."""
        with progress.get()(total) as advance:
            yield lambda tasks: run_tasks(tasks, self.threads, advance)

    def execute(self, tasks: Iterable[Task], total: int = 0) -> None:
        """Run tasks whose `nbytes` add up to `total`."""
        with self.executing(total) as execute:
            execute(tasks)
        self.verify_sources()

    def perform(
        self, jobs: list[Job], place: object = None
    ) -> Generator[tuple[int, Any], None, None]:
        """Each job's position and result, here or from the cluster, under one progress bar.

        `place` is where they write.
        """
        total = sum(job.nbytes for job in jobs)
        if self.cluster is None or not jobs:
            with self.executing(total) as execute:
                yield from enumerate(job.function(execute) for job in jobs)
            return
        from qtool.cluster.client import connect

        self._workers = self._workers or self._held.enter_context(connect(self.cluster))
        seen = {s.opened[0].path: f"the source {s.label}" for s in self.sources if s.opened}
        named = [*seen.items(), (place, "the destination")]
        landmarks = {path.absolute(): what for path, what in named if isinstance(path, Path)}
        with progress.get()(total) as advance:
            yield from self._workers.run(
                jobs, landmarks, self._threads_each, advance or (lambda nbytes: None)
            )

    def spread(
        self,
        function: Callable[[Sequence[Item], Execute], Iterable[Outcome]],
        items: Sequence[Item],
        nbytes: Callable[[Item], int],
    ) -> list[Outcome]:
        """`function(items, execute)`, which gives one small outcome for each item.

        A cluster gets the items in batches, so they and the function must pickle.
        """
        batches = [items] if self.cluster is None else _batches(items, nbytes)
        jobs = [
            Job(partial(_listed, function, batch), sum(map(nbytes, batch))) for batch in batches
        ]
        with closing(self.perform(jobs)) as results:
            outcomes = dict(results)
        self.verify_sources()
        return [outcome for position in sorted(outcomes) for outcome in outcomes[position]]

    @property
    def files(self) -> list[DataFile]:
        """Every file that the command reads."""
        return [file for source in (*self.sources, *self._borrowed) for file in source.opened]

    def verify_sources(self) -> None:
        """Refuse to vouch for output if a source has changed since it was opened."""
        verify_all(self.files)

    def remember(self, *options: Any) -> None:
        """Note options on which the written bytes depend."""
        self._options.append(options)

    def fingerprint(self, headers: Iterable[bytes | bytearray]) -> str:
        """Equal for two runs only if they write the same bytes. Tensors in memory never match."""
        import hashlib

        def plain(value: Any) -> Any:
            return value.tolist() if hasattr(value, "tolist") else repr(value)

        states = [identity(file.path, file.stat) for file in self.files]
        folders = [
            source.folder
            for each in self.sources
            for source in models_of(each).values()
            if source.folder
        ]
        names = ("config.json", *sorted(LAYOUT_FILES | MODEL_CONFIGS))
        paths = [folder / name for folder in folders for name in names]
        states += [identity(path) for path in paths if path.is_file()]
        unique = os.urandom(16).hex() if self._borrowed else ""
        digest = hashlib.sha256(
            json.dumps([VERSION, unique, states, self._options], default=plain).encode()
        )
        for header in headers:
            digest.update(header)
        return digest.hexdigest()

    def result(
        self, summary: Mapping[str, Any], tensors: Iterable[Record], ok: bool = True, **more: Any
    ) -> Result:
        notes = records(dict.fromkeys(self.notes))
        return Result(ok=ok, summary=Record(summary), **more, notes=notes, tensors=Rows(tensors))


def _is_private(source: Source) -> bool:
    if isinstance(source, Checkpoint):
        return True
    path = split_source(source)[0]
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return path == "-" or is_special or path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/"))


def _batches(items: Sequence[Item], nbytes: Callable[[Item], int]) -> list[Sequence[Item]]:
    batches, start, size = [], 0, 0
    limit = min(_BATCH_BYTES, sum(map(nbytes, items)) // 16)
    for stop, item in enumerate(items, 1):
        size += nbytes(item)
        if size > limit or stop - start == _BATCH_ITEMS or stop == len(items):
            batches.append(items[start:stop])
            start, size = stop, 0
    return batches


def _listed(function: Callable[..., Iterable[Any]], items: Any, execute: Execute) -> list[Any]:
    prefetch(items)
    return list(function(items, execute))


def selector(names: Iterable[str], include: Globs, exclude: Globs) -> Callable[..., bool]:
    """A test of whether `--include` and `--exclude` leave a tensor, given any of its `names`."""
    known = dict.fromkeys(names) if include or exclude else {}

    def matched(globs: Globs, option: str) -> set[str]:
        globs = [globs] if isinstance(globs, str) else globs or ()
        return {name for glob in globs for name in matching(glob, known, option)}

    included, excluded = matched(include, "--include"), matched(exclude, "--exclude")
    return lambda *own: not (included and included.isdisjoint(own)) and excluded.isdisjoint(own)


def select(names: Iterable[str], include: Globs = (), exclude: Globs = ()) -> list[str]:
    """The names, in order, that `--include` and `--exclude` leave."""
    names = list(names)
    return list(filter(selector(names, include, exclude), names))


def require_readable(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.problem:
            raise tensor.problem
