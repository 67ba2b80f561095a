"""What a command tells the user beside its result, and which faults `--allow` lets pass."""

from collections.abc import Iterable

from qtool.errors import Finding, QtoolError, Severity, suggest

#: The codes of the faults that `--allow` can turn into warnings.
ALLOWABLE = ("settings", "tokenizer", "stop_tokens", "chat_template", "tensors", "gguf_names")

#: `--allow`: a code, codes with commas between them, or several of either.
Allow = str | Iterable[str] | None

_MOST_FAULTS_NAMED = 3


class Notes:
    """The notes and warnings of one command, in the order in which they were made.

    Code that finds a fault which `--allow` covers does not raise. It returns a `Finding` of
    severity "error", which goes to `enforce` if the command writes, or to `graded` if it judges.
    """

    def __init__(self, allow: Allow = None) -> None:
        self.allowed = _allowed_codes(allow)
        self.findings: list[Finding] = []

    def add(self, code: str, severity: Severity, message: str) -> None:
        self.findings.append(Finding(code, severity, message))

    def relay(self, findings: Iterable[Finding]) -> None:
        """Pass on findings that do not stop this command. An error among them becomes a warning."""
        for code, severity, message in findings:
            self.add(code, "note" if severity == "note" else "warning", message)

    def graded(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings, with each allowed error as a warning. Other allowable ones name the flag.

        Nothing is noted: this is for a command whose result lists the findings.
        """
        return [self._graded(finding) for finding in findings]

    def _graded(self, finding: Finding) -> Finding:
        if finding.severity != "error" or finding.code not in ALLOWABLE:
            return finding
        if finding.code in self.allowed:
            return finding._replace(severity="warning")
        return finding._replace(message=f"{finding.message}; --allow {finding.code} accepts this")

    def enforce(self, findings: Iterable[Finding], place: str = "") -> None:
        """Refuse to go on if any finding is an error that is not allowed. Note all the others.

        `place` is the file that a refusal names.
        """
        findings = list(dict.fromkeys(findings))
        faults = [f for f in findings if f.severity == "error" and f.code not in self.allowed]
        for fault in faults:
            if fault.code not in ALLOWABLE:
                raise QtoolError(fault.code, fault.message, place)
        if faults:
            reasons = [fault.message for fault in faults[:_MOST_FAULTS_NAMED]]
            if len(faults) > len(reasons):
                reasons.append(f"and {len(faults) - len(reasons):,} more")
            codes = ",".join(dict.fromkeys(fault.code for fault in faults))
            message = "; ".join([*reasons, f"to go on all the same, add --allow {codes}"])
            raise QtoolError(faults[0].code, message, place)
        self.relay(findings)


def _allowed_codes(allow: Allow) -> frozenset[str]:
    given = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    texts = [str(text) for text in given if text is not None]
    codes = [word.strip().lower().replace("-", "_") for text in texts for word in text.split(",")]
    for code in filter(None, codes):
        if code not in ALLOWABLE:
            message = f"--allow takes {', '.join(ALLOWABLE)}; not '{code}'"
            raise QtoolError("usage", message + suggest(code, ALLOWABLE))
    return frozenset(filter(None, codes))
