"""The command line as a terminal sees it."""

import io
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from qtool.cli.app import invoke

#: Names that mean something to rich, to a terminal, to a shell pipeline or to a browser.
HOSTILE_NAMES = [
    "[bold red]markup[/] [/oops] :smile:",
    "escape\x1b[2J\x1b]0;title\x07",
    "two\nlines\r\u202e",
    "</script><img src=x onerror=\"document.title='owned'\">",
    "{{ 7 * 7 }} <!-- & ' \"",
]


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def on_screen(*arguments, columns=80, status=0):
    """The lines that a terminal of this width shows, with the colours taken out."""
    out = _Terminal()
    environment = mock.patch.dict(os.environ, COLUMNS=str(columns), LINES="50", TERM="xterm")
    with environment, redirect_stdout(out), redirect_stderr(io.StringIO()):
        assert invoke(list(map(str, arguments))) == status
    return [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", out.getvalue()).splitlines()]
