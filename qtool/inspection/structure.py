"""What headers, the index and the config give away, before any value is read."""

import re
from collections.abc import Iterator, Mapping

from qtool.arrays import Array
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding
from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.layouts.shared.scale_names import ONLY_QUANTIZATION
from qtool.models.config import quantization_of
from qtool.schemes.tensor import Tensor

#: Gemma 4 has these in a GGUF file, as weights of its own.
_MIXTURE_PARAMETERS = re.compile(r"\bffn_(gate_inp|down_exps)\.scale$")
_COMPANION = re.compile(r"(.+)[._/](scales?|zp)", re.DOTALL)


def file_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    for error in (*checkpoint.damage, *checkpoint.problems):
        yield Finding(error.code, "error", error.message)
    yield from checkpoint.findings
    if checkpoint.damage:
        return  # the rest would only count the missing files again
    if checkpoint.is_folder:
        yield from _total_size(checkpoint)
        yield from _stale_config(checkpoint)
    yield from _static_scales(checkpoint)
    is_explained = any(finding.code == "compiled" for finding in checkpoint.findings)
    if not checkpoint.tensors and not is_explained:
        yield Finding("no_tensors", "warning", f"{checkpoint.label} holds no tensors")


def _total_size(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Some writers count the tensors' bytes and some the files', so either will do."""
    stated = checkpoint.index_metadata.get("total_size")
    data = sum(array.nbytes for file in checkpoint.files for array in file.arrays.values())
    on_disk = sum(contents.file.size for contents in checkpoint.files)
    accepted = (None, data, on_disk, str(data), str(on_disk))
    if checkpoint.index and stated not in accepted:
        message = (
            f"{checkpoint.index.name} gives total_size {stated!r:.40}, but the tensors take {data} "
            "bytes; the index was miscounted, or is from another revision"
        )
        yield Finding("index", "error", message)


def _stale_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    # With scales set aside, the config may be about activations or the cache alone.
    described = checkpoint.dropped or any(t.quantized for t in checkpoint.tensors.values())
    if quantization_of(checkpoint.config) and not described and not checkpoint.problems:
        message = (
            "config.json says that the model is quantized, but no tensor is; a loader would look "
            "for codes and scales: if the weights were dequantized, remove `quantization_config`"
        )
        yield Finding("config_mismatch", "error", message)


def activation_scales(checkpoint: Checkpoint) -> list[Tensor]:
    """Stored scales that belong to no weight, though a runtime depends on them."""
    return [
        t
        for name, t in checkpoint.dropped.items()
        if re.search("_scale$|scale_input$|qscale_act$", name)
    ]


def _static_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Servers divide by these. Calibration leaves none, or 0, for an expert that it never used."""
    for weight, (name, scale) in checkpoint.input_scales.items():
        if weight not in checkpoint.tensors:
            continue
        if scale is None:
            code, fault = "missing_scale", "is missing"
        elif scale.dtype in (*FLOATS, *FLOAT8) and _has_zero(scale):
            code, fault = "zero_scale", "is 0"
        else:
            continue
        message = (
            f"'{name}' {fault}, though the config says that activations use stored scales, so "
            f"serving '{weight.removesuffix('.weight')}' gives NaN; its weights are not affected"
        )
        yield Finding(code, "error", message)


def _has_zero(scale: Array) -> bool:
    return not scale.size or not all(scale.values(box).all() for box in scale.pieces())


def leftovers(tensor: Tensor, tensors: Mapping[str, Tensor]) -> Iterator[Finding]:
    """A quantization parameter with nothing to apply to."""
    if tensor.quantized or _MIXTURE_PARAMETERS.search(tensor.name):
        return
    companion = _COMPANION.fullmatch(tensor.name)
    named = tensors.get(companion[1]) if companion else None
    owner = named or tensors.get(f"{tensor.name.rpartition('.')[0]}.weight")
    if owner and (owner.quantized or not owner.real):
        return
    beside_matrix = owner and len(owner.shape) > 1 and tensor.name.endswith((".scale", ".scales"))
    if named or beside_matrix or ONLY_QUANTIZATION.search(tensor.name):
        why = (
            f"'{owner.name}' is {owner.type}; was it cast to floats without being scaled?"
            if owner
            else "there are no codes that it belongs to"
        )
        message = f"it is named like a quantization parameter, but {why}"
        yield Finding("leftover_scale", "warning", message)
