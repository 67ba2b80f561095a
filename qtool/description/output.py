"""Holding what a command is about to write to the tests of `check`."""

from collections.abc import Iterable

from qtool.conversion.tokenizers.description import UNREADABLE
from qtool.description.checking import check_description, check_tensors, misfitting_tensors
from qtool.description.reading import Description, GgufDescription
from qtool.errors import Finding
from qtool.formats.gguf.writing import SPLIT_KEYS


def converted_faults(output: Description, reported: Iterable[Finding]) -> list[Finding]:
    """For a model that is made from a folder for another runtime. Every error is a refusal.

    Conversion has `reported` faults in the folder's own terms, and these are not repeated.
    """
    codes = {finding.code for finding in reported if finding.severity == "error"}
    return [found for found in _alarms(output) if found.code not in codes]


def copied_faults(source: Description) -> list[Finding]:
    """For a model whose description stays as it is. Its faults are only warnings."""
    return [_as_copied(found) for found in _alarms(source) if found.severity == "error"]


def rewritten_faults(source: GgufDescription, output: GgufDescription) -> list[Finding]:
    """For a GGUF file made from another. An error that `--set` or `--unset` brings is a refusal.

    One that the source has too is a warning, so that a file can be repaired step by step.
    """
    edited = {
        key
        for key in source.keys.keys() | output.keys.keys()
        if source.keys.get(key) != output.keys.get(key) and key not in SPLIT_KEYS
    }
    if not edited:
        return copied_faults(source)
    if not (after := _alarms(output)):
        return []
    before = _alarms(source)
    hidden = _hidden_codes(source)
    misfits = misfitting_tensors(source), misfitting_tensors(output)
    has_no_new_misfit = misfits[0] and misfits[1] and misfits[1] <= misfits[0]

    def is_brought(fault: Finding) -> bool:
        if fault in before or (fault.code == "tensors" and has_no_new_misfit):
            return False
        return fault.code not in hidden or any(key in fault.message for key in edited)

    return [
        found if is_brought(found) else _as_copied(found)
        for found in after
        if found.severity == "error" or found not in before
    ]


def _alarms(description: Description) -> list[Finding]:
    findings = check_description(description, with_types=False)
    return [found for found in findings if found.severity != "note"]


def _hidden_codes(source: GgufDescription) -> set[str]:
    """The kinds of fault that cannot all be seen in the source until another is repaired."""
    hidden = set()
    if source.states_a_model and any(found.code == "settings" for found in check_tensors(source)):
        hidden |= {"settings", "tensors"}
    if source.tokenizer is None or source.tokenizer.kind == UNREADABLE:
        hidden |= {"tokenizer", "stop_tokens", "chat_template"}
    return hidden


def _as_copied(fault: Finding) -> Finding:
    if fault.severity != "error":
        return fault
    return Finding(fault.code, "warning", f"as in the source, {fault.message}")
