"""Which of a model's other files go with its weights into an output folder."""

import os
from fnmatch import fnmatch
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.dense_layers import dense_files
from qtool.checkpoints.reading.listing import ADAPTER_CONFIG, ADAPTER_FILES, INDEX_SUFFIX
from qtool.storage.location import Location, relative, walk

WEIGHT_SUFFIXES = (
    *(".safetensors", ".npz", ".npy", ".raw", ".dat", ".gguf", ".onnx", ".tflite", INDEX_SUFFIX),
    *(".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".msgpack", ".ot", ".pb", ".nemo", ".mlmodel"),
    *(".onnx_data", ".onnx.data", ".partial", ".keras", ".ggml", ".engine", ".distcp"),
)
_WEIGHTS_WITHIN = (".safetensors.", ".gguf.", ".ckpt.", ".bin.index.")
#: A lone file may lie among anything at all, so only these are taken to belong to it.
_MODEL_FILES = (
    *("*token*", "vocab*", "merges.txt", "*.model", "*.jinja", "*template*", "*.py"),
    *("config.json", "*_config.json", "*_qmap.json"),
)


def side_files(
    source: Checkpoint, outdated: set[str], destination: Location
) -> tuple[dict[str, Location | bytes], list[str]]:
    """What else the model needs, by relative name, and what is left behind that might be missed.

    Hidden files and other weights are never copied. An embedder's dense layers are, as they are.
    """
    folder = source.folder
    replaced = source.merged_files.replacements if source.merged_files else {}
    copies: dict[str, Location | bytes] = {
        name: file for name, file in replaced.items() if file is not None and name not in outdated
    }
    if folder is None or not (source.is_folder or source.config):
        return copies, []
    known = {source.index, *(file.path for file in source.opened)}
    if not _is_adapter(source):  # with its config in the output, loaders would look for one
        outdated = outdated | {ADAPTER_CONFIG}
    target = _real(destination)
    others = []
    dense_layers = {path for _, path in dense_files(source)}

    def is_other_weights(path: Location) -> bool:
        return _is_weights(path.name) and path not in known and path not in dense_layers

    for here, folders, names in walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if source.is_folder
            and not name.startswith((".", "__"))
            and _real(here / name) != target
        )
        paths = [here / name for name in sorted(names) if not name.startswith(".")]
        if (
            here != folder
            and not dense_layers.intersection(paths)
            and any(map(is_other_weights, paths))
        ):
            # Another export of the model, whose own side files are no use here.
            others.append(f"{relative(here, folder)}/")
            folders.clear()
            continue
        paths += [here / name for name in folders if (here / name).is_symlink()]
        for path in paths:
            name = relative(path, folder)
            wanted = source.is_folder or any(fnmatch(path.name, glob) for glob in _MODEL_FILES)
            if not wanted or path in known or name in outdated or name in replaced:
                continue
            if is_other_weights(path) or not path.is_file():
                others.append(name)
            else:
                copies[name] = path
    return copies, others


def _is_adapter(source: Checkpoint) -> bool:
    return any(contents.file.path.name in ADAPTER_FILES for contents in source.files)


def _real(path: Location) -> str:
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def _is_weights(name: str) -> bool:
    """Also by what comes before the last suffix, as in `model.safetensors.bak`."""
    name = name.lower()
    return name.endswith(WEIGHT_SUFFIXES) or any(part in name for part in _WEIGHTS_WITHIN)
