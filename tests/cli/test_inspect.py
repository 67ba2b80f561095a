import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.helpers import SAMPLES, run, write_safetensors
from tests.support.terminal import HOSTILE_NAMES, on_screen

RNG = np.random.default_rng(1)


def statistics(tmp_path, tensors):
    path = write_safetensors(tmp_path / "t.safetensors", tensors)
    return run("inspect", path, "--stats", "--json").json["tensors"]


def expect(entry, values):
    values = np.asarray(values, np.float64)
    finite = values[np.isfinite(values)]
    assert (entry["min"], entry["max"]) == (finite.min(), finite.max())
    assert entry["mean"] == pytest.approx(finite.mean(), rel=1e-12, abs=1e-15)
    assert entry["std"] == pytest.approx(finite.std(), rel=1e-9)
    counts = [(values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()]
    assert [entry["zeros"], entry["nans"], entry["infinities"]] == counts


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_statistics_of_floats_leave_out_what_is_not_finite(tmp_path, backend, small_pieces, dtype):
    values = RNG.normal(3, 2, (37, 130))
    values[0], values[5, :3], values[9, 1] = np.nan, (np.inf, -np.inf, 0), -0.0
    [entry] = statistics(tmp_path, {"w": values.astype(dtype)})
    expect(entry, values.astype(dtype))


def test_statistics_are_of_real_values_and_not_of_codes(tmp_path, backend):
    codes = RNG.integers(0, 256, (300, 400), np.uint8)
    scale = RNG.uniform(0.1, 1, 300).astype(np.float32)
    [entry] = statistics(tmp_path, {"w": codes, "w_scale": scale, "w_zero_point": np.uint8(100)})
    expect(entry, (codes.astype(np.float32) - 100) * scale[:, None])


def test_a_small_spread_about_a_large_mean_survives(tmp_path, small_pieces):
    values = 1e9 + RNG.normal(0, 1, 5000)
    [entry] = statistics(tmp_path, {"w": values})
    assert entry["std"] == pytest.approx(values.std(), rel=1e-6)


def test_statistics_of_odd_tensors(tmp_path):
    ids, mask, scalar, empty, nan, huge = statistics(
        tmp_path,
        {
            "ids": np.array([2**62 + 1, -(2**62) - 1]),
            "mask": np.array([True, False, False, False]),
            "scalar": np.float32(2.5),
            "empty": np.zeros((0, 3), np.float32),
            "nan": np.full(3, np.nan, np.float32),
            "huge": np.array([1e308, -1e308]),
        },
    )
    assert (ids["min"], ids["max"]) == (-(2**62) - 1, 2**62 + 1)
    expect(mask, [1, 0, 0, 0])
    expect(scalar, [2.5])
    assert (empty["min"], empty["mean"], empty["zeros"]) == (None, None, 0)
    assert (nan["max"], nan["std"], nan["nans"]) == (None, None, 3)
    assert (huge["max"], huge["std"]) == (1e308, None)


def test_an_undecodable_tensor_is_listed_with_its_reason(tmp_path):
    tensors = {"bad": np.ones((4, 6), np.int8), "bad_scale": np.ones(5, np.float32)}
    bad, good = statistics(tmp_path, tensors | {"good": np.ones(2, np.float32)})
    assert (bad["min"], bad["nans"], good["min"]) == (None, None, 1)
    lines = run("inspect", tmp_path / "t.safetensors").out.splitlines()
    assert lines[1].startswith("bad ") and "a scale of shape [5]" in lines[1]
    assert "1 cannot be decoded" in lines[-1]
    assert "a scale of shape [5]" in " ".join(on_screen("inspect", tmp_path / "t.safetensors"))


@pytest.fixture
def model(tmp_path):
    tensors = {"model.embed_tokens.weight": np.ones((64, 8), np.float32)}
    for layer in range(12):
        stem = f"model.layers.{layer}"
        tensors[f"{stem}.post_attention_layernorm.weight"] = np.full(8, layer, np.float32)
        for expert in range(5):
            tensors[f"{stem}.experts.{expert}.w1.weight"] = np.ones((4, 8), np.int8)
            tensors[f"{stem}.experts.{expert}.w1.weight_scale"] = np.ones((4, 1), np.float32)
    return write_safetensors(tmp_path / "model.safetensors", tensors)


def test_a_pipe_gets_one_line_for_each_tensor(model):
    header, *rows, summary = run("inspect", model).out.splitlines()
    assert header.split() == ["name", "type", "shape", "blocks", "layout", "bits", "size"]
    assert len(rows) == 73
    assert rows[-1].split() == [
        "model.layers.11.experts.4.w1.weight",
        "int8",
        "4x8",
        "1x8",
        "handmade",
        "12",
        "48B",
    ]
    assert summary.startswith("73 tensors") and "60 quantized" in summary


def test_a_terminal_gets_the_layers_folded(model):
    lines = on_screen("inspect", model)
    assert [line.split() for line in lines[2:5]] == [
        ["model.layers.{0..11}"],
        [".experts.*.w1.weight", "(60)", "int8", "4x8", "1x8", "12", "2.88kB"],
        [".post_attention_layernorm.weight", "float32", "8", "-", "32", "384B"],
    ]
    assert len(lines) == 8
    assert len(on_screen("inspect", model, "--all", columns=120)) == 73 + 4


def test_a_folded_row_has_the_statistics_of_all_its_tensors(model):
    lines = on_screen("inspect", model, "--stats")
    [row] = [line.split() for line in lines if "layernorm" in line]
    assert row[-5:] == ["0", "11", "5.5", f"{np.arange(12).std():.3g}", "8.3%"]
    assert max(map(len, lines)) <= 80


def test_tensors_that_do_not_fold_are_cut_to_the_largest(tmp_path):
    tensors = {"x" * (n % 7) + chr(0x100 + n): np.ones(n, np.float32) for n in range(100)}
    lines = on_screen("inspect", write_safetensors(tmp_path / "t.safetensors", tensors))
    assert [int(line.split()[2]) for line in lines[1:41]] == list(range(60, 100))
    assert lines[41] == "and 60 smaller tensors; --all lists them"


def test_activations_follow_the_tensors_with_the_input_first():
    pytest.importorskip("tflite")
    lines = run("inspect", SAMPLES / "device" / "model.tflite").out.splitlines()
    header, first = lines[lines.index("") + 1 :][:2]
    assert header.split() == ["activation", "type", "shape", "scale", "zero_point"]
    assert first.split() == ["input", "int8", "1x12x12x3", "0.00798", "-3"]


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text(tmp_path, name):
    path = write_safetensors(tmp_path / "t.safetensors", {name: np.float32([math.nan, 1])})
    escaped = name.encode("unicode_escape").decode()
    for command, status in (("inspect", 0), ("show", 0), ("check", 1)):
        piped = run(command, path, status=status).out.splitlines()
        for lines in (piped, on_screen(command, path, columns=200, status=status)):
            assert any(escaped in line for line in lines)
            assert all(line.isprintable() for line in lines)
