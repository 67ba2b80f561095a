"""C headers, as a compiler reads them."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from qtool.formats.c_header.names import identifier
from tests.support.container_files import normal
from tests.support.helpers import read_safetensors, refused, run, write_safetensors

COMPILERS = {"C99": ["gcc", "-xc", "-std=c99"], "C++17": ["g++", "-xc++", "-std=c++17"]}
STRICT = ["-Wall", "-Wextra", "-Wconversion", "-pedantic-errors", "-Werror"]


@pytest.fixture(params=COMPILERS)
def compiler(request):
    if not shutil.which(COMPILERS[request.param][0]):
        pytest.skip("no compiler")
    return [*COMPILERS[request.param], *STRICT]


def assert_holds(compiler, header, arrays):
    """Compile a program that prints each array's length, shape, alignment and bytes."""
    lines = ["#include <stdio.h>", *[f'#include "{header.name}"'] * 2, "int main(void) {"]
    expected = b""
    for name, array in arrays.items():
        lines += [
            f"fwrite(&{name}_len, sizeof {name}_len, 1, stdout);",
            f"fwrite({name}_shape, sizeof {name}_shape, 1, stdout);",
            f"putchar((int)((uintptr_t){name} % 16));",
            f"fwrite({name}, sizeof *{name}, {name}_len, stdout);",
        ]
        facts = np.array([array.size, *(array.shape or (1,))], np.uintp)
        expected += facts.tobytes() + b"\0" + array.tobytes()
    source, program = header.with_name("main.c"), header.with_name("main")
    source.write_text("\n".join([*lines, "return 0; }\n"]))
    subprocess.run([*compiler, "-fsyntax-only", header], check=True)
    subprocess.run([*compiler, source, "-o", program], check=True)
    assert subprocess.run([program], capture_output=True, check=True).stdout == expected


def written(tmp_path, arrays, name="out.h"):
    source = write_safetensors(tmp_path / "in.safetensors", arrays)
    size = run("convert", source, tmp_path / name, "--json").json["summary"]["bytes"]
    assert size == (tmp_path / name).stat().st_size
    return tmp_path / name


def test_every_dtype_keeps_its_bits(compiler, tmp_path, small_pieces):
    random, arrays = np.random.default_rng(0), {}
    for dtype in [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]:
        info = np.iinfo(dtype)
        values = random.integers(info.min, info.max, 200, dtype)
        arrays[dtype] = np.append(values, np.array([info.min, info.max, 0], dtype)).reshape(7, 29)
    for bits in (32, 64):
        info, word = np.finfo(f"float{bits}"), arrays[f"uint{bits}"].ravel()
        ends = [0, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 0.1]
        ends = np.array(ends, info.dtype)
        nans = word | ends[1:2].view(word.dtype)
        parts = [word.view(info.dtype), nans.view(info.dtype), ends, -ends]
        arrays[f"float{bits}"] = np.concatenate(parts)
    arrays |= {"flags": np.array([True, False]), "empty": normal(0, 3), "scalar": np.array(1.5)}
    arrays["fp8"] = normal(9).astype(ml_dtypes.float8_e4m3fn)
    halves = {"f16": normal(9).astype(np.float16), "bf16": normal(9).astype(ml_dtypes.bfloat16)}
    widened = {name: array.astype(np.float32) for name, array in halves.items()}
    assert_holds(compiler, written(tmp_path, arrays | halves), arrays | widened)


NAMES = {
    "model/conv:0;a": "model_conv_0_a",
    "/encoder/Add_output_0": "_encoder_Add_output_0",
    "0.weight": "_0_weight",
    "é": "_",
    "*/ int x; /*": "___int_x____",
    "a\n#error b": "a__error_b",
    "c??/": "c___",
    "d\\": "d_",
    'e"': "e_",
    **{word: word for word in ("exp", "y1", "index", "input")},
    **{word: f"{word}_" for word in ("int", "class", "std", "main", "NULL", "int8_t", "INT8_MAX")},
    **{word: f"q{word}" for word in ("_Bool", "__LINE__", "__attribute__", "QTOOL_ARRAY")},
}


def test_a_name_is_only_ever_an_identifier_and_a_comment(compiler, tmp_path):
    assert {name: identifier(name) for name in NAMES} == NAMES
    arrays = {name: np.int32([number]) for number, name in enumerate(NAMES)}
    assert_holds(compiler, written(tmp_path, arrays), {NAMES[n]: a for n, a in arrays.items()})


@pytest.mark.parametrize("names", [("a.b", "a/b"), ("a", "a_len"), ("a.shape", "a"), ("if", "if_")])
def test_a_collision_is_an_error(tmp_path, names):
    source = write_safetensors(tmp_path / "in.safetensors", dict.fromkeys(names, normal(1)))
    message = refused("convert", source, tmp_path / "out.h")
    assert all(f"'{name}'" in message for name in names) and not (tmp_path / "out.h").exists()


def test_packed_codes_come_with_their_parameters(compiler, tmp_path):
    np.save(tmp_path / "w.npy", normal(3, 45))
    for name in ("out.h", "out.safetensors"):
        run("quantize", tmp_path / "w.npy", tmp_path / name, "--type", "uint4")
    arrays = read_safetensors(tmp_path / "out.safetensors")
    assert sorted(arrays) == ["w_packed", "w_scale", "w_zero_point"]
    arrays["w_scale"] = arrays["w_scale"].astype(np.float32)
    assert_holds(compiler, tmp_path / "out.h", arrays)


def test_two_headers_go_together_unless_they_give_one_name_two_values(compiler, tmp_path):
    for file, name, value in (("a.h", "a", 1), ("b.h", "b", 1), ("again.h", "a", 2)):
        written(tmp_path, {name: np.int8([value])}, file)
    for second, status in (("b.h", 0), ("again.h", 1)):
        command = [*compiler, "-fsyntax-only", "-include", tmp_path / second, tmp_path / "a.h"]
        assert subprocess.run(command, capture_output=True).returncode == status
