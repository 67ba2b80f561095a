"""Lists of findings: every one on a line of its own in a pipe, a few of each kind in a terminal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qtool.cli.output import COLOURS, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record

_SEVERITIES = ("error", "warning", "note")
_SCREEN = 16  # findings, at about two lines each


def print_findings(out: Printer, findings: Iterable[tuple[str | None, "Record"]]) -> None:
    """Each finding comes with its tensor's name, or None if it is about whole files."""
    kinds: dict[tuple[str, str], list[tuple[str | None, str]]] = {}
    for name, finding in sorted(findings, key=lambda pair: _SEVERITIES.index(pair[1].severity)):
        kinds.setdefault((finding.severity, finding.code), []).append((name, finding.message))
    for (severity, code), found in kinds.items():
        shown = found[: max(3, _SCREEN // len(kinds))] if out.is_terminal else found
        for name, message in shown:
            if not out.is_terminal:
                out.line(f"{severity}  {code}  ", "" if name is None else f"{name}: ", message)
                continue
            label = Styled(f"{severity:9}", f"bold {COLOURS[severity]}")
            subject = Styled("" if name is None else f"{name}  ", "bold")
            out.line(label, subject, Styled(code, "dim"))
            out.indented(message, len(label.text))
        if hidden := len(found) - len(shown):
            more = counted(hidden, f"more {code} {severity}")
            out.line(" " * 9, Styled(f"and {more}; --json or a pipe lists them all", "dim"))
