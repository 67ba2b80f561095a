"""Hand-made files, `--params`, and the cases in which dequantize must not guess."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support import scalar_arithmetic
from tests.support.helpers import (
    SAMPLES,
    assert_same,
    read_metadata,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

IN, OUT = "in.safetensors", "out.safetensors"
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
CODES = np.random.default_rng(0).integers(-128, 128, (4, 8)).astype(np.int8)
ROWS = np.array([0.5, 0.1, 0.03, 7], F)


def dequantized(tensors, *options):
    run("dequantize", write_safetensors(IN, tensors), OUT, *options)
    return read_safetensors(OUT)


def refusal(tensors, *options):
    message = refused("dequantize", write_safetensors(IN, tensors), OUT, *options)
    assert not Path(OUT).exists()
    return message


@pytest.mark.parametrize("separator", "_./")
@pytest.mark.parametrize(
    ("scale", "zero"),
    [("scale", "zero_point"), ("scales", "zero_points"), ("scale", "zp"), ("scale", "offset")],
)
def test_parameters_beside_the_codes(separator, scale, zero):
    tensors = {f"w{separator}{zero}": np.int8(3), "w": CODES, f"w{separator}{scale}": ROWS}
    result = dequantized(tensors)
    assert list(result) == ["w"]
    assert_same(result["w"], (CODES.astype(F) - 3) * ROWS[:, None])


def test_bare_parameters_in_a_file_with_one_other_tensor():
    np.savez("in.npz", data=CODES, scale=0.1, zero_point=-5)
    run("dequantize", "in.npz", "out.npy")
    assert_same(np.load("out.npy"), (CODES.astype(F) + 5) * F(0.1))


@pytest.mark.parametrize(
    ("scale_shape", "block_shape", "options"),
    [
        ((), (4, 8), []),
        ((1,), (4, 8), []),
        ((8,), (4, 1), []),
        ((4, 1), (1, 8), []),
        ((4, 2), (1, 4), []),
        ((2, 4), (2, 2), []),
        ((4, 8), (1, 1), []),
        ((4, 3), (1, 3), ["--group-size", 3]),
        ((2, 8), (3, 1), ["--group-size", 3, "--axis", 0]),
        ((2, 2), (3, 5), ["--block-shape", "3,5"]),
    ],
)
def test_blocks(scale_shape, block_shape, options):
    scale = np.random.default_rng(1).uniform(0.1, 1, scale_shape).astype(F)
    grid = scale.reshape([-(-n // b) for n, b in zip(CODES.shape, block_shape, strict=True)])
    result = dequantized({"w": CODES, "w_scale": scale}, *options)
    assert_same(result["w"], CODES * scalar_arithmetic.spread(grid, CODES.shape, block_shape))


def test_a_vector_that_fits_two_axes_needs_axis():
    tensors = {"w": CODES[:, :4], "w_scale": ROWS}
    assert "--axis" in refusal(tensors)
    assert_same(dequantized(tensors, "--axis", 1)["w"], CODES[:, :4] * ROWS)
    listed = run("inspect", IN, "--json").json["tensors"]
    assert [(t["name"], t["findings"][0]["code"]) for t in listed] == [("w", "ambiguous")]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"w_scale": np.ones(5, F)}, "shape [5]"),
        ({"w_scale": np.ones((4, 3), F)}, "--group-size"),
        ({"w_scale": F(1), "w.scale": F(2)}, "'w_scale', 'w.scale'"),
        ({"w_scale": np.uint8(127)}, "stored as uint8"),
        ({"w_scale": ROWS, "w_zero_point": np.ones(3, np.int8)}, "zero point has shape [3]"),
        ({"w_scale": F(1), "w_zero_point": F(0.5)}, "not a whole number"),
        ({"w_scale": F(1), "w_zero_point": np.int32(300)}, "-128 to 127"),
        ({"w_scale": F(1), "w_zero_point": np.int32(128)}, "opposite sign: try -128"),
        ({"w_zero_point": np.int8(1)}, "no scale"),
        ({"w_scale": F([1, 2, np.nan, 3])}, "a scale is nan"),
        ({"w_scale": F(1e37)}, "overflow float32"),
        ({}, "--cast all"),
        ({"x": np.ones(3, F)}, "--exclude"),
    ],
)
def test_what_cannot_be_applied_is_refused(extra, words):
    message = refusal({"w": CODES, **extra})
    assert words in message and f"{IN}: tensor 'w'" in message


def test_integers_without_parameters():
    mask = np.array([0, 1, 1], np.uint8)
    mixed = {"w": CODES, "w_scale": F(2), "mask": mask, "ids": np.arange(3)}
    assert "'mask'" in run("dequantize", write_safetensors(IN, mixed), OUT).err
    assert_same(read_safetensors(OUT)["mask"], mask)
    Path(OUT).unlink()
    given = ["--params", {"w": {"scale": 2}}]
    assert "'mask'" in refusal({"w": CODES, "mask": mask}, *given)
    assert_same(dequantized({"w": CODES, "mask": mask}, *given, "--exclude", "mask")["mask"], mask)
    cast = dequantized(mixed | {"flags": mask.astype(bool)}, "--cast", "all")
    assert {name: a.dtype for name, a in cast.items()} == dict.fromkeys(cast, np.dtype(F))
    assert cast["flags"].tolist() == cast["mask"].tolist() == [0, 1, 1]


def test_flags_describe_only_what_lacks_parameters():
    tensors = {"a": CODES, "b": CODES, "b_scale": F(3), "ids": np.arange(4, dtype=np.int32)}
    result = dequantized(tensors | {"x": ROWS}, "--scale", "0.5,1,2,4", "--axis", 0)
    assert_same(result["a"], CODES * np.array([[0.5], [1], [2], [4]], F))
    assert_same(result["b"], CODES * F(3))
    assert_same(result["ids"], tensors["ids"])
    assert_same(result["x"], ROWS)


def test_a_scale_that_nothing_needs_is_pointed_out():
    assert "unused" in run("dequantize", SAMPLES / "int8.safetensors", OUT, "--scale", 2).err
    write_safetensors(IN, {"w": CODES, "w_scale": F(3)})
    assert "unused" in run("dequantize", IN, OUT, "--scale", 2).err


def test_params_name_stored_tensors_and_the_first_match_wins():
    params = {"w": {"scale": "s", "zero_point": "z", "permute": [1, 0]}, "*": {"scale": 4}}
    result = dequantized({"w": CODES, "v": CODES, "s": ROWS, "z": np.int8(1)}, "--params", params)
    assert sorted(result) == ["v", "w"]
    assert_same(result["w"], ((CODES.astype(F) - 1) * ROWS[:, None]).T)
    assert_same(result["v"], CODES * F(4))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"w": {"scael": 1}}, "did you mean 'scale'"),
        ({"x*": {"scale": 1}}, "matches no tensor"),
        ({"w": {"scale": "nowhere"}}, "'nowhere' is not a stored tensor"),
        ({"w": {"scale": 0}}, "scale of 0"),
        ({"w": {"scale": 1e60}}, "float32"),
        ({"w": {"scale": 1, "type": "uint8"}}, "stored as int8"),
        ({"w": {"scale": 1, "type": "int4"}}, "outside int4's range"),
        ({"w": {"type": "qsymm8"}}, "no scale"),
        ({"w": {"type": "qsymm8", "scale": 1, "zero_point": 3}}, "symmetric"),
        ({"w": {"scale": 1, "shape": [5, 5]}}, "[5, 5]"),
        ({"w": {"scale": 1, "permute": [0, 0]}}, "permute"),
        ({"scale": 1}, "globs with settings"),
        ('{"w": {"scale": 1,}}', "not valid JSON"),
        ("absent.json", "absent.json"),
    ],
)
def test_bad_params(params, words):
    assert words in refusal({"w": CODES}, "--params", params)


def test_packed_codes_described_by_params():
    packed = np.array([[0x21, 0x0F], [0x87, 0x03]], np.uint8)
    params = {"w": {"type": "int4", "scale": 0.5}}
    assert "`shape`" in refusal({"w": packed}, "--params", params)
    params["w"]["shape"] = [2, 3]
    result = dequantized({"w": packed}, "--params", params)
    assert result["w"].tolist() == [[0.5, 1, -0.5], [3.5, -4, 1.5]]


def test_an_int32_scale_of_zero_is_a_plain_cast():
    codes = np.array([-(2**31), 16777217, 5], np.int32)
    assert_same(dequantized({"b": codes, "b_scale": F(0)})["b"], codes.astype(F))


def test_fp8_is_cast_unless_a_scale_is_implied():
    weight = np.array([[0.5, -448]], FP8)
    assert_same(dequantized({"m.weight": weight})["m.weight"], weight.astype(F))
    Path(OUT).unlink()
    stray = {"m.weight": weight, "n.weight_scale_inv": F(2)}
    assert "no scale" in refusal(stray)
    Path("config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert "m.weight" in refusal({"m.weight": weight})


def test_auto_dtype():
    tensors = {"w": CODES, "w_scale": F(1), "a": np.ones(9, BF16), "b": np.ones(8, np.float16)}
    assert dequantized(tensors)["w"].dtype == BF16
    Path("config.json").write_text('{"text_config": {"torch_dtype": "float16"}}')
    assert dequantized(tensors)["w"].dtype == np.float16
    run("dequantize", SAMPLES / "int8.safetensors::embed.weight", OUT)
    assert read_safetensors(OUT)["embed.weight"].dtype == BF16


def test_other_tensors_and_metadata_pass_through():
    odd = np.array([0x7FC1, 0xFFFF, 0x8000], np.uint16).view(BF16)
    others = {"nan": odd, "double": np.array([0.1]), "empty": np.ones((0, 3), F), "on": np.True_}
    write_safetensors(IN, {"w": CODES, "w_scale": F(1), **others}, {"author": "é\n"})
    run("dequantize", IN, OUT, "--dtype", "F16")
    result = read_safetensors(OUT)
    assert all(result[name].tobytes() == array.tobytes() for name, array in others.items())
    assert read_metadata(OUT) == {"author": "é\n", "format": "pt"}
    run("dequantize", IN, OUT, "--dtype", "f16", "--cast", "floats")
    assert [read_safetensors(OUT)[name].dtype for name in others] == [np.float16] * 3 + [bool]


def test_overflow():
    tensors = {"w": np.array([127, -127, 1], np.int8), "w_scale": F(1000), "x": F([np.inf])}
    half = ["--dtype", "float16", "--cast", "floats"]
    assert "--overflow" in refusal(tensors, *half)
    capped = dequantized(tensors, *half, "--overflow", "saturate")
    assert (capped["w"].tolist(), capped["x"].tolist()) == ([65504, -65504, 1000], [65504])
    assert dequantized(tensors, *half, "--overflow", "inf")["w"].tolist() == [np.inf, -np.inf, 1000]


def test_a_file_with_nothing_quantized_is_copied_with_a_note():
    assert "nothing" in run("dequantize", SAMPLES / "float.safetensors", OUT).err
    assert Path(OUT).read_bytes() == (SAMPLES / "float.safetensors").read_bytes()
    assert run("dequantize", SAMPLES / "float.safetensors", OUT, "--quiet")[1:] == ("", "")


@pytest.mark.parametrize("handmade", [False, True])
def test_what_a_partial_run_leaves_quantized_is_still_described(handmade):
    source = SAMPLES / "int8.safetensors"
    if handmade:
        source = write_safetensors(IN, read_safetensors(source))
    run("dequantize", source, "part.safetensors", "--include", "*.mlp.*", "--exclude", "*.1.*")
    listed = run("inspect", "part.safetensors", "--json").json["tensors"]
    assert sum(t["type"] == "int8" for t in listed) == 5
    run("dequantize", "part.safetensors", "rest.safetensors")
    run("dequantize", source, OUT)
    assert Path("rest.safetensors").read_bytes() == Path(OUT).read_bytes()


def test_a_dry_run_validates_and_writes_nothing():
    summary = run("dequantize", SAMPLES / "int8.safetensors", OUT, "--dry-run", "--json").json[
        "summary"
    ]
    assert not list(Path().iterdir())
    run("dequantize", SAMPLES / "int8.safetensors", OUT)
    assert summary["bytes"] == Path(OUT).stat().st_size
    assert "matches no tensor" in refused("dequantize", OUT, IN, "--dry-run", "--include", "mlp")


def test_errors_as_json():
    error = run("dequantize", "absent.npz", OUT, "--json", status=2).json
    assert error == {
        "ok": False,
        "error": {"code": "not_found", "message": "absent.npz: No such file or directory"},
    }
    assert run("dequantize", "--json", "--bogus", status=2).json["error"]["code"] == "usage"


@pytest.mark.parametrize("axis", [0, 1])
def test_axis_is_for_the_scales_that_do_not_tell_their_own(axis):
    square, shapes = CODES[:, :4].copy(), {"column": (4, 1), "row": (1, 4), "vector": (4,)}
    tensors = {"bias": CODES[0], "bias_scale": np.array(2, F)}
    for name, shape in shapes.items():
        tensors |= {name: square, f"{name}_scale": ROWS.reshape(shape)}
    result = dequantized(tensors, "--axis", axis)
    assert_same(result["column"], square * ROWS[:, None])
    assert_same(result["row"], square * ROWS)
    assert_same(result["vector"], result["row" if axis else "column"])
    assert_same(result["bias"], CODES[0] * F(2))


def test_a_column_of_parameters_is_never_taken_for_a_row():
    tensors = {"w": CODES[:, :4].copy(), "w_scale": ROWS[:, None]}
    assert "needs [1, 4]" in refusal(tensors, "--params", {"w": {"axis": 1}})
    assert "needs [4, 1]" in refusal(tensors | {"w_zero_point": CODES[:1, :4].copy()})


@pytest.mark.parametrize("stray", ["l.weight_zeros", "l.zero_point", "zero_point"])
def test_a_zero_point_under_another_name_is_pointed_out(stray):
    write_safetensors(IN, {"l.weight": CODES, "l.weight_scale": ROWS, stray: np.int8(3)})
    params = run("dequantize", IN, OUT).err.partition("--params '")[2].partition("'")[0]
    assert json.loads(params) == {"l.weight": {"zero_point": stray}}
    assert not run("dequantize", IN, OUT, "--params", params).err
    assert_same(read_safetensors(OUT)["l.weight"], (CODES.astype(F) - 3) * ROWS[:, None])


def test_a_scale_for_a_lone_array_is_applied_or_explained():
    np.save("list.npy", np.array([1, 2], np.int64))
    run("dequantize", "list.npy", "out.npy", "--scale", 0.5)
    assert np.load("out.npy").tolist() == [0.5, 1]
    assert "unused" in run("dequantize", "list.npy", OUT, "--scale", 1, "--type", "qasymm8").err
    np.save("codes.npy", CODES)
    message = refused("dequantize", "codes.npy", OUT, "--scale", 1, "--type", "qasymm8")
    assert "stored as int8, so the scale given for qasymm8" in message
