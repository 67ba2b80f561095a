import ctypes
import shutil
import struct
import sys
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from qtool import kernels
from qtool.kernels.ggml import BLOCK_TYPES
from tests.support.container_files import decoded, ggml_blocks, integers, listed, normal, write_gguf
from tests.support.helpers import assert_same, read_safetensors, refused, run
from tests.support.sources import open_source

gguf = pytest.importorskip("gguf")

KNOWN = {number: block for number, block in BLOCK_TYPES.items() if block.name != "Q2_0"}
BY_PACKAGE = [block.name for block in KNOWN.values() if block.name != "Q1_0"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def random_blocks(name, rows=(3,), blocks=2):
    """Any bytes are blocks of some values, NaN and infinities among them."""
    type = gguf.GGMLQuantizationType[name]
    data = integers(0, 255, (*rows, blocks * gguf.GGML_QUANT_SIZES[type][1]), np.uint8)
    with np.errstate(all="ignore"):
        return (data, name), gguf.dequantize(data, type)


def patched(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
    return path


def test_block_sizes_agree_with_the_package():
    for number, block in KNOWN.items():
        type = gguf.GGMLQuantizationType(number)
        assert (type.name, *gguf.GGML_QUANT_SIZES[type]) == block


def test_every_type_decodes_as_the_package_does(path, backend, small_pieces):
    """Independent for the types decoded in C; for the others, libggml and the corpus are."""
    made = {name: random_blocks(name, (2, 2)) for name in BY_PACKAGE}
    write_gguf(path, {name: blocks for name, (blocks, _) in made.items()})
    actual = decoded(path)
    for name, (_, values) in made.items():
        assert_same(actual[name], values)
    assert {name: t["type"] for name, t in listed(path).items()} == {n: n for n in BY_PACKAGE}


@pytest.mark.peers
@pytest.mark.parametrize("number", KNOWN, ids=lambda number: BLOCK_TYPES[number].name)
def test_every_type_decodes_as_libggml_does(path, backend, number):
    if not (program := shutil.which("llama-quantize")):
        pytest.skip("needs llama.cpp on PATH")
    library = ctypes.CDLL(str(Path(program).resolve().parents[1] / "lib" / "libggml-base.so"))
    name, values, nbytes = BLOCK_TYPES[number]
    data = integers(0, 255, (64, 2 * nbytes), np.uint8)
    expected = np.empty((64, 2 * values), np.float32)
    decode = getattr(library, f"dequantize_row_{name.lower().replace('_k', '_K')}", None)
    if decode is None:
        pytest.skip(f"this llama.cpp has no {name}")
    decode(data.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    write_gguf(path, {"w": (data, name)})
    np.testing.assert_array_equal(decoded(path)["w"], expected)


def test_q1_0_is_a_sign_for_each_value(path):
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b101, *[0] * 14, 0x80]), np.uint8)
    write_gguf(path, {"w": (block.reshape(1, 18), "Q1_0")})
    expected = np.full((1, 128), -0.5, np.float32)
    expected[0, [0, 2, 127]] = 0.5
    assert_same(decoded(path)["w"], expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_output_is_rounded_once(path, backend, dtype):
    made = {name: ggml_blocks(normal(5, 96), name) for name in ("Q8_0", "Q4_0", "Q5_1")}
    write_gguf(path, {name: blocks for name, (blocks, _) in made.items()})
    out = path.with_suffix(".safetensors")
    run("dequantize", path, out, "--dtype", np.dtype(dtype).name)
    for name, (_, values) in made.items():
        assert_same(read_safetensors(out)[name], values.astype(dtype))


def test_any_box_can_be_read_and_only_its_own_overflows_count(path, backend):
    values = normal(4, 96)
    values[1, 2] = 1e6
    blocks, expected = ggml_blocks(values, "Q8_0")
    write_gguf(path, {"w": blocks})
    checkpoint = open_source(path)
    data = checkpoint.tensors["w"].data
    for box in (np.s_[1:3, 5:70], np.s_[0:4, 32:64], np.s_[3:4, 95:96]):
        assert_same(data.read(box), expected[box])
    counts = [data.decode(np.s_[0:4, at:32], "float16", "error")[1] for at in (0, 1, 3)]
    checkpoint.close()
    assert counts == [1, 1, 0]


def test_plain_types_and_what_inspect_says(path):
    bfloat = normal(2, 3).astype(ml_dtypes.bfloat16)
    plain = {"half": normal(2, 3).astype(np.float16), "ids": np.arange(3, dtype=np.int32)}
    tensors = {"w": ggml_blocks(normal(2, 64), "Q4_0")[0], "b": (bfloat.view(np.uint8), "BF16")}
    write_gguf(path, tensors | plain, lambda writer: writer.add_custom_alignment(128))
    found = listed(path)
    assert [t["type"] for t in found.values()] == ["Q4_0", "bfloat16", "float16", "int32"]
    facts = [found["w"][key] for key in ("shape", "block_shape", "bytes", "bits_per_value")]
    assert facts == [[2, 64], [1, 32], 72, 4.5]
    run("dequantize", path, out := path.with_suffix(".safetensors"))
    for name, array in (plain | {"b": bfloat}).items():
        assert_same(read_safetensors(out)[name], array)


def test_a_large_vocabulary_is_skipped(path):
    def vocabulary(writer):
        writer.add_token_list([f"token{'s' * (n % 9)}{n}" for n in range(40_000)])
        writer.add_token_scores([0.0] * 1000)
        writer.add_chat_template("long " * 100_000)
        writer.add_array("nested", [["a", "b"], ["c"]])

    write_gguf(path, {"w": normal(3)}, vocabulary)
    assert_same(decoded(path)["w"], normal(3))


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "split").mkdir()
    tensors = {f"w{n}": ggml_blocks(normal(n + 1, 32), "Q8_0")[0] for n in range(5)}
    return write_gguf(tmp_path / "split" / "model.gguf", tensors, split_max_tensors=2)


def test_a_split_file_opens_from_any_part_or_its_folder(parts):
    for source in (parts[0].parent, *parts):
        actual = decoded(source)
        assert list(listed(parts[1])) == [f"w{n}" for n in range(5)]
        for n in range(5):
            assert_same(actual[f"w{n}"], ggml_blocks(normal(n + 1, 32), "Q8_0")[1])


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_part_is_named(parts, lost):
    parts[lost].unlink()
    for source in (parts[1], parts[1].parent):
        assert f"{parts[lost].name}: part {lost + 1} of 3 is missing" in refused("inspect", source)


def test_parts_that_were_renamed_or_mixed_up_are_refused(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert "not part 3 of the same" in refused("inspect", parts[0])
    assert "part 1 of 3" in refused("inspect", parts[0].rename(parts[0].with_name("one.gguf")))


def test_big_endian_is_refused_by_name(path):
    write_gguf(path, {"w": normal(3)}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refused("inspect", path)


def entry(length, type, offset):
    return struct.pack("<IQIQ", 1, length, type, offset)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"GGUF\x03", b"GGUF\x04", "version 4"),
        (b"second", b"first_", "listed twice"),
        (entry(64, 8, 0), entry(48, 8, 0), "not whole Q8_0 blocks"),
        (entry(64, 8, 0), entry(64, 2, 0), "put it at 64"),
        (entry(40, 0, 96), entry(40, 0, 32), "put it at 96"),
        (entry(40, 0, 96), entry(8, 0, 96), "128 trailing bytes"),
        (entry(40, 0, 96), entry(1 << 40, 0, 96), "truncated"),
        (entry(40, 0, 96), entry(1 << 60, 0, 96), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inconsistent_header_is_refused(path, old, new, words):
    write_gguf(path, {"first_": ggml_blocks(normal(64), "Q8_0")[0], "second": normal(40)})
    assert words in refused("inspect", patched(path, old, new))


def retyped(path, data, length, type):
    """One row of bytes, declared to be `length` values of a type that the package lacks."""
    write_gguf(path, {"w.weight": data.view(np.int8), "w.scale": np.float32([2])})
    return patched(path, entry(len(data), 24, 0), entry(length, type, 0))


@pytest.mark.parametrize("length", [64, 128])
def test_q2_0_in_either_length_of_block(path, backend, length):
    block = np.float16(0.25).tobytes() + bytes([0b11100100] * (length // 4))
    retyped(path, np.frombuffer(block * 32, np.uint8), 32 * length, 42)
    assert_same(decoded(path)["w.weight"], np.tile(np.float32([-0.5, 0, 0.5, 1]), 8 * length))


def test_float8_in_rows_of_any_length(path):
    values = np.array([1, -0.5, 448], ml_dtypes.float8_e4m3fn)
    assert_same(decoded(retyped(path, values, 3, 43))["w.weight"], np.float32([2, -1, 896]))


def test_outer_scales_are_applied_and_used_up(path):
    blocks, values = ggml_blocks(normal(3, 3, 32), "Q8_0")
    each, router = np.float32([2, 4, 8]), normal(3, 32)
    tensors = {"a.weight": blocks, "a.scale": each, "b.weight": router, "b.weight.scale": each[:1]}
    kept = {"ffn_gate_inp.weight": router, "ffn_gate_inp.scale": normal(32)}
    write_gguf(path, tensors | kept)
    actual = decoded(path)
    expected = {"a.weight": values * each[:, None, None], "b.weight": router * 2} | kept
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(actual[name], array)
    for more in ({"a.scale": each[:2]}, {"a.weight.scale": each}):
        write_gguf(path, tensors | more)
        assert "'a.scale'" in refused("dequantize", path, path.with_suffix(".npz"))


def test_comfyui_true_shapes(path):
    blocks, values = ggml_blocks(normal(3, 256), "Q4_0")

    def shapes(shape):
        return lambda w: [w.add_array(f"comfy.gguf.orig_shape.{name}", shape) for name in "qf"]

    write_gguf(path, {"q": blocks, "f": values}, shapes([4, 4, 4, 4, 3]))
    for actual in decoded(path).values():
        assert_same(actual, values.reshape(4, 4, 4, 4, 3))
    write_gguf(path, {"q": blocks}, shapes([5, 5]))
    assert "true shape" in refused("dequantize", path, path.with_suffix(".npz"))


@pytest.mark.parametrize(("number", "name"), [(31, "Q4_0_4_4"), (200, "type 200")])
def test_an_unknown_type_is_listed_and_refused_by_name(path, number, name):
    write_gguf(path, {"odd": normal(64), "fine": normal(40)})
    patched(path, entry(64, 0, 0), entry(64, number, 0))
    assert listed(path)["odd"]["type"] == name
    assert name in refused("dequantize", path, path.with_suffix(".npz"))
    assert run("show", f"{path}::fine", "--json").json["ok"]


def test_a_missing_package_gives_the_install_command(path, monkeypatch):
    write_gguf(path, {"w": ggml_blocks(normal(2, 32), "Q5_1")[0]})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with kernels.using("numpy"):
        assert "pip install" in refused("dequantize", path, path.with_suffix(".npz"))
    assert [file.name for file in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("refusal", [KeyError, NotImplementedError])
def test_a_package_too_old_for_a_type_gives_the_upgrade_command(path, monkeypatch, refusal):
    write_gguf(path, {"w": ggml_blocks(normal(2, 32), "Q5_1")[0]})
    monkeypatch.setattr(gguf, "dequantize", Mock(side_effect=refusal))
    with kernels.using("numpy"):
        message = refused("dequantize", path, path.with_suffix(".npz"))
    assert "cannot decode Q5_1; run: pip install -U gguf" in message
    assert [file.name for file in path.parent.iterdir()] == [path.name]
