"""The types that one of llama-quantize's mixes gives to the tensors of a GGUF model."""

from collections import Counter
from collections.abc import Mapping

from qtool.errors import Finding, QtoolError, counted, listing
from qtool.formats.gguf.values import plain_values
from qtool.kernels.dtypes import FLOAT8
from qtool.kernels.ggml import BLOCKS
from qtool.layouts.producers.gguf import mixes
from qtool.layouts.producers.gguf.mixer import Mixer
from qtool.layouts.producers.gguf.writer import WRITTEN_TYPES
from qtool.models.architectures import ARCHITECTURES
from qtool.models.identify import quantizer_rules_of
from qtool.planning.model import PreparedModel
from qtool.schemes.tensor import Tensor

REQUANTIZED = Finding(
    "requantized",
    "warning",
    "the source is already quantized, so its errors and the new ones add up; start from the float "
    "model if you have it",
)


def mixed_types(
    model: PreparedModel, name: str | None, *, pure: bool, calibrated: bool, for_budget: bool
) -> tuple[dict[str, str], list[Finding]]:
    """The type of each tensor that the mix changes, and what the user should know of that.

    Without a `name` the mix is Q8_0, and tensors that have that type already are listed too, so
    that the other options may change them. A budget needs only to know which tensors those are.
    """
    mix, tensors = mixes.mix_named(name or "Q8_0"), model.tensors
    values, findings = plain_values(model.keys), []
    shapes = {tensor.name: tensor.shape for tensor in tensors.values()}
    wanted = Mixer(mix, shapes, values, calibrated).types()
    wanted = {tensor: type for tensor, type in wanted.items() if tensors[tensor].real}
    if pure:
        wanted = dict.fromkeys(wanted, mix.type)
    elif mix.name == "Q2_K_S" and not calibrated:
        message = "Q2_K_S is meant to be made with --calibration"
        findings.append(Finding("uncalibrated", "warning", message))

    # A converter leaves a matrix F32 among narrower ones only if a kernel needs that.
    wide = [tensor for tensor in wanted if tensors[tensor].type == "float32"]
    is_unknown = str(values.get("general.architecture")) not in ARCHITECTURES
    if mix.type != "float32" and is_unknown and 0 < len(wide) < len(wanted):
        for tensor in wide:
            del wanted[tensor]
        message = f"{counted(len(wide), 'tensor')} left F32 as in the source, since some kernels "
        message += f"need that and qtool does not know this architecture: {listing(wide)}"
        findings.append(Finding("left_float", "warning", message))
    if for_budget:
        return wanted, findings
    if kept := [] if pure else [t for t, type in wanted.items() if _keeps_codes(model, t, type)]:
        for tensor in kept:
            del wanted[tensor]
        message = f"{counted(len(kept), 'tensor')} kept as MXFP4, with the source's own codes"
        findings.append(Finding("kept", "note", f"{message}: {listing(kept)}"))
    if mix.type in WRITTEN_TYPES and any(tensors[tensor].quantized for tensor in wanted):
        findings.append(REQUANTIZED)

    types = {tensor: mixes.fitted(type, shapes[tensor]) for tensor, type in wanted.items()}
    if fallbacks := Counter(types[tensor] for tensor in types if types[tensor] != wanted[tensor]):
        instead = ", ".join(f"{type} for {count:,}" for type, count in fallbacks.most_common())
        message = f"the rows of {counted(fallbacks.total(), 'tensor')} do not fill the blocks"
        findings.append(Finding("fallback", "note", f"{message}; used {instead}"))
    # What a mix never quantizes may be FP8 in a folder, and no GGML type holds those codes.
    types |= {t.name: "float32" for t in tensors.values() if t.name not in types and _is_fp8(t)}
    if mix.type == "float32" and model.source.container != "gguf":
        rules = quantizer_rules_of(str(values.get("general.architecture")))
        types |= dict.fromkeys(filter(rules.spares, tensors), "float32")
    if name:  # encoding blocks again as the same type could only lose
        types = {tensor: type for tensor, type in types.items() if type != tensors[tensor].type}
    return types, findings


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.quantized and tensor.type in FLOAT8


def _keeps_codes(model: PreparedModel, name: str, type: str) -> bool:
    """Whether a folder's tensor is MXFP4 already, and the mix's type for it would be no smaller."""
    tensor = model.tensors[name]
    if tensor.type != "mxfp4" or type not in BLOCKS:
        return False
    wanted, own = BLOCKS.get(mixes.fitted(type, tensor.shape)), BLOCKS["MXFP4"]
    if wanted and wanted.nbytes / wanted.values < own.nbytes / own.values:
        return False
    try:
        model.writer.adapted(tensor)
    except QtoolError:  # conversion has cut across its blocks
        return False
    return True


def refuse_uncalibrated(types: Mapping[str, str | None]) -> None:
    """Given each tensor's type in a run without statistics, refuse those that need some."""
    needy = {name: type for name, type in types.items() if mixes.needs_statistics(name, type)}
    if needy:
        names = ", ".join(sorted(set(map(str, needy.values()))))
        raise QtoolError(
            "usage",
            f"{names} would ruin the model without statistics ({listing(needy)}); give "
            "--calibration a file from `qtool calibrate`, or an imatrix",
        )
