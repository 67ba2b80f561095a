"""All that one command has opened for reading."""

import os
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.opening import open_checkpoint, takes_base
from qtool.checkpoints.reading.source import PathName, Reading, path_text, split_source
from qtool.errors import QtoolError, listing
from qtool.notes import Notes
from qtool.schemes.settings import Rules
from qtool.storage.datafile import DataFile, verify_all

#: A path, or a checkpoint that the Python API made of tensors in memory.
Source = PathName | Checkpoint


class Sources:
    """Opens sources and keeps them, so that none is overwritten, changed unseen or left open."""

    def __init__(self, notes: Notes, *, for_cluster: bool = False) -> None:
        self.checkpoints: list[Checkpoint] = []
        self._notes = notes
        self._for_cluster = for_cluster
        self._read_stdin = False
        self._base: PathName | None = None
        self._borrowed: list[Checkpoint] = []  # open already, and not ours to close

    def close(self) -> None:
        for checkpoint in self.checkpoints:
            checkpoint.close()

    def use_base(self, base: PathName | None, *sources: Source) -> None:
        """`--base`, for those of the command's `sources` that are adapters. One must be."""
        if base is None:
            return
        self._base = path_text(base, "base")
        paths = [source for source in sources if isinstance(source, str | os.PathLike)]
        if not any(map(takes_base, paths)):
            message = "--base is for a source that is an adapter: a folder with adapter_config.json"
            raise QtoolError("usage", f"{message} and adapter_model.safetensors")

    def survey(
        self,
        source: Source,
        params: Rules | None = None,
        *,
        tolerant: bool = False,
        reads_values: bool = True,
    ) -> Checkpoint:
        """Open a source whatever its problems, as `inspect` and `check` do."""
        rules = Rules({}, "--params") if params is None else params
        if self._for_cluster and _is_private(source):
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
        reading = Reading(rules, tolerant, reads_values)
        self.checkpoints.append(open_checkpoint(source, reading, self._base))
        self._refuse_own_output(self.checkpoints[-1])
        return self.checkpoints[-1]

    def _refuse_own_output(self, new: Checkpoint) -> None:
        """A file must not pass a test against its own folder by being mistaken for its model."""
        for earlier in self.checkpoints[:-1]:
            for folder, file in ((earlier, new), (new, earlier)):
                if folder.rivals and not file.is_folder and _same_files(folder, file):
                    others = listing(path.name for path in folder.rivals)
                    message = f"{file.label} is what this folder is read as, though it also holds"
                    message += f" {others}; name the model's file"
                    raise QtoolError("ambiguous", message, folder.label)

    def open(
        self, source: Source, params: Rules | None = None, *, needs_base: bool = True
    ) -> Checkpoint:
        """Open a source in order to read values. Tensors may still have problems of their own.

        Unless it `needs_base`, an adapter that has none gives its own tensors.
        """
        checkpoint = self.survey(source, params)
        if checkpoint.lacks_base and needs_base:
            raise checkpoint.lacks_base
        self._notes.enforce(checkpoint.faults, checkpoint.label)
        if checkpoint.problems:
            raise checkpoint.problems[0]
        # To a command that reads values, weights that are compiled away are a loss.
        self._notes.relay(
            f._replace(severity="warning") if f.code == "compiled" else f
            for f in checkpoint.findings
        )
        return checkpoint

    def keep(self, file: DataFile) -> None:
        """Guard a file that is no checkpoint, such as a text, as the sources are guarded."""
        self.checkpoints.append(Checkpoint(file.label, {}, opened=[file]))

    def landmarks(self) -> dict[Path, str]:
        """One local file of each source, by which to test that a cluster's workers see it."""
        first_files = {each.opened[0].path: each.label for each in self.checkpoints if each.opened}
        return {
            path.absolute(): f"the source {label}"
            for path, label in first_files.items()
            if isinstance(path, Path)
        }

    @property
    def inputs(self) -> list[Checkpoint]:
        """Every checkpoint that the command reads, the ones in memory too."""
        return [*self.checkpoints, *self._borrowed]

    @property
    def files(self) -> list[DataFile]:
        """Every file that the command reads."""
        return [file for source in self.inputs for file in source.opened]

    def verify(self) -> None:
        """Refuse to vouch for output if a source has changed since it was opened."""
        verify_all(self.files)

    @property
    def reads_memory(self) -> bool:
        """Whether any source is the caller's own, which may change with no trace."""
        return bool(self._borrowed)


def _same_files(folder: Checkpoint, file: Checkpoint) -> bool:
    own = {str(contents.file.path.resolve()) for contents in folder.files}
    return any(str(contents.file.path.resolve()) in own for contents in file.files)


def _is_private(source: Source) -> bool:
    if isinstance(source, Checkpoint):
        return True
    path = split_source(source)[0]
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return path == "-" or is_special or path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/"))
