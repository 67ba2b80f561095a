"""A diffusion model as the keys and tensors of a GGUF file for ComfyUI-GGUF and diffusers."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from qtool.conversion.converted import Converted
from qtool.errors import Finding, QtoolError, listing
from qtool.formats.gguf import SETTINGS_ENTRY
from qtool.formats.gguf.values import value_of
from qtool.jsontext import Json
from qtool.models.diffusion.families import FAMILY_TITLES
from qtool.models.diffusion.recognising import DiffusionModel, family_under_diffusers_names
from qtool.models.rules.tensors import TensorRule
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor


def diffusion_to_gguf(
    model: DiffusionModel, tensors: Mapping[str, Tensor], config: Json, metadata: Mapping[str, str]
) -> Converted:
    """No value or shape changes. `metadata` has the entries of the source's header."""
    family = model.family
    sources = {
        family.prefix + name.removeprefix(model.prefix): tensor
        for name, tensor in tensors.items()
        if model.owns(name) and not model.is_unused(name)
    }
    keys = {"general.architecture": value_of(family.architecture)}
    if SETTINGS_ENTRY in metadata:
        keys[SETTINGS_ENTRY] = value_of(metadata[SETTINGS_ENTRY])

    def exact_blocks(name: str) -> Blocks:
        source = sources[name]
        return TensorRule({source.name: source.shape}, (name,)).exact_blocks([source], name)

    return Converted(
        keys=keys,
        tensors={name: replace(tensor, name=name) for name, tensor in sources.items()},
        source_names={name: (tensor.name,) for name, tensor in sources.items()},
        exact_blocks=exact_blocks,
        findings=[*_refusals(model, tensors, sources.values(), config), *_notes(model, tensors)],
    )


def _refusals(
    model: DiffusionModel, names: Collection[str], written: Collection[Tensor], config: Json
) -> list[Finding]:
    family, findings = model.family, []
    if lost := [name for name in family.lost_settings if name in names or config.get(name)]:
        message = (
            f"the source has {listing(lost)}, which ComfyUI cannot learn from a GGUF file, so "
        )
        message += "the workflow would have to set that"
        if family.release:
            message += f"; start from a single-file release, such as {family.release}"
        findings.append(Finding("settings", "error", message))
    if odd := [t.name for t in written if not t.problem and not (t.real and t.shape)]:
        message = f"{listing(odd)} is no array of floats, and the loaders of diffusion models take "
        message += "no other; if it holds codes, give their scale in --params"
        findings.append(Finding("tensors", "error", message))
    return findings


def _notes(model: DiffusionModel, names: Collection[str]) -> list[Finding]:
    notes = [Finding("names", "note", model.family.note)] if model.family.note else []
    if parts := dict.fromkeys(name.partition(".")[0] for name in names if not model.owns(name)):
        message = f"only the diffusion model is written, without {listing(parts, 6)}; load the VAE "
        message += "and the text encoders from the checkpoint, or from files of their own"
        notes.append(Finding("left_behind", "note", message))
    return notes


def refuse_diffusers_model(names: Collection[str], config: Json, label: str) -> None:
    """For a source in which no diffusion model was found: refuse it if diffusers saved it."""
    if family := family_under_diffusers_names(names):
        message = (
            f"this is {family.title} under diffusers' names, which ComfyUI cannot load from GGUF; "
            f"start from the model's single-file release, such as {family.release}"
        )
        raise QtoolError("unsupported", message, label)
    if "_class_name" in config and "model_type" not in config:
        message = (
            f"qtool does not write diffusers' {config['_class_name']!r:.60} as GGUF, only the "
            f"diffusion models of {FAMILY_TITLES}; a .safetensors file as DST takes any model"
        )
        raise QtoolError("unknown_architecture", message, label)
