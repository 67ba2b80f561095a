"""The differences between two descriptions, in any two formats. A is the reference."""

from collections.abc import Iterator

from qtool.conversion import tokenizers
from qtool.description.raw_settings import raw_differences
from qtool.description.reading import (
    Description,
    GgufDescription,
    is_whole_model,
    settings_faults,
)
from qtool.errors import Finding, Severity
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.keys import Setting, are_alike


def differences(a: Description, b: Description) -> list[Finding]:
    """One that changes the output is an error. Names, licences and sampling defaults are none."""
    findings: list[Finding] = []
    are_models = is_whole_model(a) and is_whole_model(b)
    if are_models:
        findings += _of_settings(a, b)
    if a.tokenizer and b.tokenizer:
        findings += tokenizers.compare(a.tokenizer, b.tokenizer)
    elif a.tokenizer and are_models:
        findings.append(_absent_tokenizer(b))
    return findings


def _absent_tokenizer(b: Description) -> Finding:
    """A folder can borrow a tokenizer, and a GGUF file can say that it is to be given token ids."""
    is_needed = isinstance(b, GgufDescription) and "tokenizer.ggml.model" not in b.keys
    severity: Severity = "error" if is_needed else "warning"
    return Finding("tokenizer", severity, "A has a tokenizer, and B has none")


def _of_settings(a: Description, b: Description) -> list[Finding]:
    faults_of_a: list[Finding] = []
    faults_of_b: list[Finding] = []
    first, second = _model(a, "A", faults_of_a), _model(b, "B", faults_of_b)
    # A fault that B has only inherited is for `check` to find.
    if faults_of_a:
        return [fault._replace(severity="warning") for fault in faults_of_a]
    if faults_of_b:
        return faults_of_b

    findings: list[Finding] = []
    is_same_format = type(a) is type(b)
    if first and second:
        with settings_faults(findings):
            findings += _of_models(first, second, is_same_format)
            findings += _of_towers(a, b)
    findings += raw_differences(a, b)
    for side in () if is_same_format else (a, b):
        if isinstance(side, GgufDescription) and side.reading:
            # These are llama.cpp's habits, and keys for which no config has a setting.
            stated = side.reading.header.findings
            findings += [Finding("settings", "warning", finding.message) for finding in stated]
    return findings


def _model(side: Description, name: str, faults: list[Finding]) -> Architecture | None:
    with settings_faults(faults, prefix=f"in {name}, "):
        if isinstance(side, GgufDescription) and side.reading:
            errors = side.reading.header.load_errors
            faults += [error._replace(message=f"in {name}, {error.message}") for error in errors]
        if model := side.model:
            model.settings(model.config.context)
        return model
    return None


def _of_models(a: Architecture, b: Architecture, is_same_format: bool) -> Iterator[Finding]:
    if a.name != b.name:
        # Converters differ on which of llama.cpp's architectures suits some models.
        severity: Severity = "error" if is_same_format else "warning"
        message = f"the architecture is {a.name} in A, and {b.name} in B"
        yield Finding("settings", severity, message)
    if b.config.context > a.config.context:
        message = f"the context is {a.config.context:,} tokens in A, and {b.config.context:,} in B"
        yield Finding("settings", "note", message)
    context = min(a.config.context, b.config.context)
    of_b = {setting.name: setting for setting in b.settings(context)}
    for ours in a.settings(context):
        theirs = of_b.get(ours.name)
        if theirs is None or (ours.folded and not is_same_format):
            continue
        if not are_alike(ours.value, theirs.value):
            yield _difference(ours, theirs)


def _of_towers(a: Description, b: Description) -> Iterator[Finding]:
    for side in (a, b):
        if isinstance(side, GgufDescription):
            yield from side.projector_findings
    first, second = a.tower, b.tower
    if first and second:
        of_b = {setting.name: setting for setting in second.settings()}
        for ours in first.settings():
            if (theirs := of_b.get(ours.name)) and not are_alike(ours.value, theirs.value):
                yield _difference(ours, theirs)
    elif first or second:
        yield Finding("vision", "note", f"only {'A' if first else 'B'} has a vision tower")


def _difference(a: Setting, b: Setting) -> Finding:
    message = f"{a.name} is {_shown(a)} in A, and {_shown(b)} in B"
    if a.beyond_window:
        return Finding("settings", "warning", f"{message}, which matters beyond the window")
    return Finding("settings", "error", message)


def _shown(setting: Setting) -> str:
    return setting.shown or ("not set" if setting.value is None else f"{setting.value!r:.80}")
