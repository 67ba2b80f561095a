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


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_screen(*arguments, columns=80, status=0, stream="stdout"):
    """The lines that a terminal of this width shows, less colours and cursor movements."""
    out, other = Terminal(), io.StringIO()
    stdout, stderr = (out, other) if stream == "stdout" else (other, out)
    environment = mock.patch.dict(os.environ, COLUMNS=str(columns), LINES="50", TERM="xterm")
    with environment, redirect_stdout(stdout), redirect_stderr(stderr):
        assert invoke(list(map(str, arguments))) == status
    text = re.sub(r"\x1b\[[0-9;?]*[mhlAK]", "", out.getvalue())
    return [line.rstrip() for line in text.splitlines()]
