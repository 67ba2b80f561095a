"""Finding out that an output will not fit, before the long work of planning it."""

from pathlib import Path

from qtool.checkpoints.writing.destination import Destination
from qtool.storage.atomic import require_room, written_path
from qtool.storage.file_set import FileSet
from qtool.storage.staging import Staging


def require_room_for(destination: Destination, nbytes: int) -> None:
    """What an interrupted run has left counts as free. Pipes and object stores have no limit."""
    if destination.kind == "stream" or not isinstance(path := destination.path, Path):
        return
    if destination.kind == "file":
        require_room(written_path(path), nbytes, destination.label)
    else:
        staging = Staging if destination.kind == "folder" else FileSet
        staging(path, fingerprint="").require_room(nbytes)
