"""Results as a notebook shows them."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_MOST_ROWS, _MOST_FINDINGS = 40, 10


def page(result: Mapping[str, Any]) -> str:
    facts = {"ok": result["ok"], **result["summary"]}
    findings = [*result.get("findings", ()), *result.get("notes", ())]
    items = [f"{found['severity']}: {found['message']}" for found in findings[:_MOST_FINDINGS]]
    items += [f"and {len(findings) - len(items):,} more"] * (len(findings) > len(items))
    notes = f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>" if items else ""
    return table([facts]) + notes + table(result.get("candidates") or result["tensors"])


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Of many rows the first, with those that failed ahead of the others."""
    if not rows:
        return ""
    shown = list(rows)
    if len(rows) > _MOST_ROWS:
        shown = sorted(rows, key=lambda row: row.get("ok", True))[:_MOST_ROWS]
    keys = dict.fromkeys(key for row in shown for key, value in row.items() if _text(value))
    head = "".join(f"<th>{escape(key)}</th>" for key in keys)
    cells = ("".join(f"<td>{escape(_text(row.get(key)))}</td>" for key in keys) for row in shown)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    more = f"<p>and {len(rows) - len(shown):,} more</p>" if len(rows) > len(shown) else ""
    # Those classes keep a name with dollar signs from being set as mathematics.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{more}"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return value.get("message") or ", ".join(f"{k}: {_text(v)}" for k, v in value.items())
    if isinstance(value, list):
        if all(isinstance(item, Mapping) for item in value):
            return "; ".join(map(_text, value))
        return f"[{', '.join(map(_text, value[:8]))}{', …' if len(value) > 8 else ''}]"
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
