"""What holds for a folder's tensors, whatever its architecture."""

import re
from collections import defaultdict
from collections.abc import Iterator

from qtool.description.layers import absent_layers
from qtool.description.reading import FolderDescription
from qtool.errors import Finding, listing
from qtool.models.config import values_of
from qtool.models.identify import model_of_folder
from qtool.models.kinds import layer_of, stack_of
from qtool.models.rules.architecture import Architecture

#: What models call their list of layers.
_STACKS = ("layers", "layer", "h", "blocks", "block")
_MOST_COUNTED = 4096
_WRAPPER = re.compile(r"(_orig_mod|module|base_model\.model)\.")
_CLASSIFIER = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)$")


def ungathered_weights(folder: FolderDescription) -> list[str]:
    """DeepSpeed's ZeRO-3 leaves each parameter with the shape [0] unless it is gathered first."""
    return [
        name
        for name, tensor in folder.tensors.items()
        if tensor.shape == (0,) and name.endswith(".weight")
    ]


def ungathered_fault(names: list[str]) -> Finding:
    message = (
        f"the shape of {listing(names)} is [0], as ZeRO-3 leaves weights that were not gathered; "
        "save the model again, or rebuild it with DeepSpeed's zero_to_fp32.py"
    )
    return Finding("tensors", "error", message)


def wrapper_faults(folder: FolderDescription) -> Iterator[Finding]:
    """A model that is saved while compiled or distributed has the wrapper's name in its own."""
    matches = [_WRAPPER.match(name) for name in folder.tensors]
    if all(matches) and (first := matches[0]):
        message = f"every name starts with '{first[0]}', so transformers would find no weight"
        yield Finding("tensors", "warning", f"{message}; writing GGUF drops that prefix")


def trunk_of_classifier(folder: FolderDescription) -> Architecture | None:
    """The model under a classifier's head, if qtool knows its architecture."""
    classes = folder.config.get("architectures")
    if not (isinstance(classes, list) and classes and _CLASSIFIER.search(str(classes[0]))):
        return None
    config = folder.config | {"architectures": None, "tie_word_embeddings": True}
    return model_of_folder(config, folder.tensors)


def tensor_faults(folder: FolderDescription) -> Iterator[Finding]:
    """For an architecture that has no rules of its own here."""
    yield from _absent_layers(folder)
    yield from _absent_head(folder)


def _absent_layers(folder: FolderDescription) -> Iterator[Finding]:
    count = folder.outline.layers or 0
    stacks: dict[str, list[int]] = defaultdict(list)
    for name in folder.tensors:
        if (stack := stack_of(name)).rpartition(".")[2] in _STACKS:
            stacks[stack].append(layer_of(name) or 0)
    # A model with `block_configs` has been pruned, and may have layers that do nothing.
    is_complete = any(len({n for n in layers if n < count}) == count for layers in stacks.values())
    if not stacks or is_complete or "block_configs" in folder.config:
        return
    stack = max(stacks, key=lambda stack: len(stacks[stack]))
    present = set(stacks[stack])
    last = min(max(present), count)
    absent = [n for n in range(min(count, len(present) + _MOST_COUNTED)) if n not in present]
    message = f"config.json gives {count:,} layers, but {absent_layers(stack, absent)}"
    # Some architectures run each layer several times, and count every time.
    may_repeat = absent[0] > last and count % len(present) == 0
    yield Finding("tensors", "warning" if may_repeat else "error", message)


def _absent_head(folder: FolderDescription) -> Iterator[Finding]:
    """An untied language model has two matrices that span the vocabulary."""
    classes = folder.config.get("architectures")
    is_causal = isinstance(classes, list) and any("ForCausalLM" in str(each) for each in classes)
    ties = values_of(folder.config, "tie_word_embeddings")
    if not is_causal or not ties or any(ties) or not (vocabulary := folder.outline.vocabulary):
        return
    tables = [name for name, tensor in folder.tensors.items() if vocabulary in tensor.shape]
    has_head = any("lm_head." in name for name in folder.tensors)
    has_embedding = any("lm_head." not in name for name in tables)
    if len(tables) == 1 and not (has_head and has_embedding):
        message = (
            "config.json says that the output head is not tied to the embedding, but only "
            f"'{tables[0]}' is stored; transformers would make up the other at random"
        )
        yield Finding("tensors", "error", message)
