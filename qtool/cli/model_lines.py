"""The lines in which `inspect` tells of a model, and of a GGUF file's keys."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from qtool.cli.output import Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record

_LONGEST_VALUE = 100  # characters of a key's value in a terminal
_MOST_STOPS = 6


def print_model(out: Printer, model: "Record") -> None:
    for label, text in _facts(model):
        out.line(Styled(f"{label + ':':15}", "bold"), text)


def _facts(model: "Record") -> Iterator[tuple[str, str]]:
    sizes = [
        model.layers and counted(model.layers, "layer"),
        model.width and f"width {model.width:,}",
        model.heads and counted(model.heads, "head"),
        model.experts and counted(model.experts, "expert"),
    ]
    yield "architecture", ", ".join(filter(None, [model.architecture or "not stated", *sizes]))
    if model.context:
        yield "context", counted(model.context, "token")
    if (tokenizer := model.tokenizer) is None:
        yield "tokenizer", "none"
        return
    traits = [
        tokenizer.kind,
        counted(tokenizer.tokens, "token"),
        tokenizer.pre_tokenizer and f"pre-tokenizer {tokenizer.pre_tokenizer}",
        tokenizer.adds_bos and "adds BOS",
        tokenizer.adds_eos and "adds EOS",
    ]
    yield "tokenizer", ", ".join(filter(None, traits))
    stops = tokenizer.stop_tokens[:_MOST_STOPS]
    if more := len(tokenizer.stop_tokens) - len(stops):
        stops.append(f"and {more:,} more")
    yield "stop tokens", " ".join(stops) or "none"
    yield "chat template", "yes" if tokenizer.chat_template else "none"


def print_keys(out: Printer, keys: Mapping[str, Any]) -> None:
    """Each value is JSON, so that it takes one line. A terminal gets the start of a long one."""
    for key, value in keys.items():
        if isinstance(value, dict):
            text = f"({value['length']:,} long)"
        else:
            text = json.dumps(value, ensure_ascii=False)
        if out.is_terminal and len(text) > _LONGEST_VALUE:
            text = f"{text[:_LONGEST_VALUE]}... (--json has all of it)"
        out.line(Styled(key, "cyan"), " = ", text)
