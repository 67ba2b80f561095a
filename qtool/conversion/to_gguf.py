"""A Hugging Face model as the keys and tensors of a GGUF file."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qtool.arrays import Cast, InMemory
from qtool.conversion.card import card_keys
from qtool.conversion.converted import Converted, ModelFolder
from qtool.conversion.edits import split_type
from qtool.conversion.projectors import WITHOUT_VISION, to_projector
from qtool.conversion.sampling import sampling_keys
from qtool.conversion.tensors import forward_rules
from qtool.conversion.tokenizers import PRE, describe_keys, tokenizer_keys
from qtool.conversion.tokenizers.pipeline import LOWERCASE
from qtool.errors import Finding, QtoolError, listing
from qtool.formats.gguf.values import Keys, value_of
from qtool.models.architectures import ARCHITECTURES
from qtool.models.audit import Audit, audit_checkpoint, by_standard_name
from qtool.models.diffusion.families import FAMILY_TITLES
from qtool.models.identify import ARCHITECTURE_KEY, model_of_folder
from qtool.models.identify_tower import image_processor_settings, tower_of_folder
from qtool.models.roles import Role, role_of
from qtool.models.rules.architecture import Architecture
from qtool.models.sentence_transformers import sentence_pipeline
from qtool.models.side_files import SideFiles
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor

_TWO_STEPS = (
    "make a float GGUF file with llama.cpp's convert_hf_to_gguf.py, which qtool can then quantize"
)
_UNMERGED_LORA = re.compile(r"\.(base_layer|lora_[AB]|lora_embedding_[AB])\.")


def to_gguf(source: ModelFolder, edits: Mapping[str, str], vision: bool = True) -> list[Converted]:
    """The model's file, and then its vision tower's.

    `edits` are those of `--set`. They are not applied here, but may name the pre-tokenizer.
    """
    config, files = source.config, source.files
    if not config or files is None:
        raise QtoolError(
            "usage",
            "a GGUF file is a whole model, so the source must be another GGUF file, a Hugging Face "
            "folder with its config.json and tokenizer, or a diffusion model of one of these "
            f"families: {FAMILY_TITLES}",
        )
    model, tensors = model_and_tensors(source)
    audit = audit_checkpoint(model, tensors)
    converted = convert_tensors(model, tensors)
    findings = converted.findings
    findings += audit.findings() + model.obstacles() + _left_out(audit)
    if model.needs_newer_llama_cpp:
        message = f"the architecture '{model.name}' needs a llama.cpp that is newer than b9222"
        findings.append(Finding("newer_llama_cpp", "note", message))
    pre_tokenizer = split_type(edits.get(PRE, ""))[1]
    tokenizer, faults = tokenizer_keys(files, config, model.config.vocabulary, pre_tokenizer)
    findings += faults + _lost_lower_case(files, tokenizer)
    converted.keys = (
        {ARCHITECTURE_KEY: value_of(model.name), "general.type": value_of("model")}
        | sampling_keys(files, findings)
        | card_keys(files, config, _counts(model, converted.tensors), tokenizer, findings)
        | converted.keys
        | tokenizer
    )
    of_towers = {name: tensor for name, tensor in tensors.items() if model.spare(name) == "tower"}
    if not (vision and of_towers):
        return [converted]
    try:
        return [converted, *_projectors(source, model, of_towers, converted)]
    except QtoolError as error:
        raise QtoolError(error.code, f"{error.message}; {WITHOUT_VISION}") from None


def _projectors(
    source: ModelFolder, model: Architecture, tensors: dict[str, Tensor], converted: Converted
) -> list[Converted]:
    """The vision tower's file, if qtool knows the tower. `tensors` are those of all towers."""
    tower = tower_of_folder(source.config, model, source.files)
    if others := [t.name for name, t in tensors.items() if not (tower and tower.owns(name))]:
        written = "the text model and its vision tower are" if tower else "the text model is"
        message = f"only {written} written, without {listing(others)}"
        converted.findings.append(Finding("dropped", "warning", message))
    if not tower or len(others) == len(tensors):
        return []
    projector = to_projector(tower, tensors, converted)
    if not image_processor_settings(source.files):
        message = "there is no preprocessor_config.json, so images are scaled as is usual"
        projector.findings.append(Finding("vision", "note", f"{message} for this family"))
    return [projector]


def convert_tensors(model: Architecture, tensors: Mapping[str, Tensor]) -> Converted:
    """The model's own keys, and all its GGUF tensors whose sources are there in the right shape."""
    header = model.header()
    made = {
        name: replace(Tensor.plain(name, InMemory(values)), stored={})
        for name, values in header.tables.items()
    }
    converted, origins = forward_rules(model.layout, tensors)
    made |= converted
    for name, tensor in converted.items():
        if tensor.quantized and model.quantizer_rules.spares(name):  # so it must be floats
            data = Cast(tensor.data, "float32")
            made[name] = replace(tensor, data=data, type="float32", block_shape=None)

    def exact_blocks(name: str) -> Blocks:
        rule, sources = origins[name]
        return rule.exact_blocks(sources, name)

    names = {name: tuple(t.name for t in sources) for name, (_, sources) in origins.items()}
    findings = model.findings + header.findings
    return Converted(header.keys, made, names, exact_blocks, origins=origins, findings=findings)


def model_and_tensors(source: ModelFolder) -> tuple[Architecture, dict[str, Tensor]]:
    """The model, and its tensors by standard name, with a head only if it is not the embedding."""
    config = source.config
    if lora := [name for name in source.tensors if _UNMERGED_LORA.search(name)]:
        raise QtoolError(
            "unsupported",
            f"{listing(lora)} belongs to a LoRA that is unmerged, and its scale is not recorded; "
            "save the adapter alone, with its adapter_config.json, or merge it before saving",
        )
    if (model := model_of_folder(config, source.tensors, source.files)) is None:
        name = config.get("architectures") or config.get("model_type")
        known = sorted({v.model_type for each in ARCHITECTURES.values() for v in each.variants})
        message = f"qtool does not write the architecture {name!r:.80}, only {', '.join(known)}"
        raise QtoolError("unknown_architecture", f"{message}; {_TWO_STEPS}")
    tensors = by_standard_name(model, source.tensors)
    head, embedding = f"{model.head_module}.weight", f"{model.embedding_module}.weight"
    if head in tensors and embedding in tensors and _are_equal(tensors[head], tensors[embedding]):
        del tensors[head]
        model = type(model)(model.config | {"tie_word_embeddings": True}, tensors)
    return model, tensors


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """A trained head differs at once, so only a copy is read to its end."""
    if first is second:
        return True
    if first.shape != second.shape or first.problem or second.problem:
        return False
    a, b = first.data, second.data
    return all(np.array_equal(a.values(box), b.values(box)) for box in a.pieces())


def _left_out(audit: Audit) -> list[Finding]:
    findings = []
    if draft := audit.spare.get("draft"):
        message = f"left out draft layers that not every llama.cpp would load: {listing(draft)}"
        findings.append(Finding("dropped", "note", message))
    if head := audit.spare.get("head"):
        message = f"left out what plays no part in an embedding: {listing(head)}"
        findings.append(Finding("dropped", "note", message))
    return findings


def _lost_lower_case(files: SideFiles, tokenizer: Keys) -> list[Finding]:
    """sentence-transformers can lower the text's case before the tokenizer sees it."""
    pipeline = sentence_pipeline(files)
    if not pipeline or not pipeline.lower_case:
        return []
    if (described := describe_keys(tokenizer)) and LOWERCASE in described.rules.normalizers:
        return []
    message = "sentence_bert_config.json has do_lower_case, which llama.cpp cannot do for this"
    return [Finding("tokenizer", "error", f"{message} tokenizer")]


def _counts(model: Architecture, tensors: dict[str, Tensor]) -> tuple[int, int, int]:
    """The values that every token uses, those of one expert, and the number of experts."""
    experts = model.config.experts
    stacked = sum(t.size for name, t in tensors.items() if role_of(name) is Role.STACKED_EXPERTS)
    return sum(t.size for t in tensors.values()) - stacked, stacked // max(experts, 1), experts
