"""The command line: exit status, and what a pipe and a terminal are shown."""

import io
import os
import pkgutil
import re
from contextlib import nullcontext
from contextvars import copy_context
from itertools import count

import numpy as np
import pytest

import qtool
from qtool.cli.compare import render
from qtool.cli.output import Printer
from qtool.commands.compare import compare
from qtool.errors import QtoolError
from qtool.scheduler import progress
from tests.support.helpers import SAMPLES, peak_megabytes, refused, run, write_safetensors
from tests.support.plain_quantization import causes, checkpoint, quantized, weights
from tests.support.terminal import on_screen

FLOAT, INT8, BROKEN = (SAMPLES / f"{name}.safetensors" for name in ("float", "int8", "broken"))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    def show(result, columns=80, **options):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("LINES", "24")
        monkeypatch.setenv("TERM", "dumb")
        render(result, Printer(terminal := Terminal()), **options)
        return terminal.getvalue()

    return show


def test_exit_status_and_json():
    assert run("compare", FLOAT, INT8, "--quiet").out == ""
    run("compare", FLOAT, INT8, "--min-sqnr", 50, status=1)
    result = run("compare", FLOAT, BROKEN, "--json", status=1).json
    assert (result["ok"], result["summary"]["failed"]) == (False, 3)
    found = sorted(code for entry in result["tensors"] for code in causes(entry))
    assert found == ["transposed", "wrong_scale", "wrong_zero_point"]
    error = run("compare", FLOAT, INT8, "--atol", "nan", "--json", status=2).json
    assert (error["ok"], error["error"]["code"]) == (False, "usage")


def test_quiet_lists_only_what_failed():
    entries = run("compare", FLOAT, BROKEN, "--json", status=1).json["tensors"]
    piped = run("compare", FLOAT, BROKEN, "-q", status=1).out
    shown = "\n".join(on_screen("compare", FLOAT, BROKEN, "-q", columns=200, status=1))
    for text in (piped, shown):
        assert [entry["name"] in text for entry in entries] == [not e["ok"] for e in entries]
        assert "FAILED: 3 of 9 tensors" in text


def test_a_pipe_gets_a_line_for_every_tensor(tmp_path):
    tensors = {f"{'long.' * 30}{i}": np.float32([i, 1]) for i in range(100)}
    path = write_safetensors(tmp_path / "a.safetensors", tensors)
    _, *rows, verdict = run("compare", path, path).out.splitlines()
    assert [row.split()[:2] for row in rows] == [[name, "exact"] for name in tensors]
    assert verdict == "OK: 100 tensors compared; all equal"


def test_a_tensor_that_cannot_be_decoded_stops_the_command(tmp_path):
    a = write_safetensors(tmp_path / "a.safetensors", {"w": weights((4, 6)), "x": np.ones(1)})
    parts = {"w": np.ones((4, 6), np.int8), "w_scale": np.ones(5, np.float32), "x": np.ones(1)}
    b = write_safetensors(tmp_path / "b.safetensors", parts)
    assert "b.safetensors: tensor 'w'" in refused("compare", a, b)
    run("compare", a, b, "--exclude", "w")


def test_a_parameter_that_is_bad_only_on_reading_names_its_side(tmp_path):
    a = write_safetensors(tmp_path / "a.safetensors", {"w": weights((4, 6))})
    b = write_safetensors(tmp_path / "b.safetensors", {"w": np.full((4, 6), 100, np.int8)})
    message = refused("compare", a, b, "--params-b", {"w": {"type": "int4", "scale": 1}})
    assert "b.safetensors: tensor 'w'" in message


def test_thousands_of_tensors_fit_one_screen(screen):
    kinds = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("up", "down")]
    w = weights((8, 32))
    q = quantized(w, 8, (1, 0))
    a = {f"model.layers.{i}.{kind}.weight": w for i in range(400) for kind in kinds}
    b = dict.fromkeys(a, q.tensor)
    b["model.layers.7.mlp.up_proj.weight"] = q.but(zero_point=q.zero_point + 1).tensor
    for layer in range(100, 200):
        b[f"model.layers.{layer}.self_attn.v_proj.weight"] = q.values * 0
    result = compare(checkpoint(a), checkpoint(b))
    text = screen(result)
    assert len(text.splitlines()) <= 24
    assert "first to fail: model.layers.7.mlp.up_proj.weight" in text
    assert "the zero point is off by one" in " ".join(text.split())
    assert "FAILED: 101 of 2,400 tensors (100 all_zero, 1 wrong_zero_point)" in text
    listed = screen(result, list_all=True)
    assert all(name in listed for name in a)


def test_names_stay_text(tmp_path, screen):
    names = ["[bold red]x[/]", "\x1b[2Jy", "two\nlines", ":smile:"]
    w = weights((8, 8))
    a = write_safetensors(tmp_path / "a.safetensors", dict.fromkeys(names, w))
    b = write_safetensors(tmp_path / "b.safetensors", dict.fromkeys(names, w.T))
    for text in (run("compare", a, b, status=1).out, screen(compare(a, b))):
        assert "\x1b" not in text
        for shown in ("[bold red]x[/]", r"\x1b[2Jy", r"two\nlines", ":smile:"):
            assert shown in text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong_scale", "transposed"])
def test_memory_is_bounded_on_a_large_faulty_tensor(fault, tmp_path):
    codes = np.random.default_rng(0).integers(-127, 128, (8192, 8192), np.int8)
    scale = np.float32([0.01])
    a = write_safetensors(tmp_path / "a.safetensors", {"w": codes * scale})
    wrong = (codes, scale * 3) if fault == "wrong_scale" else (codes.T, scale)
    b = write_safetensors(tmp_path / "b.safetensors", {"w": wrong[0], "w_scale": wrong[1]})
    assert peak_megabytes("compare", a, b, "--threads", 8, status=1) < 256
    assert causes(compare(a, b).tensors[0]) == [fault]


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize(
    ("parts", "params"),
    [
        (None, {}),
        ({"w": np.ones((4, 4), np.int8), "w_scale": np.ones(4, np.float32)}, {}),
        ({"w": np.ones((4, 4), np.int8), "w_scale": np.ones(3, np.float32)}, {}),
        ({"w": np.ones((4, 4), np.int8)}, {"type": "int8", "zero_point": 3}),
        ({"w": np.full((4, 4), 99, np.int8)}, {"type": "int4", "scale": 1}),
    ],
)
def test_advice_names_only_options_that_compare_has(tmp_path, parts, params, side):
    good = write_safetensors(tmp_path / "good.safetensors", {"w": weights((4, 4))})
    bad = write_safetensors(tmp_path / "w.raw", parts or {})
    if parts is None:
        bad.write_bytes(bytes(range(16)))
    else:
        bad = bad.rename(tmp_path / "bad.safetensors")
    options = [f"--params-{side}", {"w": params}] if params else []
    message = refused("compare", *(good, bad)[:: 1 if side == "b" else -1], *options)
    assert set(re.findall(r"--[a-z-]+", message)) == {f"--params-{side}"}, message


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("stage", [1, 2], ids=["measuring", "plotting"])
def test_a_source_that_is_overwritten_meanwhile_stops_the_command(tmp_path, side, stage):
    w = weights((64, 64))
    a = write_safetensors(tmp_path / "a.safetensors", {"w": w})
    b = write_safetensors(tmp_path / "b.safetensors", {"w": w.astype(np.float16)})
    path, stages = {"a": a, "b": b}[side], count(1)

    def overwrite(total):
        if next(stages) == stage:
            with path.open("r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(bytes(4))
            os.utime(path, (0, 0))  # the clock may not have ticked since it was written
        return nullcontext()

    (context := copy_context()).run(progress.set, overwrite)
    with pytest.raises(QtoolError, match=f"{path.name}: the file changed while it was being read"):
        context.run(compare, a, b, html=tmp_path / "r.html")
    assert sorted(tmp_path.iterdir()) == [a, b]


def test_no_module_takes_the_name_of_a_public_function():
    """Importing `qtool.NAME` would replace the function of that name."""
    modules = {module.name for module in pkgutil.iter_modules(qtool.__path__)}
    assert modules & set(qtool.__all__) == {"files"}
