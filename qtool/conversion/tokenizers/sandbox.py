"""Renders a chat template in Jinja's sandbox. It runs as a script, in a process of its own.

The sandbox keeps a template from Python's insides, but not from looping for ever or filling the
memory. A process can be limited, and ended. The request is JSON on the standard input, and so is
the answer on the standard output.
"""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS, _BYTES, _LONGEST_TEXT = 3, 200 << 20, 1 << 18


class _GenerationTag(Extension):
    """transformers' `{% generation %}`, which only marks the assistant's part for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    """transformers' environment, with a fixed date so that two renderings can be compared."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = datetime(2025, 1, 1).strftime
    return environment


def _answer(source: str, contexts: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        template = _environment().from_string(source)
    except TemplateSyntaxError as error:
        return {"syntax_error": f"line {error.lineno}: {error.message!s:.200}"}
    texts: list[str | None] = []
    for context in contexts:
        try:
            text = template.render(context)
        except MemoryError:
            raise
        except Exception:  # a template may turn down any conversation, in any way
            text = None
        if text and len(text) > _LONGEST_TEXT:
            raise MemoryError
        texts.append(text)
    return {"texts": texts}


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: _CPU_SECONDS}
        for kind, most in (limits | {resource.RLIMIT_DATA: _BYTES}).items():
            with suppress(ValueError, OSError):  # the limit is lower already, or is not supported
                resource.setrlimit(kind, (most, most))
    json.dump(_answer(*json.load(sys.stdin)), sys.stdout)
