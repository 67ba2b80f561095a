"""Which files of a folder hold its tensors."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath

from qtool.errors import QtoolError, listing
from qtool.formats import accidents, dump
from qtool.jsontext import Json, read_object
from qtool.storage.location import Location

INDEX_SUFFIX = ".index.json"
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")
_MOST_CHOICES = 100
_PYTORCH = (".pt", ".pth", ".ckpt")
#: What transformers, diffusers and PEFT call a model's pickled weights.
_PYTORCH_MODEL = r"(?i)((diffusion_)?pytorch|adapter)_model(-\d+-of-\d+)?\.bin"
#: The same model again, as in `diffusion_pytorch_model.fp16.safetensors`, and its index.
_VARIANT = (
    r"(?P<stem>((diffusion_)?pytorch_)?model)(-\d+-of-\d+)?(\.(safetensors|bin))?"
    r"(?P<variant>\.(?!index\.)\w+)??(-\d+-of-\d+)?\.(?P<kind>safetensors|bin|index\.json)"
)
#: Known to have other names for a model's tensors, or to be applied on top of it.
_NO_PARTS = ("consolidated", "adapter_model")
#: What trainers save beside those.
_TRAINING = (
    r"(?i)(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(bin|pth?|pkl)"
)


@dataclass
class Listing:
    """The weight files of a checkpoint, in order. Some may turn out to be missing."""

    paths: list[Location]
    index: Location | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    index_metadata: Json = field(default_factory=dict)
    #: Weights in the same folder that are not listed, and those of them that may be no mere copy.
    others: list[Location] = field(default_factory=list)
    candidates: list[Location] = field(default_factory=list)


def is_index(path: Location) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def natural_key(name: str) -> list[str | int]:
    """Orders `layer2` before `layer10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def visible_files(folder: Location) -> list[Location]:
    paths = (p for p in folder.iterdir() if not p.name.startswith(".") and not p.is_dir())
    return sorted(paths, key=lambda path: natural_key(path.name))


def list_folder(folder: Location) -> Listing:
    """The tensors of a folder: an indexed model, else its safetensors, one model file, or dumps."""
    files = [path for path in visible_files(folder) if not re.fullmatch(_TRAINING, path.name)]
    variants = _variants(files)
    found = _list_weights(folder, [path for path in files if path not in variants])
    found.others += variants
    return found


def _list_weights(folder: Location, files: list[Location]) -> Listing:
    tensor_files = _having(files, ".safetensors")
    if indexes := _indexes(files):
        usual = folder / f"model.safetensors{INDEX_SUFFIX}"
        return list_index(usual if usual in indexes else _only(indexes, "indexes"))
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
    inner = {p.parent.name for kind in ("safetensors", "gguf") for p in folder.glob(f"*/*.{kind}")}
    hint = f"; try one of its folders: {listing(sorted(inner), _MOST_CHOICES)}" if inner else ""
    raise QtoolError("not_found", f"this folder holds no tensor files{hint}")


def list_index(index: Location) -> Listing:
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
    beside = visible_files(index.parent)
    unnamed = [path for path in beside if _series(path) in series]
    paths = sorted(named.union(unnamed), key=lambda path: natural_key(str(path)))
    found = Listing(paths, index, weight_map, metadata if isinstance(metadata, dict) else {})
    # Variants, and what another index lists, are other models.
    stems = tuple(other.name.partition(".")[0] for other in _indexes(beside))
    stems = tuple(stem for stem in stems if not index.name.startswith(stem))
    kept = [path for path in beside if path not in _variants([path, index])]
    found = _noting_others(found, _having(kept, ".safetensors"))
    found.candidates = [path for path in found.candidates if not path.name.startswith(stems)]
    return found


def list_around(shard: Location) -> Listing | None:
    """The checkpoint, indexed or numbered, of which a lone file is a part, if there is one."""
    indexes: list[Location] = sorted(shard.parent.glob(f"[!.]*{INDEX_SUFFIX}"), key=str)
    is_bin = shard.suffix == ".bin"
    for index in _having(indexes, f".bin{INDEX_SUFFIX}") if is_bin else _indexes(indexes):
        found = list_index(index)
        if shard in found.paths:
            return found
    if series := _series(shard):
        return Listing([path for path in visible_files(shard.parent) if _series(path) == series])
    return None


def _variants(files: list[Location]) -> list[Location]:
    """The files with a variant in their name, where the model is also there without one."""
    named = {path: match for path in files if (match := re.fullmatch(_VARIANT, path.name))}
    plain = {(m["stem"], ".bin" in m[0]) for m in named.values() if not m["variant"]}
    return [p for p, m in named.items() if m["variant"] and (m["stem"], ".bin" in m[0]) in plain]


def _list_pytorch_model(folder: Location, files: list[Location]) -> Listing | None:
    """The PyTorch files that an index, AutoGPTQ's config or their usual names single out."""
    if indexes := _having(files, f".bin{INDEX_SUFFIX}"):
        usual = folder / f"pytorch_model.bin{INDEX_SUFFIX}"
        return list_index(usual if usual in indexes else _only(indexes, "indexes"))
    pickles, config = _having(files, ".bin", *_PYTORCH), folder / "quantize_config.json"
    stem = read_object(config).get("model_file_base_name") if config in files else None
    if named := [path for path in pickles if path.stem == stem]:
        return _noting_others(Listing(named[:1]), pickles)
    if usual_names := [path for path in pickles if re.fullmatch(_PYTORCH_MODEL, path.name)]:
        chosen = _list_shards(usual_names, "pytorch_model.bin").paths
        return _noting_others(Listing(chosen), pickles)
    return None


def _list_shards(paths: list[Location], usual: str) -> Listing:
    """With no index, the usual name or one numbered series wins over other copies."""
    series = {_series(path): path for path in paths if _series(path)}
    chosen = [path for path in paths if path.name.lower() == usual]
    if not chosen and len(series) == 1:
        chosen = _whole_series(*series.values())
    return _noting_others(Listing(chosen or paths), paths)


def _noting_others(found: Listing, paths: list[Location]) -> Listing:
    read = set(found.paths)
    found.others = [path for path in paths if path not in read]
    found.candidates = [
        path
        for path in _having(found.others, ".safetensors")
        if not path.name.startswith(_NO_PARTS)
    ]
    return found


def _whole_series(member: Location) -> list[Location]:
    match = _SHARD.fullmatch(member.name)
    assert match
    stem, number, count, suffix = match.groups()

    def part(position: int) -> Location:
        return member.with_name(f"{stem}-{position:0{len(number)}}-of-{count}{suffix}")

    last = min(int(count), 100_000)
    if not part(0).exists():
        return [part(position) for position in range(1, last + 1)]
    return [part(position) for position in range(last + part(last).exists())]


def _series(path: Location) -> tuple[str, ...] | None:
    match = _SHARD.fullmatch(path.name)
    return (match[1], match[3], match[4]) if match else None


def _first_parts(paths: list[Location]) -> list[Location]:
    firsts: dict[object, Location] = {}
    for path in paths:
        firsts.setdefault(_series(path) or path, path)
    return list(firsts.values())


def _indexes(files: list[Location]) -> list[Location]:
    other_formats = tuple(kind + INDEX_SUFFIX for kind in (".bin", ".h5", ".msgpack"))
    return [p for p in _having(files, INDEX_SUFFIX) if not p.name.endswith(other_formats)]


def _having(files: list[Location], *suffixes: str) -> list[Location]:
    return [path for path in files if path.name.lower().endswith(suffixes)]


def _only(paths: list[Location], what: str) -> Location:
    if len(paths) > 1:
        names = listing((path.name for path in paths), _MOST_CHOICES)
        raise QtoolError("ambiguous", f"this folder holds several {what}: {names}; name one")
    return paths[0]
