"""Holding a checkpoint's shards against its index, and against the files that lie beside them."""

import re

from qtool.checkpoints.purposes import Purpose, purpose_of
from qtool.checkpoints.reading.listing import Listing
from qtool.errors import Finding, QtoolError, listing
from qtool.formats.base import Contents

_GGUF_NAME = re.compile(r"blk\.\d+\.|token_embd\.")


def is_part(other: Contents, names: set[str]) -> bool:
    """Whether a file has more of the model that has these `names`, and is no second copy of it.

    A copy in another layout shares only some names, but still has the same modules.
    """
    if purpose_of(other) is not Purpose.WEIGHTS:
        return False
    if any(map(_GGUF_NAME.match, other.arrays)) and not any(map(_GGUF_NAME.match, names)):
        return False  # the same model, decoded from a GGUF file
    if names.isdisjoint(other.arrays):
        return bool(other.arrays)
    modules = {name.rpartition(".")[0] or name for name in names}
    own = {name.rpartition(".")[0] or name for name in other.arrays}
    return len(own - modules) > len(own & modules)


def settle_repeats(found: Listing, files: list[Contents]) -> list[Finding]:
    """Of a name in several shards, keep only the copy that the index points to."""
    if found.index is None:
        return []
    by_path = {contents.file.path: contents for contents in files}
    shards = {s: by_path.get(found.index.parent / s) for s in set(found.weight_map.values())}
    findings = []
    for contents in files:
        homes = ((name, shards.get(found.weight_map.get(name, ""))) for name in contents.arrays)
        stale = [n for n, home in homes if home and home is not contents and n in home.arrays]
        for name in stale:
            del contents.arrays[name]
        if stale:
            message = (
                f"{contents.file.path.name} also holds {listing(stale)}; "
                f"only the copy that {found.index.name} names is read"
            )
            findings.append(Finding("index", "warning", message))
    return findings


def audit(found: Listing, files: list[Contents]) -> tuple[list[Finding], list[QtoolError]]:
    """Where the index and the shards disagree: what does no harm, and what cannot be read."""
    if found.index is None:
        return [], []
    folder, index = found.index.parent, found.index.name
    homes = {name: contents.file.path for contents in files for name in contents.arrays}
    opened = {contents.file.path for contents in files}
    shards = {shard: folder / shard for shard in set(found.weight_map.values())}
    listed = {name: shards[shard] for name, shard in found.weight_map.items()}
    faults = [
        f"omits the stored {listing(omitted)} of '{contents.file.path.name}'"
        for contents in files
        if (omitted := [name for name in contents.arrays if name not in listed])
    ]
    if moved := [name for name, home in homes.items() if listed.get(name, home) != home]:
        faults.append(f"names the wrong shard for {listing(moved)}")
    findings = [Finding("index", "error", f"{index} {f}; qtool goes by the shards") for f in faults]
    absent = [name for name, home in listed.items() if name not in homes and home in opened]
    message = f"it lists {listing(absent)}, which no shard holds; is it from another revision?"
    return findings, [QtoolError("index", message, str(found.index))] if absent else []
