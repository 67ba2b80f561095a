"""Holding a model's tensors and its tokenizer against its description."""

import re
from collections.abc import Iterator
from math import prod

from qtool.conversion import tokenizers
from qtool.description import folder_rules, gguf_rules
from qtool.description.reading import (
    Description,
    FolderDescription,
    GgufDescription,
    is_whole_model,
    settings_faults,
)
from qtool.description.towers import tower_faults
from qtool.errors import Finding, listing
from qtool.models.audit import Audit, audit_checkpoint, audit_gguf, by_standard_name
from qtool.models.kinds import layer_of
from qtool.models.rules.architecture import Architecture

#: The module of a mixture's routed experts, as transformers and MLX call it.
_OF_EXPERTS = re.compile(r"\.(experts|switch_mlp)\.")


def check_description(description: Description, *, with_types: bool = True) -> list[Finding]:
    """What the runtime would refuse is an error. What published models do too is not.

    `with_types` is false for a model whose tensors have yet to be given their types.
    """
    is_whole = is_whole_model(description)
    findings = check_tensors(description) if is_whole else []
    if is_whole and with_types and isinstance(description, GgufDescription):
        findings += gguf_rules.type_faults(description)
    is_sensible = all(finding.code != "settings" for finding in findings)
    if is_sensible and (is_whole or isinstance(description, GgufDescription)):
        with settings_faults(findings):
            findings += tower_faults(description)
    if tokenizer := description.tokenizer:
        findings += tokenizers.check(tokenizer, description.embedding_rows if is_whole else None)
    return findings


def check_tensors(description: Description) -> list[Finding]:
    """The settings and tensors of a whole model."""
    findings: list[Finding] = []
    with settings_faults(findings):
        if isinstance(description, GgufDescription):
            findings += _gguf_faults(description)
        else:
            findings += _folder_faults(description)
    return findings


def misfitting_tensors(file: GgufDescription) -> set[str]:
    """Those that are absent, left over or misshapen, as far as the file's keys let that be told."""
    with settings_faults([]):
        if not any(gguf_rules.key_faults(file)) and file.reading:
            audit = audit_gguf(file.reading.model, file.tensors, file.reading.header.known)
            return {*audit.absent, *audit.left_over, *(each.name for each in audit.misshapen)}
    return set()


def _gguf_faults(file: GgufDescription) -> Iterator[Finding]:
    yield from gguf_rules.tensor_limit_faults(file)
    yield from (key_faults := list(gguf_rules.key_faults(file)))
    if any(fault.code == "settings" for fault in key_faults):
        return  # what the tensors should be is then not known
    if file.reading is None:
        yield from gguf_rules.tensor_faults(file)
        return
    model, _, header = file.reading
    yield from header.load_errors
    if header.load_errors:
        return
    audit = audit_gguf(model, file.tensors, header.known)
    left_over = [name for name in audit.left_over if not gguf_rules.EXTRA_HEAD.fullmatch(name)]
    biases = list(filter(gguf_rules.OPTIONAL_BIAS.fullmatch, left_over))
    audit.left_over = [name for name in left_over if name not in biases]
    yield from audit.findings()
    if biases:
        message = f"no config of the architecture '{model.name}' implies {listing(biases)}"
        yield Finding("tensors", "warning", f"{message}, so llama.cpp may not take it")


def _folder_faults(folder: FolderDescription) -> Iterator[Finding]:
    if ungathered := folder_rules.ungathered_weights(folder):
        yield folder_rules.ungathered_fault(ungathered)
        return
    yield from folder_rules.wrapper_faults(folder)
    if (model := folder.model or folder_rules.trunk_of_classifier(folder)) is None:
        yield from folder_rules.tensor_faults(folder)
        return
    audit = audit_checkpoint(model, by_standard_name(model, folder.tensors))
    _excuse_other_forms(audit, model, folder)
    left_over, audit.left_over = audit.left_over, []
    yield from audit.findings()
    if model is not folder.model:  # what is outside a classifier's layers is its own head
        left_over = [name for name in left_over if layer_of(name) is not None]
    if left_over:
        message = f"the model that config.json describes has no place for {listing(left_over)}"
        yield Finding("tensors", "warning", f"{message}, so a loader leaves that out")


def _excuse_other_forms(audit: Audit, model: Architecture, folder: FolderDescription) -> None:
    """Each runtime stacks, fuses and names experts in its own way, and all their values count."""
    shapes = {name: shape for rule in model.rules for name, shape in rule.sources.items()}
    absent = {name for name in audit.absent if _OF_EXPERTS.search(name)}
    stored = {name for name in audit.left_over if _OF_EXPERTS.search(name)}
    if sum(prod(shapes[name]) for name in absent) == sum(folder.tensors[n].size for n in stored):
        audit.absent = [name for name in audit.absent if name not in absent]
        audit.left_over = [name for name in audit.left_over if name not in stored]
