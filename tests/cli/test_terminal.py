"""What all commands have in common in a terminal, and what a pipe gets instead."""

import io
import re
from contextlib import nullcontext

import numpy as np
import pytest

from qtool import files, kernels
from qtool.cli import progress
from qtool.cli.ordering import sort_layers
from qtool.cli.output import Printer
from qtool.scheduler import activity
from qtool.scheduler import progress as progress_display
from tests.support.container_files import normal
from tests.support.helpers import SAMPLES, refused, run, write_safetensors
from tests.support.terminal import Terminal, on_screen

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
FLOAT, INT8 = SAMPLES / "float.safetensors", SAMPLES / "int8.safetensors"


@pytest.fixture
def layers():
    """Thirty layers, in the order in which the safetensors library saves them: sorted as text."""
    names = (f"model.layers.{n}.mlp.{part}.weight" for n in range(30) for part in ("up", "down"))
    return write_safetensors("layers.safetensors", dict.fromkeys(sorted(names), normal(4, 32)))


def test_each_stage_of_work_is_labelled_with_its_file(layers):
    labels = []
    token = progress_display.set(lambda total: labels.append(activity.get()) or nullcontext())
    try:
        files.quantize(layers, "q.safetensors", max_bits=8)
        files.compare(layers, "q.safetensors", html="report.html")
        files.check("q.safetensors")
        files.inspect(layers, stats=True)
        files.show("q.safetensors::model.layers.0.mlp.up.weight")
    finally:
        progress_display.reset(token)
    assert [label for label in dict.fromkeys(labels) if "checksums" not in label] == [
        "Trying types on layers.safetensors",
        "Writing q.safetensors",
        "Comparing q.safetensors with layers.safetensors",
        "Drawing report.html",
        "Checking q.safetensors",
        "Reading layers.safetensors",
        "Reading q.safetensors",
    ]


@pytest.mark.parametrize("columns", [80, 120])
def test_a_bar_shows_its_label_as_text_on_one_line(columns, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", -1)
    name = f"{'long-' * 20}[bold].safetensors"
    shown = on_screen("quantize", FLOAT, name, columns=columns, stream="stderr")
    bars = [line for line in shown if "%" in line]
    assert bars and all(len(line) <= columns for line in bars)
    assert all(re.match(r"Writing l.*….*\[bold\]\.safetensors .{10} +\d+%", line) for line in bars)


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_messages_break_between_words_and_a_pipe_gets_one_line(columns):
    arguments = "quantize", FLOAT, "out.safetensors", "--type", "nonsense"
    shown = on_screen(*arguments, columns=columns, status=2, stream="stderr")
    (piped,) = refused(*arguments).splitlines()
    assert len(shown) > 2 and all(len(line) <= columns for line in shown)
    assert " ".join(shown).split() == piped.split()


def test_a_path_that_is_wider_than_the_terminal_stays_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    Printer(screen := Terminal()).line("wrote ", path := "/a-long/path" * 5, " at last")
    assert screen.getvalue() == f"wrote\n  {path}\n  at last\n"
    Printer(pipe := io.StringIO()).line("wrote ", path, " at last")
    assert pipe.getvalue() == f"wrote {path} at last\n"


@pytest.mark.parametrize("options", [("--max-bits", 8), ("--type", "int8")])
def test_a_dry_run_folds_its_layers_in_a_terminal(layers, options):
    arguments = "quantize", layers, "out.safetensors", "--dry-run", *options
    shown = on_screen(*arguments)
    assert len(shown) < 16 and "model.layers.{0..29}" in shown
    assert any(line.startswith("  .mlp.up.weight") for line in shown)
    assert len(run(*arguments).out.splitlines()) == 62


@pytest.mark.parametrize("command", [("inspect", INT8, "--stats"), ("compare", FLOAT, INT8)])
def test_a_table_names_the_columns_that_it_leaves_out(command):
    narrow, wide = (on_screen(*command, columns=columns) for columns in (80, 200))
    left_out = [title for title in wide[0].split() if title not in narrow[0].split()]
    assert left_out and f"No room for {', '.join(left_out)}; a pipe gets every column" in narrow
    assert not any("No room" in line for line in wide)
    assert set(left_out) < set(run(*command).out.splitlines()[0].split())


@pytest.mark.parametrize("dst", ["out.safetensors", "out/"])
@pytest.mark.parametrize(
    "options",
    [
        ("--type", "Q4_K_M"),
        ("--type", "q8_0"),
        ("--type", "IQ2_M"),
        ("--max-bits", 5, "--choose-from", "Q4_K,Q6_K"),
        ("--rules", {"*": {"type": "Q4_K_M"}}),
    ],
)
def test_a_gguf_type_for_another_file_says_just_that(dst, options):
    message = refused("quantize", FLOAT, dst, *options)
    assert "a DST that ends in .gguf" in message and "int" not in message


def test_an_option_given_twice_must_agree():
    command = "quantize", FLOAT, "out.safetensors", "--dry-run"
    message = refused(*command, "--type", "int4", "--type=int8")
    assert "--type is given more than once, as 'int4', 'int8'" in message
    assert "--min-sqnr is given" in refused(
        "compare", FLOAT, INT8, *["--min-sqnr", "1", "--min-sqnr", "2"]
    )
    run(*command, "--type", "int4", "--type", "int4", "-q", "--quiet")
    run(*command, "--include", "embed.*", "--include", "*.weight")
    # What only looks like an option is not one.
    assert "matches no tensor" in refused(*command, "--include", "--type", "--type", "int4")
    assert "Usage" in run("quantize", "--help").out


@pytest.mark.parametrize("command", ["inspect", "compare", "quantize"])
def test_layers_are_listed_by_number(layers, command):
    more = {"inspect": (), "compare": (layers,), "quantize": ("out.safetensors",)}[command]
    piped = run(command, layers, *more).out
    assert re.findall(r"layers\.(\d+)\.mlp\.up", piped) == list(map(str, range(30)))
    listed = run(command, layers, *more, "--json").json["tensors"]
    assert listed[4]["name"] == "model.layers.10.mlp.down.weight"  # JSON has the file's order


def test_sorting_moves_only_the_tensors_of_a_stack():
    names = "z b.10.w b.10.e.10.w b.10.e.9.w b.2.w b.2.a fc10 fc2 v.10.w v.2.w a"
    expected = "z b.2.w b.2.a b.10.w b.10.e.9.w b.10.e.10.w fc10 fc2 v.2.w v.10.w a"
    sort_layers(tensors := [{"name": name} for name in names.split()])
    assert [tensor["name"] for tensor in tensors] == expected.split()
    sort_layers([{"name": "0." * 5000}] * 2)


def test_a_long_job_says_once_that_numpy_is_in_use(backend, monkeypatch):
    source = write_safetensors("in.safetensors", {"w": np.ones((64, 64), np.float32)})
    command = "quantize", source, "out.safetensors", "--max-bits", 6
    assert "NumPy" not in run(*command).err
    monkeypatch.setattr(progress, "_LONG_JOB_BYTES", 1000)
    messages = run(*command).err
    assert messages.count("NumPy backend") == (kernels.backend() == "numpy")
    assert messages.startswith("qtool: note: the NumPy") == (backend == "numpy")
    assert "NumPy" not in run(*command, "--quiet").err
