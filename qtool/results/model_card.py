"""The result of `evaluate` as a Markdown table, for a model card."""

import re

from qtool.results import evaluation_rows as rows
from qtool.results.records import Record, Result

#: Characters with a meaning in Markdown or HTML. An underscore within a word has none.
_MARKUP = re.compile(r"[^\w ./()+,=-]|(?<![^\W_])_|_(?![^\W_])")


def markdown_table(result: Result, reference: str) -> str:
    candidates = rows.largest_first(result)
    figures = rows.figure_columns(candidates[0])
    names = rows.short_names([reference, *(entry.source for entry in candidates)])
    unit_bytes, unit = rows.size_unit(result)

    def row(name: str, entry: Record) -> list[str]:
        bits = "-" if entry.bits_per_value is None else f"{entry.bits_per_value:.2f}"
        size = f"{entry.bytes / unit_bytes:,.{2 if unit == 'GB' else 1}f} {unit}"
        return [name, size, bits, *(figure.cell(entry) for figure in figures)]

    table = [
        [
            "File",
            "Size",
            "Bits",
            *(figure.title[0].upper() + figure.title[1:] for figure in figures),
        ],
        [":--", *["--:"] * (2 + len(figures))],
        row(f"{_escaped(names[reference])} (reference)", result.summary),
        *(row(_escaped(names[entry.source]) + _remark(entry), entry) for entry in candidates),
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", _caption(result), ""])


def _escaped(text: str) -> str:
    """Character references are text wherever they stand, even in a table's cell."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)


def _remark(entry: Record) -> str:
    codes = dict.fromkeys(each.code for each in entry.findings if each.severity == "error")
    return f" (differs in {', '.join(codes).replace('_', ' ')})" if codes else ""


def _caption(result: Result) -> str:
    runtimes = " and ".join(sorted({entry.runtime for entry in result.candidates}))
    meaning = (
        "Cosine is the mean similarity to the reference's embeddings; 1 is the same model."
        if "paragraphs" in result.summary
        else "KL is the mean divergence from the reference's predictions; 0 is the same model."
    )
    scored = rows.what_was_scored(result.summary)
    return f"Measured by `qtool evaluate`, in {runtimes}. {scored} {meaning}"
