"""What every command does around its own work: opening, selecting, running, reporting."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

from qtool.arrays.pipeline import Advance, Execute, Task, backend, run_tasks, thread_count
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.like import resolve_like
from qtool.checkpoints.reading.pipelines import models_of, open_model
from qtool.checkpoints.reading.source import PathName, split_source
from qtool.errors import Finding, QtoolError, Severity, from_os_error
from qtool.layouts import LAYOUT_FILES
from qtool.ops.result import Record, Result, records
from qtool.schemes.settings import SOURCE_KEYS, JsonSource, Rules, Settings, load_json, matching
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile
from qtool.version import VERSION

#: A path, or a checkpoint that the Python API made of tensors in memory.
Source = PathName | Checkpoint
Globs = str | Iterable[str]


def no_progress(total: int) -> AbstractContextManager[Advance]:
    return nullcontext()


#: Given the bytes that a job will move, shows its progress. Only the command line sets this.
progress: ContextVar[Callable[[int], AbstractContextManager[Advance]]] = ContextVar(
    "progress", default=no_progress
)


class Run:
    """One command in progress. Leaving it closes the sources and translates system errors."""

    def __init__(self, threads: int | None = None) -> None:
        backend()
        self.threads = thread_count(threads)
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
        return Rules({glob: self._resolved(entry) for glob, entry in entries.items()}, option)

    def settings(self, options: Mapping[str, Any], keys: tuple[str, ...]) -> Settings:
        self.remember(options)
        return self._resolved(Settings.parse(options, keys))

    def _resolved(self, settings: Settings) -> Settings:
        return resolve_like(settings, self._open_once)

    def _open_once(self, path: str) -> Checkpoint:
        if path not in self._by_path:
            self._by_path[path] = self.survey(path)
        return self._by_path[path]

    def survey(
        self, source: Source, params: JsonSource | Rules | None = None, *, tolerant: bool = False
    ) -> Checkpoint:
        """Open a source whatever its problems, as `inspect` and `check` do."""
        rules = self.params(params)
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
        self.sources.append(open_model(source, rules, tolerant))
        return self.sources[-1]

    def open(self, source: Source, params: JsonSource | Rules | None = None) -> Checkpoint:
        """Open a source in order to read values. Tensors may still have problems of their own."""
        checkpoint = self.survey(source, params)
        if checkpoint.problems:
            raise checkpoint.problems[0]
        self.relay(checkpoint.findings)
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

    @property
    def files(self) -> list[DataFile]:
        """Every file that the command reads."""
        return [file for source in (*self.sources, *self._borrowed) for file in source.opened]

    def verify_sources(self) -> None:
        """Refuse to vouch for output if a source has changed since it was opened."""
        for file in self.files:
            file.verify()

    def remember(self, *options: Any) -> None:
        """Note options on which the written bytes depend."""
        self._options.append(options)

    def fingerprint(self, headers: Iterable[bytes | bytearray]) -> str:
        """Equal for two runs only if they write the same bytes. Tensors in memory never match."""
        import hashlib

        def plain(value: Any) -> Any:
            return value.tolist() if hasattr(value, "tolist") else repr(value)

        paths, beside = [file.path for file in self.files], sorted(LAYOUT_FILES)
        folders = [
            source.folder
            for each in self.sources
            for source in models_of(each).values()
            if source.folder
        ]
        paths += [folder / name for folder in folders for name in ("config.json", *beside)]
        states = [
            (str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()
        ]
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
        return Result(ok=ok, summary=Record(summary), **more, notes=notes, tensors=[*tensors])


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
