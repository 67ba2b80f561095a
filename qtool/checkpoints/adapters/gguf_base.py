"""A GGUF file as an adapter's base. The adapter has transformers' names and order of rows."""

from qtool.arrays import Cast
from qtool.checkpoints.adapters.side_files import as_file
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.projectors import projector_of
from qtool.conversion.converted import GgufFile
from qtool.conversion.to_folder import to_folder
from qtool.errors import Finding, QtoolError, listing
from qtool.layouts.producers.gguf.rewriter import keys_of
from qtool.models.config import rewritten
from qtool.models.identify import model_of_gguf
from qtool.models.rules.keys import FoldedSetting
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Tensor


def as_folder_model(base: Checkpoint) -> Checkpoint:
    """The model that `dequantize` would write to a folder, without writing it."""
    keys = keys_of(base.files[0])
    reading = model_of_gguf(keys, base.tensors)
    if reading is None:
        message = "qtool does not know its architecture; give the model's folder as --base"
        raise QtoolError("unsupported", message, base.label)
    beside, findings = projector_of(base)
    projector = GgufFile(beside.label, keys_of(beside.files[0]), beside.tensors) if beside else None
    restored = to_folder(keys, base.tensors, projector)
    findings += restored.findings
    rules = reading[0].key_rules
    if folded := [rule.setting for rule in rules if isinstance(rule, FoldedSetting)]:
        message = (
            f"{base.label} may have {listing(folded)} folded into its weights, which the adapter "
            "would then not fit; give the model's folder as --base"
        )
        findings.append(Finding("settings", "error", message))

    dtype = base.float_dtype()
    config = rewritten(restored.config, None, dtype)
    files = {**restored.files, "config.json": as_file(config)}
    path = base.files[0].file.path  # as it is no folder, it adds no files of its own
    return Checkpoint(
        base.label,
        {name: _decoded(tensor, dtype) for name, tensor in restored.tensors.items()},
        is_folder=True,
        config=config,
        findings=base.findings,
        faults=findings,
        opened=base.opened,
        merged_files=SideFiles(path).overlaid(path, files),
    )


def _decoded(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.problem or not tensor.quantized:
        return tensor
    return Tensor.plain(tensor.name, Cast(tensor.data, dtype), tensor.file)
