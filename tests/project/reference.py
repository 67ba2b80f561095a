"""Writes the generated part of docs/reference.md: python -m tests.project.reference"""

import click

from qtool.cli.app import COMMANDS, app
from tests.support.helpers import ROOT

PAGE = ROOT / "docs" / "reference.md"
MARK = "<!-- The rest is generated from --help by: python -m tests.project.reference -->\n"


def commands():
    root = click.Context(app, info_name="qtool", terminal_width=100, **app.context_settings)
    for name in COMMANDS:
        command = app.get_command(root, name)
        yield name, command, click.Context(command, root, name)


def page():
    sections = [f"\n## {name}\n\n```text\n{ctx.get_help()}\n```\n" for name, _, ctx in commands()]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
