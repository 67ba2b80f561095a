"""The manual's examples run and print what it shows, and its links lead somewhere."""

import doctest
import os
import re
import shlex
import shutil
import subprocess

import pytest

from qtool.cli.app import app
from tests.project import reference
from tests.support.helpers import QTOOL, ROOT, SAMPLES, needs_posix, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {".tflite": "tflite", ".gguf": "gguf", ".onnx": "onnx", "qtool trace": "ai_edge_litert"}


def pages_with(text):
    pages = [page for page in PAGES if text in page.read_text("utf-8")]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)


def words(text):
    return " ".join(text.split())


def require_packages(commands):
    for sign, module in NEEDS.items():
        if sign in commands:
            pytest.importorskip(module)


@pages_with("```console")
def test_console_examples(page, checkout):
    """A command that is meant to fail ends in `# exits 1`; `...` stands for output left out."""
    needs_posix("bash")
    text = page.read_text("utf-8")
    require_packages("\n".join(re.findall(r"^\$ .*", text, re.M)))
    prelude = f'set -o pipefail; qtool() {{ {shlex.join(QTOOL)} "$@"; }}\n'
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for block in re.findall(r"```console\n(.*?)```", text, re.S):
        for example in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, shown = re.fullmatch(r"((?:.*\\\n)*.*)\n((?s:.*))", example).groups()
            if "| jq" in command and not shutil.which("jq"):
                continue
            done = subprocess.run(
                ["bash", "-c", prelude + command],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            status = re.search(r"# exits (\d)", command)
            assert done.returncode == (int(status[1]) if status else 0), command + done.stdout
            for part in re.split(r"\.\.\.|…|\n", shown):
                assert words(part) in words(done.stdout), f"{command}\n{done.stdout}"


@pages_with("```pycon")
def test_python_examples(page, checkout):
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed


@pytest.mark.parametrize("name", reference.COMMANDS)
def test_examples_in_help(name, checkout):
    """Those after a `$` need a model of the user's, so are only parsed."""
    text = run(name, "--help").out.replace("\\\n", "")
    examples = re.findall(r"^ +(\$ )?qtool (.*)$", text, re.M)
    assert examples
    require_packages(text[text.index("Example") :])
    for prompt, example in examples:
        command, *arguments = shlex.split(example)
        if prompt:
            app.get_command(None, command).make_context(command, arguments)
        else:
            run(command, *arguments)


@pytest.mark.parametrize("name", reference.GENERATED)
def test_generated_pages_are_current(name):
    written = (ROOT / "docs" / name).read_text("utf-8")
    assert words(written) == words(reference.page(name)), reference.__doc__


@pages_with("](")
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_shell_completion():
    typed = {
        "_QTOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": "qtool compare --min",
        "COMP_CWORD": "2",
    }
    done = subprocess.run(QTOOL, env=os.environ | typed, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "plain,--min-sqnr\n"
