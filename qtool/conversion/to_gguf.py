"""A Hugging Face model as the keys and tensors of a GGUF file."""

import re
from collections.abc import Mapping

from qtool.conversion.arranging import TWO_STEPS, arrange, table
from qtool.conversion.card import card_keys, sampling_keys
from qtool.conversion.converted import Converted, ModelFolder
from qtool.conversion.edits import split_type
from qtool.conversion.tokenizers import PRE, tokenizer_keys
from qtool.errors import Finding, QtoolError
from qtool.formats.gguf.values import plain_values, value_of
from qtool.models.architectures import ARCHITECTURES, architecture_of
from qtool.models.gguf_names import EMBEDDING, HEAD, Naming
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Tensor

#: sentence-transformers' ways of making one vector of many, with llama.cpp's numbers for them.
_POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}


def to_gguf(source: ModelFolder, edits: Mapping[str, str], vision: bool = True) -> list[Converted]:
    """The model's file, and then its vision tower's.

    `edits` are those of `--set`. They are not applied here, but may name the pre-tokenizer.
    """
    findings: list[Finding] = []
    if not source.config or source.files is None:
        raise QtoolError(
            "usage",
            "a GGUF file is a whole model, so the source must be another GGUF file, or a Hugging "
            "Face folder with its config.json and tokenizer",
        )
    config, tensors, folder = source.config, source.tensors, source.files
    if (found := architecture_of(config)) is None:
        name = config.get("architectures") or config.get("model_type")
        known = ", ".join(kind for model in ARCHITECTURES.values() for kind in model.variants)
        message = f"qtool does not write the architecture {name!r:.80}, only {known}"
        raise QtoolError("unknown_architecture", f"{message}; {TWO_STEPS}")
    model, settings = found
    numbers = model.hyperparameters(settings)
    findings += [
        Finding("runs_differently", "warning", f"llama.cpp will run this model differently: {how}")
        for how in numbers.ignored
    ]
    own = {f"{model.name}.{k}": value_of(v) for k, v in (numbers.keys | _pooling(folder)).items()}
    # A class such as LlamaModel has no head, and serves for embeddings.
    is_headless = bool(re.search(r"(?<!Head)Model\b", str(config.get("architectures"))))
    is_tied = is_headless or bool(settings.get("tie_word_embeddings", True))
    arranged = arrange(Naming(model, plain_values(own)), tensors, is_tied, findings)
    made = {name: table(name, values) for name, values in numbers.tables.items()}
    made |= {name: one.tensor(name) for name, one in arranged.items()}
    size = made[EMBEDDING].shape[0]
    if HEAD not in made and not is_headless and "tie_word_embeddings" not in settings:
        message = "the embedding will serve as the absent output head, though config.json is silent"
        findings.append(Finding("tied", "warning", message))
    if HEAD in made and made[HEAD].shape != made[EMBEDDING].shape:
        raise QtoolError("shape", "the output head and the embedding differ in shape")
    if settings.count("vocab_size", size) != size:
        raise settings.wrong("vocab_size", f"{size}, the number of rows of the embedding")
    tokenizer, faults = tokenizer_keys(folder, config, size, split_type(edits.get(PRE, ""))[1])
    findings += faults
    keys = {"general.architecture": value_of(model.name), "general.type": value_of("model")}
    keys |= sampling_keys(folder, findings)
    keys |= card_keys(folder, config, _counts(made), tokenizer, findings) | own | tokenizer
    names = {name: one.source_names() for name, one in arranged.items()}
    return [Converted(keys, made, names, lambda name: arranged[name].blocks(), findings=findings)]


def _counts(tensors: dict[str, Tensor]) -> tuple[int, int, int]:
    """The values that every token uses, those of one expert, and the number of experts."""
    stacks = [tensor for tensor in tensors.values() if len(tensor.shape) == 3]
    experts, stacked = stacks[0].shape[0] if stacks else 0, sum(stack.size for stack in stacks)
    return sum(t.size for t in tensors.values()) - stacked, stacked // max(experts, 1), experts


def _pooling(folder: SideFiles) -> dict[str, int]:
    given = folder.json("1_Pooling/config.json")
    if not given:
        return {}
    chosen = [key for key, value in given.items() if key.startswith("pooling_mode_") and value]
    mode = str(given.get("pooling_mode") or "+".join(key.split("_")[2] for key in chosen))
    if mode not in _POOLINGS or len(chosen) > 1 or "pooling_mode_mean_sqrt_len_tokens" in chosen:
        message = f"llama.cpp has no pooling like that of 1_Pooling/config.json ({mode})"
        raise QtoolError("unsupported", message)
    return {"pooling_type": _POOLINGS[mode]}
