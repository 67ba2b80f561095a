"""Where every source enters: it is a pipeline, an adapter, or one model's weights."""

from dataclasses import replace
from functools import partial

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading import listing
from qtool.checkpoints.reading.pipelines import open_pipeline, pipeline_folder
from qtool.checkpoints.reading.source import PathName, Reading, only, open_weights, split_source
from qtool.errors import Finding, QtoolError
from qtool.storage.location import Location, shown
from qtool.storage.opening import locate


def open_checkpoint(source: PathName, reading: Reading, base: PathName | None = None) -> Checkpoint:
    """Read the headers of what the user typed as SRC. `base` serves if that is an adapter."""
    given, name = split_source(source)
    path, label = locate(given), shown(given)
    if label != "-" and (folder := pipeline_folder(path)):
        return open_pipeline(folder, label, name, reading)
    if label != "-" and (folder := _adapter_folder(path, has_base=base is not None)):
        checkpoint = _open_adapter(folder, label, reading, base)
        try:
            return checkpoint if name is None else only(checkpoint, name)
        except QtoolError:
            checkpoint.close()
            raise
    checkpoint = open_weights(path, label, reading, name)
    if checkpoint.is_folder and path.is_dir() and (path / listing.ADAPTER_CONFIG).is_file():
        message = (
            f"{label} has {listing.ADAPTER_CONFIG} but no {listing.ADAPTER_FILES[0]}, so no "
            "adapter is merged; download that file, or delete the config if it is left over"
        )
        checkpoint.faults.append(Finding("tensors", "error", message))
    return checkpoint


def takes_base(source: PathName) -> bool:
    """Whether a source is an adapter, so that `--base` applies to it."""
    given = split_source(source)[0]
    return given != "-" and _adapter_folder(locate(given), has_base=True) is not None


def _adapter_folder(path: Location, has_base: bool) -> Location | None:
    """Without a base, the adapter's own file is just a file of tensors."""
    if path.name == listing.ADAPTER_CONFIG or (has_base and path.name in listing.ADAPTER_FILES):
        path = path.parent
    is_adapter = path.is_dir() and (path / listing.ADAPTER_CONFIG).is_file()
    return path if is_adapter and listing.adapter_file(path) else None


def _open_adapter(
    folder: Location, label: str, reading: Reading, base: PathName | None
) -> Checkpoint:
    from qtool.checkpoints.adapters.opening import open_adapter

    if base is not None and locate(split_source(base)[0]).resolve() != folder.resolve():
        return open_adapter(folder, label, reading, partial(open_checkpoint, base, reading))
    if not listing.has_model_beside_adapter(folder):
        return open_adapter(folder, label, reading, None)
    merged = open_adapter(folder, label, reading, partial(open_weights, folder, label, reading))
    weights = merged.index or next((contents.file.path for contents in merged.files), folder)
    message = f"the adapter is merged into the weights beside it; for those alone, name {weights}"
    return replace(merged, findings=[*merged.findings, Finding("adapter", "note", message)])
