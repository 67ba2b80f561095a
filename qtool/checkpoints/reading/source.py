"""From a file, or a folder with one model's weights, to an opened checkpoint."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from qtool import formats, layouts
from qtool.arrays import Array
from qtool.arrays.prefetch import prefetch
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading import index
from qtool.checkpoints.reading import listing as folders
from qtool.checkpoints.reading.headers import read_folder, read_one, read_shards, read_stream
from qtool.errors import Finding, QtoolError, blame, from_os_error, listing, located, suggest
from qtool.formats.base import Contents
from qtool.jsontext import Json, read_object
from qtool.kernels.dtypes import integer_bits
from qtool.layouts.inventory import Inventory
from qtool.schemes.settings import Rules, is_pattern
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location, Url, is_url, split_url
from qtool.storage.opening import open_data_file

PathName = str | os.PathLike[str]

_SMALL_BYTES = 256 << 10
_NEVER_CODES = {"float64", "float32", "float16", "bfloat16", "int64", "bool"}


@dataclass(frozen=True)
class Reading:
    """How a command wants its source opened."""

    params: Rules = field(default_factory=Rules)
    #: Whether files that cannot be opened are listed as `damage`, and raise nothing.
    tolerant: bool = False
    #: False for a command that needs only the headers.
    reads_values: bool = True


def path_text(path: PathName, role: str) -> str:
    """What was given as a path, refused unless the system could take it for one."""
    with suppress(TypeError, UnicodeError):
        if not isinstance(path, bytes) and (encoded := os.fsencode(path)) and b"\0" not in encoded:
            return os.fsdecode(encoded)
    raise QtoolError("usage", f"a {role} must be a path, not {path!r:.60}")


def split_source(source: PathName) -> tuple[str, str | None]:
    """`SRC::NAME` as its two parts. Either may itself contain `::`, as ONNX's names do."""
    text = path_text(source, "source")
    if is_url(text):
        return split_url(text)
    if "::" not in text or os.path.lexists(text):
        return text, None
    cuts = [at for at in range(len(text)) if text.startswith("::", at)]
    cut = next((at for at in cuts if os.path.lexists(text[:at])), cuts[0])
    return text[:cut], text[cut + 2 :]


def open_weights(
    path: Location, label: str, reading: Reading, name: str | None = None
) -> Checkpoint:
    """Read the headers of one file, or of a folder's model. `name` selects one tensor."""
    # At a URL each look at a tensor's data is a request, so only those that will be read get one.
    wanted: set[str] | None = None
    if isinstance(path, Url) and (name or not reading.reads_values):
        wanted = {name} if name and reading.reads_values else set()
    checkpoint = Checkpoint(label, {})
    try:
        files, weight_map = _read_headers(checkpoint, path, reading.params, reading.tolerant)
        _resolve(checkpoint, files, weight_map, reading.params, wanted)
        if checkpoint.is_folder:
            _refuse_unmerged_lora(checkpoint)
        for file in checkpoint.opened:
            if file.failure:  # which a layout took for a tensor's problem
                raise file.failure
        return checkpoint if name is None else only(checkpoint, name)
    except BaseException as error:
        checkpoint.close()
        if isinstance(error, OSError):
            raise from_os_error(error) from None
        raise located(error, label) if isinstance(error, QtoolError) else error from None


def only(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """The checkpoint narrowed to one tensor, which remembers the model's float dtype."""
    if name not in checkpoint.tensors:
        owner = next((t.name for t in checkpoint.tensors.values() if name in t.stored), None)
        hint = f" (that is a part of '{owner}')" if owner else suggest(name, checkpoint.tensors)
        raise QtoolError("no_match", f"there is no tensor '{name}'{hint}", checkpoint.label)
    tensors = {name: _with_dtype(checkpoint.tensors[name], checkpoint.float_dtype())}
    return replace(checkpoint, tensors=tensors, single=True, is_folder=False)


def _with_dtype(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype or not tensor.quantized else replace(tensor, dtype=dtype)


def _read_headers(
    checkpoint: Checkpoint, path: Location, params: Rules, tolerant: bool
) -> tuple[list[Contents], dict[str, str]]:
    """Its own files and those that lend to them, and where an index places each name."""
    is_stream = checkpoint.label == "-" or _is_special(path)
    checkpoint.is_folder = not is_stream and (path.is_dir() or folders.is_index(path))
    found = folders.Listing([])
    if checkpoint.is_folder:
        found = folders.list_folder(path) if path.is_dir() else folders.list_index(path)
        checkpoint.folder = path if path.is_dir() else path.parent
        files = checkpoint.files = read_folder(checkpoint, found, params)
        if checkpoint.damage and not tolerant:
            raise checkpoint.damage[0]
        checkpoint.config = _config_in(checkpoint.folder)
        checkpoint.index, checkpoint.index_metadata = found.index, found.index_metadata
        checkpoint.findings += index.settle_repeats(found, files)
        findings, checkpoint.problems = index.audit(found, files)
        checkpoint.findings += findings
        if isinstance(folder := checkpoint.folder, Url) and not folder.store.is_listed(folder.key):
            message = f"the server does not list all of {folder}, so only usual names are found"
            checkpoint.findings.append(Finding("unlisted", "note", message))
    elif is_stream:
        files = checkpoint.files = [read_stream(checkpoint, params)]
    else:
        checkpoint.files = [read_one(checkpoint, open_data_file(path), params)]
        if checkpoint.container in ("safetensors", "pytorch"):
            found = _look_around(checkpoint, path)
        lenders = read_shards(checkpoint, [p for p in found.paths if p != path], params)
        files = checkpoint.files + lenders
        checkpoint.damage.clear()  # other shards only lend their scales, and may not be needed
        checkpoint.findings += index.settle_repeats(found, files)
    checkpoint.findings += [f for contents in checkpoint.files for f in contents.findings]
    return files, found.weight_map


def _is_special(path: Location) -> bool:
    return not isinstance(path, Url) and not (path.is_dir() or stat.S_ISREG(path.stat().st_mode))


def _config_in(folder: Location) -> Json:
    path = folder / "config.json"
    # A link to nothing is a download cut short, and not a model that has no config.
    return read_object(path) if path.is_file() or path.is_symlink() else {}


def _look_around(checkpoint: Checkpoint, path: Location) -> folders.Listing:
    """Read the config and index beside a lone file. Broken ones matter only if it has codes."""
    checkpoint.folder, found = path.parent, None
    try:
        checkpoint.config = _config_in(path.parent)
        found = folders.list_around(path)
    except QtoolError as error:
        if isinstance(path, Url) and error.code == "io":
            raise
        dtypes = {array.dtype for array in checkpoint.files[0].arrays.values()}
        if layouts.STANDALONE.isdisjoint(checkpoint.metadata) and not dtypes <= _NEVER_CODES:
            message = f"{error}; it may describe {path.name}, so mend it or move it away"
            raise QtoolError(error.code, message, checkpoint.label) from None
        checkpoint.findings.append(Finding(error.code, "warning", f"{error}; it is ignored"))
    return found or folders.Listing([])


def _resolve(
    checkpoint: Checkpoint,
    files: list[Contents],
    weight_map: dict[str, str],
    params: Rules,
    wanted: set[str] | None,
) -> None:
    _refuse_repeats(checkpoint, files)
    stored = {name for contents in files for name in contents.arrays}
    absent = {name: shard for name, shard in weight_map.items() if name not in stored}
    heeds_config = checkpoint.is_folder or layouts.STANDALONE.isdisjoint(checkpoint.metadata)
    config, folder = (checkpoint.config, checkpoint.folder) if heeds_config else ({}, None)
    inventory = Inventory(files, params, config, folder, absent, wanted)
    prefetch(_descriptions(inventory))
    with blame(checkpoint.label):
        tensors = layouts.resolve(inventory)
    own = {contents.file.label for contents in checkpoint.files}
    checkpoint.tensors = {name: t for name, t in tensors.items() if t.file in own}
    if len(own) < len(files):  # the other shards' floats count towards the model's dtype
        dtype = replace(checkpoint, tensors=tensors).float_dtype()
        checkpoint.tensors = {n: _with_dtype(t, dtype) for n, t in checkpoint.tensors.items()}
    for name in inventory.dropped:
        if (label := inventory.origin[name].file.label) in own:
            checkpoint.dropped[name] = Tensor.plain(name, inventory.stored(name), label)
    checkpoint.single = not checkpoint.is_folder and (
        formats.FORMATS[checkpoint.container].holds_one_array or files[0].is_bare
    )
    checkpoint.described = {
        name for name in inventory.consulted if params.glob_for(name) is not None
    }
    checkpoint.activations = inventory.activations
    checkpoint.input_scales, checkpoint.side_configs = (
        inventory.input_scales,
        inventory.side_configs,
    )
    checkpoint.problems += [located(problem, checkpoint.label) for problem in inventory.problems]
    if not checkpoint.damage:
        _audit_params(inventory, list(tensors), checkpoint.single)
    checkpoint.findings += inventory.findings


def _refuse_unmerged_lora(checkpoint: Checkpoint) -> None:
    """A model saved with peft's layers in place, which transformers fills with random weights."""
    wrapped = [name for name in checkpoint.tensors if name.endswith(".base_layer.weight")]
    if "model_type" in checkpoint.config and wrapped:
        message = (
            f"it was saved with an unmerged LoRA in its layers, as in {listing(wrapped, 1)}, and "
            "they do not record its scale; save the adapter with peft's save_pretrained and give "
            "qtool that folder, or call merge_and_unload before saving"
        )
        checkpoint.problems.append(QtoolError("unmerged_adapter", message, checkpoint.label))


def _descriptions(inventory: Inventory) -> Iterator[Array]:
    """What layouts are likely to read: shapes, markers, and the groups of columns."""
    for array in inventory.arrays.values():
        if len(array.shape) < 2 and integer_bits(array.dtype) and array.nbytes <= _SMALL_BYTES:
            is_groups = array.dtype == "int32" and array.size > 4
            if inventory.wanted is None or not is_groups:
                yield array


def _refuse_repeats(checkpoint: Checkpoint, files: list[Contents]) -> None:
    homes: dict[str, Contents] = {}
    for contents in files:
        repeated = [
            name for name in contents.arrays if homes.setdefault(name, contents) is not contents
        ]
        if repeated:
            message = (
                f"{listing(repeated)} is stored both here and in {homes[repeated[0]].file.label}; "
                "name the file that you mean"
            )
            checkpoint.problems.append(QtoolError("ambiguous", message, contents.file.label))


def _audit_params(inventory: Inventory, names: list[str], single: bool) -> None:
    """Parameters that were given and not used are a mistake, or at the least worth a word."""
    params = inventory.params
    if not params.entries:
        return
    used = {params.glob_for(name) for name in inventory.consulted}
    # One file of parameters may describe a whole folder of dumps, of which this is one.
    if not (single and params.glob_for(names[0])):
        params.require_matches([*names, *inventory.origin])
    shared = single and len(params.entries) > 1
    for glob, facts in params.entries.items():
        if glob not in used and not shared and (facts.scale or facts.zero_point):
            which = "that it matches" if is_pattern(glob) else f"named '{glob}'"
            which += f" is stored as {facts.type} and" if facts.type else ""
            message = (
                f"the scale or zero point given for '{glob}' is unused: no tensor {which} lacks one"
            )
            inventory.report("unused_params", "warning", message)
