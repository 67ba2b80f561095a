"""From an adapter's folder and its base to one checkpoint, the merged model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from qtool.arrays import Cast
from qtool.arrays.prefetch import prefetch
from qtool.checkpoints.adapters import side_files
from qtool.checkpoints.adapters.changes import changes_in
from qtool.checkpoints.adapters.config import AdapterConfig, suggested_base
from qtool.checkpoints.adapters.merging import Merge
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.listing import ADAPTER_CONFIG, adapter_file
from qtool.checkpoints.reading.source import Reading, open_weights
from qtool.errors import Finding, QtoolError, blame
from qtool.jsontext import Json, read_object
from qtool.layouts import LAYOUT_FILES, without_layout
from qtool.models.config import rewritten
from qtool.models.side_files import Replacement, SideFiles
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location
from qtool.storage.opening import open_data_file


def open_adapter(
    folder: Location, label: str, reading: Reading, open_base: Callable[[], Checkpoint] | None
) -> Checkpoint:
    """The merged model; or with no base the adapter's own tensors, which few commands accept."""
    document = read_object(folder / ADAPTER_CONFIG)
    path = adapter_file(folder)
    assert path is not None
    with ExitStack() as opened, blame(label):
        own = open_weights(path, str(path), reading if open_base is None else Reading())
        opened.callback(own.close)
        own.opened.append(open_data_file(folder / ADAPTER_CONFIG))
        if open_base is None:
            message = (
                "this is a PEFT adapter, which needs the model that it was trained on; "
                f"add --base {suggested_base(document)}"
            )
            lacks_base = QtoolError("no_base", message, label)
            result = replace(own, label=label, config={}, single=False, lacks_base=lacks_base)
        else:
            config = AdapterConfig(document, str(folder / ADAPTER_CONFIG))
            base = open_base()
            opened.callback(base.close)
            result = _merged(base, own, config, SideFiles(folder))
            result.label = label
            if reading.reads_values:  # each piece of a weight reads its factors again
                prefetch([tensor.data for tensor in own.tensors.values()], keep=True)
        opened.pop_all()
    return result


def _merged(
    base: Checkpoint, own: Checkpoint, config: AdapterConfig, files: SideFiles
) -> Checkpoint:
    opened = base.opened + own.opened
    if base.damage or base.problems or own.problems:  # nothing can be read, and `check` says why
        return replace(base, problems=base.problems + own.problems, opened=opened)
    if base.container == "gguf" and not base.single:
        from qtool.checkpoints.adapters.gguf_base import as_folder_model  # which loads slowly

        base = as_folder_model(base)
        opened = base.opened + own.opened  # now with its projector
    _require_usable(base, config)
    if not own.tensors:
        raise QtoolError("damaged", "the adapter holds no tensors", own.label)
    merge = Merge(base, changes_in(own.tensors, config), config)
    merged = replace(
        base,
        tensors=base.tensors | merge.tensors,
        config=merge.config,
        findings=[*base.findings, *own.findings],
        faults=[*base.faults, *merge.faults],
        opened=opened,
    )
    if merge.is_untied:
        message = "the adapter trains the embedding and the head apart, so they are no longer tied"
        merged.findings.append(Finding("untied", "note", message))
    replacements: dict[str, Replacement] = {}
    if any(tensor.quantized and name in merge.tensors for name, tensor in base.tensors.items()):
        replacements = _decode_the_rest(merged)
    if merged.config != base.config:
        replacements["config.json"] = side_files.as_file(merged.config)
    inherited = base.side_files or files
    view = side_files.overlaid(inherited, files).overlaid(files.folder, replacements)
    merged.merged_files = side_files.with_stop_token(view, inherited)
    if isinstance(merged.merged_files.replacements.get("config.json"), bytes):
        merged.config = merged.merged_files.json("config.json")
    return merged


def _require_usable(base: Checkpoint, config: AdapterConfig) -> None:
    if base.lacks_base:
        raise QtoolError("usage", "--base names another adapter, and not a model", base.label)
    if base.single or not base.holds_named_arrays:
        message = "--base takes a model's folder, or its safetensors, PyTorch or GGUF file"
        raise QtoolError("usage", message, base.label)
    if (producer := base.folded_by) and producer.lower() not in config.base_name.lower():
        message = (
            f"{producer} has moved factors between its tensors, so an adapter that was trained "
            f"on {config.base_name or 'another model'} does not fit them; give that model as --base"
        )
        raise QtoolError("wrong_base", message, base.label)


def _decode_the_rest(merged: Checkpoint) -> dict[str, Replacement]:
    """Make the whole model a float one, and give the side files that change with that.

    Merged weights have no codes, and the base's config could not describe a mixture.
    """
    dtype = merged.float_dtype()
    for name, tensor in merged.tensors.items():
        if tensor.quantized and not tensor.problem:
            decoded = Cast(tensor.data, tensor.dtype or dtype)
            merged.tensors[name] = Tensor.plain(name, decoded, tensor.file)
    configs: dict[str, Json] = {n: rewritten(c, None) for n, c in merged.side_configs.items()}
    merged.config = rewritten(merged.config, None)
    merged.files = [replace(file, metadata=without_layout(file.metadata)) for file in merged.files]
    merged.side_configs, merged.dropped, merged.input_scales, merged.described = {}, {}, {}, set()
    return dict.fromkeys(LAYOUT_FILES) | {n: side_files.as_file(c) for n, c in configs.items()}
