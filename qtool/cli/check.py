"""`qtool check`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.findings import print_findings
from qtool.cli.output import Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Result


@click.command("check")
@common.path_argument("src")
@common.base_option
@common.params_option()
@common.cluster_option
@common.everywhere
def command(**options: Any) -> int:
    """Read a whole checkpoint and list what is wrong with it.

    Errors give status 1: damaged files, an index or config that disagrees with the tensors,
    tensors that cannot be decoded, NaN, scales that are not finite or erase their codes, and
    whatever would keep a model from loading, such as an absent tensor or a broken tokenizer.
    Warnings, such as saturated codes or all-zero weights, leave the status 0.

    \b
    Example:
      qtool check samples/int8.safetensors
    """
    from qtool.commands.check import check

    return common.perform(check, partial(render, only_errors=options["quiet"]), options)


def render(result: "Result", out: Printer, only_errors: bool = False) -> None:
    findings = [(None, finding) for finding in result.findings]
    findings += [(tensor.name, finding) for tensor in result.tensors for finding in tensor.findings]
    if only_errors:
        findings = [(name, finding) for name, finding in findings if finding.severity == "error"]
    print_findings(out, findings)
    if findings and out.is_terminal:
        out.line()
    summary = result.summary
    counts = [counted(n, what) for what in ("error", "warning") if (n := summary[f"{what}s"])]
    verdict = Styled("OK", "bold green") if result.ok else Styled("FAILED", "bold red")
    scope = f" in {counted(summary.tensors, 'tensor')} ({words.size(summary.bytes)})"
    out.line(verdict, ": ", " and ".join(counts) or "no problems", scope if result.tensors else "")
