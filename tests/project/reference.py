"""Writes the generated parts of the manual: python -m tests.project.reference"""

import click

from qtool.cli.app import COMMANDS, app
from qtool.models.architectures import ARCHITECTURES
from tests.support.helpers import ROOT

MARK = "<!-- The rest is generated from the code by: python -m tests.project.reference -->\n"


def commands():
    root = click.Context(app, info_name="qtool", terminal_width=100, **app.context_settings)
    for name in COMMANDS:
        command = app.get_command(root, name)
        yield name, command, click.Context(command, root, name)


def help_texts():
    return "".join(
        f"\n## {name}\n\n```text\n{ctx.get_help()}\n```\n" for name, _, ctx in commands()
    )


def architecture_table():
    lines = [
        "",
        "| `general.architecture` | `model_type` in `config.json` | Remarks |",
        "|---|---|---|",
    ]
    for name, architecture in sorted(ARCHITECTURES.items()):
        remarks = {
            "vision tower": any(variant.tower for variant in architecture.variants),
            "draft layers": getattr(architecture, "most_drafts", 0) > 0,
            "needs the newer llama.cpp": architecture.needs_newer_llama_cpp,
        }
        types = ", ".join(dict.fromkeys(f"`{each.model_type}`" for each in architecture.variants))
        said = ", ".join(remark for remark, applies in remarks.items() if applies)
        lines.append(f"| `{name}` | {types} | {said} |")
    return "\n".join(lines) + "\n"


GENERATED = {"reference.md": help_texts, "models.md": architecture_table}


def page(name):
    """A page of the manual as it should be."""
    written = (ROOT / "docs" / name).read_text("utf-8").partition(MARK)[0]
    return written + MARK + GENERATED[name]()


if __name__ == "__main__":
    for name in GENERATED:
        (ROOT / "docs" / name).write_text(page(name), "utf-8")
