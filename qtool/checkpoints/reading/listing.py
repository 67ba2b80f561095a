"""Which files of a folder hold its tensors, and whether its index tells the truth."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from qtool.errors import Finding, QtoolError, listing
from qtool.formats import accidents, dump
from qtool.formats.base import Contents
from qtool.jsontext import Json, read_object

INDEX_SUFFIX = ".index.json"
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")
_PYTORCH = (".pt", ".pth", ".ckpt")
#: What transformers, diffusers and PEFT call a model's pickled weights.
_PYTORCH_MODEL = re.compile(r"((diffusion_)?pytorch|adapter)_model(-\d+-of-\d+)?\.bin", re.I)
#: What trainers save beside those.
_TRAINING = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(bin|pth?|pkl)",
    re.I,
)


@dataclass
class Listing:
    """The weight files of a checkpoint, in order. Some may turn out to be missing."""

    paths: list[Path]
    index: Path | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    index_metadata: Json = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def natural_key(name: str) -> list[str | int]:
    """Orders `layer2` before `layer10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def visible_files(folder: Path) -> list[Path]:
    paths = (p for p in folder.iterdir() if not p.name.startswith(".") and not p.is_dir())
    return sorted(paths, key=lambda path: natural_key(path.name))


def list_folder(folder: Path) -> Listing:
    """The tensors of a folder: an indexed model, else its safetensors, one model file, or dumps."""
    files = [path for path in visible_files(folder) if not _TRAINING.fullmatch(path.name)]
    tensor_files = _having(files, ".safetensors")
    if indexes := _indexes(files):
        usual = folder / f"model.safetensors{INDEX_SUFFIX}"
        found = list_index(usual if usual in indexes else _only(indexes, "indexes"))
        return _noting_others(found, tensor_files)
    if tensor_files:
        return _list_shards(tensor_files, "model.safetensors")
    if models := _having(files, ".gguf", ".onnx", ".tflite"):
        # Any one part of a split GGUF file leads to the others.
        return Listing([_only(_first_parts(models), "models")])
    if found_pytorch := _list_pytorch_model(folder, files):
        return found_pytorch
    if arrays := _having(files, ".npy", ".npz", *dump.SUFFIXES) or _having(files, *_PYTORCH):
        return Listing(arrays)
    if _having(files, ".pkl"):
        raise accidents.pickle_error()
    inner = sorted(p.parent.name for p in folder.glob("*/*.safetensors"))
    hint = f"; try one of its folders: {listing(dict.fromkeys(inner))}" if inner else ""
    raise QtoolError("not_found", f"this folder holds no tensor files{hint}")


def list_index(index: Path) -> Listing:
    document = read_object(index)
    weight_map, metadata = document.get("weight_map"), document.get("metadata")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise QtoolError("damaged", "it has no `weight_map` from tensors to files", str(index))
    if not weight_map:
        raise QtoolError("damaged", "its `weight_map` is empty", str(index))
    shards = set(weight_map.values())
    for shard in shards:
        # Links are followed, as hub caches need, but the index's own words must stay inside.
        windows = PureWindowsPath(shard)
        if not windows.parts or windows.anchor or ".." in windows.parts or "\0" in shard:
            raise QtoolError(
                "outside_folder",
                f"it names '{shard}', a path outside the model's folder",
                str(index),
            )
    tidy = {shard: PurePosixPath(shard).as_posix() for shard in shards}
    weight_map = {name: tidy[shard] for name, shard in weight_map.items()}
    named = {index.parent / shard for shard in shards}
    series = {_series(path) for path in named} - {None}
    unnamed = [path for path in visible_files(index.parent) if _series(path) in series]
    paths = sorted(named.union(unnamed), key=lambda path: natural_key(str(path)))
    return Listing(paths, index, weight_map, metadata if isinstance(metadata, dict) else {})


def list_around(shard: Path) -> Listing | None:
    """The checkpoint, indexed or numbered, of which a lone file is a part, if there is one."""
    indexes = sorted(shard.parent.glob(f"[!.]*{INDEX_SUFFIX}"))
    is_bin = shard.suffix == ".bin"
    for index in _having(indexes, f".bin{INDEX_SUFFIX}") if is_bin else _indexes(indexes):
        found = list_index(index)
        if shard in found.paths:
            return found
    if series := _series(shard):
        return Listing([path for path in visible_files(shard.parent) if _series(path) == series])
    return None


def audit_index(found: Listing, files: list[Contents]) -> tuple[list[Finding], list[QtoolError]]:
    """Where the index and the shards disagree: what does no harm, and what cannot be read."""
    if found.index is None:
        return [], []
    folder, index = found.index.parent, found.index.name
    homes = {name: contents.file.path for contents in files for name in contents.arrays}
    opened = {contents.file.path for contents in files}
    shards = {shard: folder / shard for shard in set(found.weight_map.values())}
    listed = {name: shards[shard] for name, shard in found.weight_map.items()}
    omitted = [name for name in homes if name not in listed]
    moved = [name for name, home in homes.items() if listed.get(name, home) != home]
    absent = [name for name, home in listed.items() if name not in homes and home in opened]
    findings = [
        Finding("index", "error", f"{index} {fault} {listing(names)}; qtool goes by the shards")
        for fault, names in (("omits the stored", omitted), ("names the wrong shard for", moved))
        if names
    ]
    message = f"it lists {listing(absent)}, which no shard holds; is it from another revision?"
    return findings, [QtoolError("index", message, str(found.index))] if absent else []


def _list_pytorch_model(folder: Path, files: list[Path]) -> Listing | None:
    """The PyTorch files that an index, AutoGPTQ's config or their usual names single out."""
    if indexes := _having(files, f".bin{INDEX_SUFFIX}"):
        usual = folder / f"pytorch_model.bin{INDEX_SUFFIX}"
        return list_index(usual if usual in indexes else _only(indexes, "indexes"))
    pickles, config = _having(files, ".bin", *_PYTORCH), folder / "quantize_config.json"
    stem = read_object(config).get("model_file_base_name") if config in files else None
    if named := [path for path in pickles if path.stem == stem]:
        return _noting_others(Listing(named[:1]), pickles)
    if usual_names := [path for path in pickles if _PYTORCH_MODEL.fullmatch(path.name)]:
        chosen = _list_shards(usual_names, "pytorch_model.bin").paths
        return _noting_others(Listing(chosen), pickles)
    return None


def _list_shards(paths: list[Path], usual: str) -> Listing:
    """With no index, the usual name or one numbered series wins over other copies."""
    series = {_series(path): path for path in paths if _series(path)}
    chosen = [path for path in paths if path.name.lower() == usual]
    if not chosen and len(series) == 1:
        chosen = _whole_series(*series.values())
    return _noting_others(Listing(chosen or paths), paths)


def _noting_others(found: Listing, paths: list[Path]) -> Listing:
    read = set(found.paths)
    if others := [path.name for path in paths if path not in read]:
        message = f"{listing(others)} in the same folder is not read as part of the model"
        found.findings.append(Finding("other_weights", "note", message))
    return found


def _whole_series(member: Path) -> list[Path]:
    match = _SHARD.fullmatch(member.name)
    assert match
    stem, number, count, suffix = match.groups()

    def part(position: int) -> Path:
        return member.with_name(f"{stem}-{position:0{len(number)}}-of-{count}{suffix}")

    last = min(int(count), 100_000)
    if not part(0).exists():
        return [part(position) for position in range(1, last + 1)]
    return [part(position) for position in range(last + part(last).exists())]


def _series(path: Path) -> tuple[str, ...] | None:
    match = _SHARD.fullmatch(path.name)
    return (match[1], match[3], match[4]) if match else None


def _first_parts(paths: list[Path]) -> list[Path]:
    firsts: dict[object, Path] = {}
    for path in paths:
        firsts.setdefault(_series(path) or path, path)
    return list(firsts.values())


def _indexes(files: list[Path]) -> list[Path]:
    other_formats = tuple(kind + INDEX_SUFFIX for kind in (".bin", ".h5", ".msgpack"))
    return [p for p in _having(files, INDEX_SUFFIX) if not p.name.endswith(other_formats)]


def _having(files: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.name.lower().endswith(suffixes)]


def _only(paths: list[Path], what: str) -> Path:
    if len(paths) > 1:
        names = listing(path.name for path in paths)
        raise QtoolError("ambiguous", f"this folder holds several {what}: {names}; name one")
    return paths[0]
