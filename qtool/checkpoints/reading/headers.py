"""Reading the headers of a checkpoint's files."""

from collections.abc import Callable, Iterator

from qtool import formats
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.purposes import Purpose, purpose_of
from qtool.checkpoints.reading.index import is_part
from qtool.checkpoints.reading.listing import Listing
from qtool.errors import Finding, QtoolError, listing, natural_key
from qtool.formats import dump
from qtool.formats.base import Contents
from qtool.schemes.settings import Rules
from qtool.storage.datafile import DataFile
from qtool.storage.location import Location, Url
from qtool.storage.opening import open_data_file
from qtool.storage.pipes import spooled

_SIDE_BY_SIDE = 8
_MOST_NAMED = 500


def read_one(checkpoint: Checkpoint, file: DataFile, params: Rules) -> Contents:
    checkpoint.opened.append(file)
    contents = formats.read_file(file, _is_described(file.label, params))
    checkpoint.opened += contents.others
    return contents


def read_stream(checkpoint: Checkpoint, params: Rules) -> Contents:
    """A pipe. If it ends after its header, the tensors can still be listed."""
    label = "stdin" if checkpoint.label == "-" else checkpoint.label
    described = _is_described(label, params) or dump.is_dump(label)
    file = spooled(checkpoint.label, label, lambda head: described or formats.is_known(head))
    try:
        return read_one(checkpoint, file, params)
    except QtoolError as error:
        if error.code != "truncated":
            raise
        file.may_lack_data = True
        try:
            contents = formats.read_file(file, False)
        except QtoolError:
            raise error from None
    message = (
        f"the stream is truncated: it ends after the header, at {file.stat.st_size:,} of "
        f"{file.size:,} bytes, so its tensors can be listed but not read"
    )
    checkpoint.problems.append(QtoolError("truncated", message, label))
    return contents


def read_shards(checkpoint: Checkpoint, paths: list[Location], params: Rules) -> list[Contents]:
    """Those that can be read. The rest are the checkpoint's `damage`, the absent ones as one."""
    files, absent = [], []
    for path, outcome in zip(paths, _outcomes(checkpoint, paths, params), strict=True):
        if isinstance(outcome, Contents):
            files.append(outcome)
        elif outcome:
            checkpoint.damage.append(outcome)
        else:
            absent.append(path)
    if len(absent) == 1:
        why = "a link to a file that is missing" if absent[0].is_symlink() else "missing"
        message, place = f"this shard is {why}; download it", str(absent[0])
    else:
        names = listing((path.name for path in absent), _MOST_NAMED)
        message, place = f"{len(absent)} shards are missing: {names}; download them", ""
    if absent:
        checkpoint.damage.insert(0, QtoolError("missing_shard", message, place or checkpoint.label))
    return files


def read_folder(checkpoint: Checkpoint, found: Listing, params: Rules) -> list[Contents]:
    """The listed shards, and beside an index any other file that has more of the same model."""
    files = read_shards(checkpoint, found.paths, params)
    names = {name for contents in files for name in contents.arrays}.union(found.weight_map)
    aside = Checkpoint(checkpoint.label, {})
    unread = list(found.others)
    for other in read_shards(aside, found.candidates, params):
        if purpose_of(other) not in (Purpose.WEIGHTS, Purpose.ADAPTER):
            unread.remove(other.file.path)  # which nobody would take for a part of the model
        if not is_part(other, names):
            continue
        unread.remove(other.file.path)
        if found.index:
            files.append(other)
            names.update(other.arrays)
            aside.opened.remove(other.file)
            checkpoint.opened.append(other.file)
        else:
            message = f"{other.file.path.name} has other tensors than the model, and is not read"
            checkpoint.findings.append(Finding("other_weights", "warning", message))
    aside.close()
    checkpoint.rivals = found.rivals
    if unread:
        which = listing(path.name for path in unread)
        message = f"{which} in the same folder is not read as part of the model"
        checkpoint.findings.append(Finding("other_weights", "note", message))
    checkpoint.opened.sort(key=lambda file: natural_key(file.label))
    return files


def _outcomes(
    checkpoint: Checkpoint, paths: list[Location], params: Rules
) -> Iterator[Contents | QtoolError | None]:
    def attempt(path: Location) -> Contents | QtoolError | None:
        try:
            return read_one(checkpoint, open_data_file(path), params) if path.is_file() else None
        except QtoolError as error:
            if isinstance(path, Url) and error.code in ("io", "changed"):
                raise  # the other shards would each take as long to fail
            return error

    is_remote = len(paths) > 1 and isinstance(paths[0], Url)
    return _side_by_side(attempt, paths) if is_remote else map(attempt, paths)


def _side_by_side(
    attempt: Callable[[Location], Contents | QtoolError | None], paths: list[Location]
) -> Iterator[Contents | QtoolError | None]:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_SIDE_BY_SIDE)
    try:
        yield from pool.map(attempt, paths)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_described(label: str, params: Rules) -> bool:
    facts = params.get(dump.stem(label))
    return facts.type is not None and facts.shape is not None
