"""Which files of a folder hold its tensors."""

import re
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import NoReturn

from qtool.checkpoints.purposes import Purpose, purpose_of_file
from qtool.errors import QtoolError, listing, natural_key
from qtool.formats import accidents, dump
from qtool.jsontext import Json, read_object
from qtool.storage.location import Location, Url
from qtool.storage.opening import open_data_file

INDEX_SUFFIX = ".index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
#: What transformers and diffusers call a model's weights, or their index.
_MODEL_FILE = (
    r"((diffusion_)?pytorch_model(-\d+-of-\d+)?\.(safetensors|bin)"
    r"|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?"
)
#: Files whose header may say that they are something other than weights.
_TELLING = (".safetensors", ".gguf", ".npz")
#: What is published beside a GGUF model, by its usual names.
_BESIDE_GGUF = r"(?i)(^|[-_.])(mmproj|imatrix)([-_.].*)?\.gguf$|^imatrix.*\.dat$"
#: Of more files than this, the headers are not read only to learn their purposes.
_MOST_PROBED = 16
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
    r"(?i)(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_state)?(_\d+)?"
    r"\.(bin|pth?|pkl|safetensors)"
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
    #: Files of other formats that could have been taken for the model, as no name tells.
    rivals: list[Location] = field(default_factory=list)


def is_index(path: Location) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def visible_files(folder: Location) -> list[Location]:
    paths = (p for p in folder.iterdir() if not p.name.startswith(".") and not p.is_dir())
    return sorted(paths, key=lambda path: natural_key(path.name))


def adapter_file(folder: Location) -> Location | None:
    return next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)


def has_model_beside_adapter(folder: Location) -> bool:
    """Weights of a usual name, with their config. Anything else there may be an earlier output."""
    files = [path for path in visible_files(folder) if path.name not in ADAPTER_FILES]
    return folder / "config.json" in files and any(_is_usual(path) for path in files)


def list_folder(folder: Location) -> Listing:
    """The files of the model that a folder's config describes, whatever else lies there.

    Files with the names that loaders look for come first. Failing those, it is the folder's
    safetensors files, its one GGUF, ONNX or TFLite model, or its arrays and dumps.
    """
    files = [path for path in visible_files(folder) if not re.fullmatch(_TRAINING, path.name)]
    if folder / ADAPTER_CONFIG in files and has_model_beside_adapter(folder):
        files = [path for path in files if path.name not in ADAPTER_FILES]
    variants = _variants(files)
    files = [path for path in files if path not in variants]
    found = _list_usual(folder, files) or _list_unusual(folder, files)
    found.others += variants
    return found


def _is_usual(path: Location) -> bool:
    return bool(re.fullmatch(_MODEL_FILE, path.name.lower()))


def _list_usual(folder: Location, files: list[Location]) -> Listing | None:
    """The weights that an index, their name or AutoGPTQ's config shows to be the model's."""
    if indexes := _indexes(files):
        usual = folder / f"model.safetensors{INDEX_SUFFIX}"
        return list_index(usual if usual in indexes else _only(indexes, "indexes"))
    tensor_files = _having(files, ".safetensors")
    if usual_names := list(filter(_is_usual, tensor_files)):
        chosen = _list_shards(usual_names, "model.safetensors").paths
        return _noting_others(Listing(chosen), tensor_files)
    stem = _autogptq_stem(folder, files) if tensor_files else None
    if named := [path for path in tensor_files if path.stem == stem]:
        return _noting_others(Listing(named), tensor_files)
    if any(map(_series, tensor_files)):  # shards, which no earlier output here can be
        return None
    found = _list_pytorch_model(folder, files)
    if found:
        found.others += tensor_files
    return found


def _list_unusual(folder: Location, files: list[Location]) -> Listing:
    """With no name to go by, it is the first kind of file that holds weights."""
    tensor_files = _having(files, ".safetensors")
    # Any one part of a split GGUF file leads to the others.
    models = _first_parts(_having(files, ".gguf", ".onnx", ".tflite"))
    arrays, pickles = _having(files, ".npy", ".npz", *dump.SUFFIXES), _having(files, *_PYTORCH)
    has_config = folder / "config.json" in files
    if has_config:  # qtool writes no pickles, so those cannot be an earlier output
        kinds = [tensor_files, pickles, models, arrays]
    else:
        kinds = [tensor_files, models, arrays, pickles]
    weights = kinds
    if has_config or sum(map(len, kinds)) > 1:
        weights = list(map(_weights_among, kinds))
    if not any(weights) and not has_config:  # a folder of traces, say, is read as that
        weights = kinds
    if not any(weights):
        _refuse_folder(folder, files)
    chosen, *rivals = filter(None, weights)
    if chosen[0] in tensor_files:
        found = _list_shards(chosen, "model.safetensors")
    else:
        found = Listing([_only(chosen, "models")] if chosen[0] in models else chosen)
    found.rivals = [path for kind in rivals for path in kind]
    return found


def _weights_among(paths: list[Location]) -> list[Location]:
    """The files that are not known, by their names or their headers, to be something else."""
    paths = [path for path in paths if not re.search(_BESIDE_GGUF, path.name)]
    unsure = [path for path in paths if not _series(path) and path.suffix.lower() in _TELLING]
    # A GGUF header holds a whole tokenizer, which is too much to fetch for each file of a release.
    unsure = [p for p in unsure if not (isinstance(p, Url) and p.suffix.lower() == ".gguf")]
    if len(unsure) > _MOST_PROBED:
        return paths
    return [path for path in paths if path not in unsure or _may_be_weights(path)]


def _may_be_weights(path: Location) -> bool:
    if not path.is_file():  # a link to nothing, which is reported as a missing shard
        return True
    with closing(open_data_file(path)) as file:
        return purpose_of_file(file) in (Purpose.WEIGHTS, None)


def _refuse_folder(folder: Location, files: list[Location]) -> NoReturn:
    if _having(files, ".pkl"):
        raise accidents.pickle_error()
    if others := _having(files, *_TELLING):
        names = listing(path.name for path in others)
        message = f"this folder lacks the weights that its config describes, which {names} are not"
        raise QtoolError("not_found", message)
    inner = {p.parent.name for kind in ("safetensors", "gguf") for p in folder.glob(f"*/*.{kind}")}
    hint = f"; try one of its folders: {listing(sorted(inner), _MOST_CHOICES)}" if inner else ""
    raise QtoolError("not_found", f"this folder holds no tensor files{hint}")


def _autogptq_stem(folder: Location, files: list[Location]) -> object:
    config = folder / "quantize_config.json"
    return read_object(config).get("model_file_base_name") if config in files else None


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
    kept = [path for path in kept if not re.fullmatch(_TRAINING, path.name)]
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
    pickles, stem = _having(files, ".bin", *_PYTORCH), _autogptq_stem(folder, files)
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
