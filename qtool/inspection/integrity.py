"""Damage that only a file's own checksums, or the library that will load it, can show."""

from collections.abc import Iterator
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, QtoolError, located

#: The library takes a kilobyte for each array, so a file with more would pass the bound on memory.
_MOST_ARRAYS = 50_000


def refused_by_safetensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Have the real library open each local safetensors file. It reads only the header."""
    for contents in checkpoint.files:
        path = contents.file.path
        is_local = isinstance(path, Path) and contents.file.label == str(path)  # and not a pipe
        if contents.container != "safetensors" or not is_local:
            continue
        if len(contents.arrays) > _MOST_ARRAYS:
            continue
        import safetensors

        try:
            with safetensors.safe_open(path, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            message = f"{path}: the safetensors library, which loaders use, refuses it: {error}"
            yield Finding("damaged", "error", message)


def damaged_members(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Check the CRC of each member of an archive that reading its tensors did not cover."""
    for contents in checkpoint.files:
        for member in contents.members:
            try:
                member.verify()
            except QtoolError as error:
                if error.code not in ("damaged", "truncated"):
                    raise
                yield Finding(error.code, "error", located(error, contents.file.label).message)
