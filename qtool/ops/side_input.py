"""Files that a command reads beside its checkpoints, such as a text or statistics."""

import stat
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName, path_text
from qtool.errors import QtoolError
from qtool.ops.run import Run
from qtool.storage.datafile import DataFile


def open_file(run: Run, path: PathName, option: str) -> DataFile:
    """The run guards it as it does a source: never overwritten, checked for change, and closed."""
    name = path_text(path, f"file for {option}")
    if not stat.S_ISREG(Path(name).stat().st_mode):
        raise QtoolError("usage", f"{option} takes a file", name)
    file = DataFile(Path(name))
    run.sources.append(Checkpoint(file.label, {}, opened=[file]))
    return file
