import json
from pathlib import Path

import numpy as np
import pytest

import qtool
from tests.support import scalar_arithmetic
from tests.support.helpers import (
    SAMPLES,
    assert_same,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

FLOAT, INT8 = SAMPLES / "float.safetensors", SAMPLES / "int8.safetensors"
IN, OUT = "in.safetensors", "out.safetensors"
X = np.random.default_rng(0).normal(size=(6, 40)).astype(F)


def types_in(path):
    return {t["name"]: t["type"] for t in run("inspect", path, "--json").json["tensors"]}


def test_the_report_agrees_with_an_independent_calculation(backend, small_pieces):
    report = run("quantize", FLOAT, OUT, "--json").json
    source, stored = read_safetensors(FLOAT), read_safetensors(OUT)
    matrices = [entry for entry in report["tensors"] if entry["type"] == "int8"]
    assert [e["name"] for e in report["tensors"]] == list(types_in(FLOAT)) and len(matrices) == 7
    before = [source[entry["name"]].astype(F).ravel() for entry in matrices]
    after = [(stored[e["name"]] * stored[e["name"] + "_scale"]).ravel() for e in matrices]
    for entry, a, b in zip(matrices, before, after, strict=True):
        assert entry["sqnr_db"] == pytest.approx(scalar_arithmetic.sqnr(a, b), abs=1e-6)
    overall = scalar_arithmetic.sqnr(np.concatenate(before), np.concatenate(after))
    assert report["summary"]["sqnr_db"] == pytest.approx(overall, abs=1e-6)
    rows, values = sum(e["shape"][0] for e in matrices), sum(map(len, before))
    assert report["summary"]["bits_per_value"] == pytest.approx(8 + 32 * rows / values)


def test_rank_decides_what_is_selected():
    write_safetensors(IN, {"m": X, "v": X[0], "s": X[0, 0], "ids": np.arange(6).reshape(2, 3)})
    for options, expected in [
        ([], "m"),
        (["--min-rank", 1], "mv"),
        (["--min-rank", 0], "mvs"),
        (["--exclude", "m"], "vs"),
    ]:
        run("quantize", IN, OUT, *options)
        assert "".join(name for name, type in types_in(OUT).items() if type == "int8") == expected
    assert "rank 3" in refused("quantize", IN, OUT, "--min-rank", 3)


def test_rules_are_laid_over_the_flags():
    rules = {
        "*.down_proj.*": {"type": "int8", "axis": 0},
        "embed.*": {"type": "bfloat16"},
        "*.0.*": {"asymmetric": True},
    }
    Path("my rules.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(rules).encode())
    options = ["--type", "int4", "--group-size", 16, "--rules", "my rules.json"]
    planned = run("quantize", FLOAT, OUT, *options, "--dry-run", "--json").json
    assert not Path(OUT).exists()
    run("quantize", FLOAT, OUT, *options)
    listed = run("inspect", OUT, "--json").json["tensors"]
    by_name = {t["name"]: (t["type"], t["block_shape"], t["bits_per_value"]) for t in listed}
    assert by_name["layers.0.mlp.down_proj.weight"] == ("int8", [1, 128], 8.25)
    assert by_name["layers.0.mlp.up_proj.weight"] == ("int4", [1, 16], 5.5)
    assert by_name["layers.1.mlp.up_proj.weight"] == ("int4", [1, 16], 5)
    assert by_name["embed.weight"] == ("bfloat16", None, 16)
    assert [t["type"] for t in planned["tensors"]] == [t["type"] for t in listed]
    assert planned["summary"]["bytes"] == Path(OUT).stat().st_size


@pytest.mark.parametrize("first", ["uint8", "int3", "fp8", "nvfp4"])
@pytest.mark.parametrize("second", ["qasymm8", "int4", "nf4", "mxfp8"])
def test_requantizing_equals_going_through_float32(first, second):
    run("quantize", write_safetensors(IN, {"w": X}), "first.npz", "--type", first)
    run("dequantize", "first.npz", "float.safetensors", "--dtype", "float32")
    run("quantize", "float.safetensors", "long.safetensors", "--type", second)
    run("quantize", "first.npz", OUT, "--type", second)
    assert Path(OUT).read_bytes() == Path("long.safetensors").read_bytes()


def test_tensors_left_alone_keep_their_codes():
    run("quantize", INT8, OUT, "--type", "int4", "--include", "embed.weight")
    before, after = read_safetensors(INT8), read_safetensors(OUT)
    for name in before.keys() - {"embed.weight", "embed.weight_scale"}:
        assert_same(after[name], before[name])
    assert types_in(OUT) == types_in(INT8) | {"embed.weight": "int4"}


def test_given_parameters():
    np.save("x.npy", np.asfortranarray(X))
    assert "--scale or --like" in refused("quantize", "x.npy", "q.npy")
    run("quantize", "x.npy", "q.npy", "--type", "QASYMM8", "--scale", 0.05, "--zero-point", 7)
    expected = [
        [scalar_arithmetic.encode(v, 0.05, 7, "uint8", "half_away") for v in row] for row in X
    ]
    assert_same(np.load("q.npy"), np.array(expected, np.uint8))
    run("quantize", "x.npy", "q.raw", "--scale", "1,2,3,4,5,0.01")
    scales = zip(X, [1, 2, 3, 4, 5, 0.01], strict=True)
    expected = [
        scalar_arithmetic.encode(v, s, 0, "int8", "half_even") for row, s in scales for v in row
    ]
    assert np.fromfile("q.raw", np.int8).tolist() == expected


@pytest.mark.parametrize("name", ["uint8", "int4", "qasymm16", "fp8", "nf4", "mxfp4", "nvfp4"])
def test_like_reproduces_another_tensors_encoding(name):
    run("quantize", write_safetensors(IN, {"w": X}), "model.safetensors", "--type", name)
    run("quantize", IN, OUT, "--like", "model.safetensors::w")
    assert Path(OUT).read_bytes() == Path("model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--type", "int9"], "choose from"),
        (["--axis", 2], "out of range"),
        (["--group-size", 0], "from 1 up"),
        (["--per-tensor", "--axis", 0], "cannot be combined"),
        (["--symmetric", "--asymmetric"], "contradict"),
        (["--type", "fp8", "--asymmetric"], "no zero point"),
        (["--type", "mxfp4", "--group-size", 16], "groups of 32"),
        (["--type", "mxfp4", "--scale", 3], "power of two"),
        (["--zero-point", 3], "needs --scale"),
        (["--scale", 0], "cannot be 0"),
        (["--scale", -1], "positive"),
        (["--scale", "nan"], "not a usable"),
        (["--scale", "1,2,3"], "shape [3]"),
        (["--type", "uint8", "--scale", 1, "--zero-point", -128], "try 128"),
        (["--rounding", "up"], "half_even"),
        (["--rules", {"*": {"shape": [1]}}], "unknown option 'shape'"),
        (["--rules", {"nothing.*": {}}], "matches no tensor"),
        (["--like", f"{FLOAT}::embed.weight"], "plain bfloat16"),
        (["--threads", 0], "threads"),
    ],
)
def test_bad_options(options, words):
    Path(OUT).write_text("precious")
    assert words in refused("quantize", write_safetensors(IN, {"w": X}), OUT, *options)
    assert Path(OUT).read_text() == "precious" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("options", [[], ["--type", "int4"], ["--type", "nvfp4"], ["--axis", 1]])
def test_values_that_are_not_finite(options, backend, small_pieces):
    for value, word in ((np.nan, "NaN"), (-np.inf, "infinity")):
        write_safetensors(IN, {"fine": X, "bad": np.where(X[5, 39] == X, F(value), X)})
        message = refused("quantize", IN, OUT, *options)
        assert word in message and "'bad'" in message and not Path(OUT).exists()
    run("quantize", IN, OUT, "--scale", 0.1)
    assert read_safetensors(OUT)["bad"][5, 39] == -128


def test_poor_results_are_warned_of():
    assert run("quantize", FLOAT, OUT, "--type", "int2").err == ""
    warning = run("quantize", FLOAT, OUT, "--scale", 1e-4).err
    assert "warning: poor SQNR" in warning


def test_a_model_folder_needs_a_layout():
    write_safetensors("model/model.safetensors", {"w": X})
    Path("model/config.json").write_text("{}")
    assert "--layout" in refused("quantize", "model", "out")
    run("quantize", "model", "out", "--layout", "qtool")
    config = json.loads(Path("out/config.json").read_text())
    assert config == {
        "quantization_config": {"quant_method": "qtool"},
        "transformers_weights": "layout qtool; run `qtool dequantize` first",
    }
    assert qtool.compare("model", "out", min_sqnr=40)


@pytest.mark.peers
def test_a_real_model():
    from huggingface_hub import hf_hub_download

    source = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    run("quantize", source, OUT)
    assert Path(OUT).stat().st_size / source.stat().st_size == pytest.approx(0.5, abs=0.01)
    run("dequantize", OUT, "back.safetensors")
    reported = run("compare", source, "back.safetensors", "--json").json["summary"]["sqnr_db"]
    original, back, signal, noise = (
        read_safetensors(source),
        read_safetensors("back.safetensors"),
        0,
        0,
    )
    for name, array in original.items():
        a, b = array.astype(np.float64), back[name].astype(np.float64)
        signal, noise = signal + np.sum(a * a), noise + np.sum((b - a) ** 2)
    assert reported == pytest.approx(10 * np.log10(signal / noise), abs=1e-6) and reported > 40


@pytest.mark.parametrize("how", [("--rules", {"b": {}}), ("--include", "w", "--include", "b")])
def test_a_vector_asked_for_by_name_is_not_passed_over_in_silence(how):
    write_safetensors(IN, {"w": X, "b": X[0]})
    assert "add --min-rank 1" in run("quantize", IN, OUT, *how).err
    assert not run("quantize", IN, OUT, *how, "--min-rank", 1).err
    assert types_in(OUT) == {"w": "int8", "b": "int8"}


def test_a_tensor_that_can_be_neither_copied_nor_left_out_says_how_to_select_it():
    gguf = pytest.importorskip("gguf")
    writer, q5_1 = gguf.GGUFWriter("in.gguf", "test"), gguf.GGMLQuantizationType.Q5_1
    writer.add_tensor("w", X)
    writer.add_tensor("v", gguf.quantize(X[0, :32], q5_1), raw_dtype=q5_1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "--min-rank 0" in refused("quantize", "in.gguf", OUT)
    run("quantize", "in.gguf", OUT, "--min-rank", 0)
    assert types_in(OUT) == {"w": "int8", "v": "int8"}
