"""A vision tower as the contents of an `mmproj` file, and as its share of a folder."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from qtool.arrays import Cast, crop, reshape, whole
from qtool.arrays.boxes import replace_axis
from qtool.conversion.converted import Converted, GgufFile, Restored
from qtool.conversion.tensors import forward_rules, restore_rules
from qtool.conversion.tokenizers.keys import TOKENS
from qtool.conversion.tokenizers.packing import unpack_texts
from qtool.errors import Finding, QtoolError, listing
from qtool.formats.gguf.values import Keys, plain_values, value_of
from qtool.jsontext import Json
from qtool.models.audit import audit_projector, audit_tower
from qtool.models.gguf_names import EMBEDDING
from qtool.models.identify import ARCHITECTURE_KEY
from qtool.models.identify_tower import fitting_variants, tower_of_gguf
from qtool.models.rules.tower import CLIP, TEXT, Tower, is_of_audio
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor

#: The keys of the model that describe its projector too.
_SHARED_KEYS = ("general.name", "general.basename", "general.finetune", "general.license")
#: What `config.json` states of the whole model, and not only of its language model.
_OF_THE_WHOLE = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
WITHOUT_VISION = "--no-vision leaves the vision tower out"


def to_projector(tower: Tower, tensors: Mapping[str, Tensor], model: Converted) -> Converted:
    """`tensors` are the checkpoint's, by standard name. `model` is the language model's file."""
    header = tower.header()
    findings = header.findings + audit_tower(tower, tensors).findings()
    made, origins = forward_rules(tower.rules, tensors)
    numbers = _token_numbers(model.keys, tower.embedding_rows.values())
    for name, token in tower.embedding_rows.items():
        if token not in numbers:
            message = f"the vision tower needs the token {token!r}, which the tokenizer lacks"
            findings.append(Finding("tokenizer", "error", message))
        elif embedding := model.tensors.get(EMBEDDING):
            made[name] = _row(embedding, numbers[token], name)
    half = _half_precision(made.values())
    made = {name: _as(t, tower.dtype_of(name, t.shape, half)) for name, t in made.items()}
    keys = {ARCHITECTURE_KEY: value_of(CLIP), "general.type": value_of("mmproj")}
    keys |= {key: model.keys[key] for key in _SHARED_KEYS if key in model.keys}
    return Converted(
        keys=keys | header.keys,
        tensors=made,
        source_names={name: tuple(t.name for t in each.sources) for name, each in origins.items()},
        exact_blocks=_no_blocks,
        file_prefix="mmproj-",
        findings=[
            each._replace(message=f"{each.message}; {WITHOUT_VISION}")
            if each.severity == "error"
            else each
            for each in findings
        ],
    )


def _half_precision(tensors: Collection[Tensor]) -> str:
    """The 16-bit dtype that loses least. Scaled codes may need the range of bfloat16."""
    sizes = Counter[str]()
    for tensor in tensors:
        sizes["float16" if tensor.type in ("float16", "float32") else "bfloat16"] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="float16")


def _as(tensor: Tensor, dtype: str) -> Tensor:
    is_right = tensor.type == dtype and not tensor.quantized
    data = tensor.data if is_right else Cast(tensor.data, dtype, advice=WITHOUT_VISION)
    return replace(Tensor.plain(tensor.name, data), file=tensor.file)


def _row(matrix: Tensor, number: int, name: str) -> Tensor:
    row = crop(matrix.data, replace_axis(whole(matrix.shape), 0, number, number + 1))
    return Tensor.plain(name, reshape(Cast(row, "float32"), matrix.shape[1:]))


def _no_blocks(name: str) -> Blocks:
    raise QtoolError("inexact", "a vision tower is written as floats")


def _token_numbers(keys: Keys, texts: Collection[str]) -> dict[str, int]:
    if not texts or TOKENS not in keys or keys[TOKENS].type != "string[]":
        return {}
    wanted = set(texts)
    return {text: n for n, text in enumerate(unpack_texts(keys[TOKENS])) if text in wanted}


def add_tower(restored: Restored, keys: Keys, projector: GgufFile) -> None:
    """Make a restored language model a part of the multimodal one. The projector must fit it."""
    reading = tower_of_gguf(projector.keys, projector.tensors)
    assert reading
    tower, header = reading.tower, reading.header
    audit = audit_projector(tower, projector.tensors)
    audit.absent = [name for name in audit.absent if name not in tower.embedding_rows]  # not needed
    findings = header.findings + audit.findings() + header.unknown_key_faults()
    if audio := list(filter(is_of_audio, projector.tensors)):
        message = f"the audio tower is left out of the folder: {listing(audio)}"
        findings.append(Finding("dropped", "warning", message))
    restored.findings += [f._replace(message=f"{projector.label}: {f.message}") for f in findings]

    tensors, source_names = restore_rules(tower.rules, projector.tensors)
    tensors, source_names = restored.tensors | tensors, restored.source_names | source_names
    restored.tensors = {}
    for name, tensor in tensors.items():
        tensor.name = tower.saved_name(name)
        restored.tensors[tensor.name] = tensor
    restored.source_names = {tower.saved_name(name): of for name, of in source_names.items()}

    of_the_whole = {name: value for name, value in restored.config.items() if name in _OF_THE_WHOLE}
    text = restored.config.get(TEXT, restored.config) | of_the_whole
    text = {name: value for name, value in text.items() if name != "architectures"}
    variants = fitting_variants(plain_values(keys), plain_values(projector.keys))
    variant = next((v for v in variants if v.text_model_type == text["model_type"]), variants[0])
    numbers = _token_numbers(keys, tower.token_settings.values())
    restored.config = (
        {"architectures": [variant.classes[0]], "model_type": variant.model_type}
        | of_the_whole
        | {name: numbers[text] for name, text in tower.token_settings.items() if text in numbers}
        | reading.config
        | {TEXT: text | reading.config[TEXT] | {"model_type": variant.text_model_type}}
    )
    _add_processor(restored.files, tower)


def _add_processor(files: dict[str, bytes], tower: Tower) -> None:
    documents: dict[str, Json] = tower.processor_files()
    if stored := files.get("tokenizer_config.json"):
        settings = json.loads(stored) | {"processor_class": tower.processor_class}
        if tower.named_tokens:
            settings["extra_special_tokens"] = dict(tower.named_tokens)
        documents["tokenizer_config.json"] = settings
    for name, document in documents.items():
        files[name] = f"{json.dumps(document, indent=2, ensure_ascii=False)}\n".encode()
