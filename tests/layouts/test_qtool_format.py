"""Layout `qtool`, read here with nothing but its specification, and files of each version."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support import scalar_arithmetic
from tests.support.helpers import (
    assert_same,
    read_metadata,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
X = np.random.default_rng(0).normal(size=(3, 2, 37)).astype(F)
Q, OUT = "q.safetensors", "out.safetensors"


def by_the_specification(path):
    stored, header = read_safetensors(path), json.loads(read_metadata(path)["qtool"])
    assert header["version"] == 1
    for name, entry in header["tensors"].items():
        kind, shape, codes = entry["type"], entry["shape"], stored[entry["codes"]]
        is_integer = kind in scalar_arithmetic.INTEGERS or kind in scalar_arithmetic.ARM
        count = (
            np.ptp(scalar_arithmetic.limits(kind)) + 1
            if is_integer
            else scalar_arithmetic.table(kind).size
        )
        if count < 256:
            bits, signed = int(count).bit_length() - 1, kind.startswith("int")
            codes = scalar_arithmetic.unpack(
                codes, bits, shape[-1] if shape else 1, signed
            ).reshape(shape)
        scale = stored[entry["scale"]].astype(F)
        if "tensor_scale" in entry:
            scale = scale * stored[entry["tensor_scale"]]
        zero_point = stored.get(entry.get("zero_point"), np.zeros(scale.shape)).astype(np.int64)
        scale, zero_point = (
            scalar_arithmetic.spread(p, shape, entry["block_shape"]) for p in (scale, zero_point)
        )
        if is_integer:
            yield name, (codes - zero_point).astype(F) * scale
        else:
            yield (
                name,
                scalar_arithmetic.table(kind)[codes.view(np.uint8) if count == 256 else codes]
                * scale,
            )


@pytest.mark.parametrize("name", scalar_arithmetic.ALL_TYPES)
def test_written_files_follow_the_specification(name):
    source = write_safetensors("x.safetensors", {"x": X, "v": X[0, 0], "s": X[0, 0, 0]})
    run("quantize", source, Q, "--type", name, "--min-rank", 0)
    run("dequantize", Q, OUT)
    decoded, expected = read_safetensors(OUT), dict(by_the_specification(Q))
    assert decoded.keys() == expected.keys() == {"x", "v", "s"}
    for tensor, values in expected.items():
        assert_same(decoded[tensor], values)
    run("convert", Q, "q.npz")
    with np.load("q.npz") as archive:
        assert all(archive[member].dtype.kind in "iufU" for member in archive)
        assert json.loads(json.loads(str(archive["__metadata__"]))["qtool"])["version"] == 1
    run("convert", "q.npz", "back.safetensors")
    assert Path("back.safetensors").read_bytes() == Path(Q).read_bytes()


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_version_1_files_keep_their_values(suffix, backend):
    run("dequantize", VERSION_1 / f"types.{suffix}", OUT, "--dtype", "float32")
    actual, expected = read_safetensors(OUT), read_safetensors(VERSION_1 / "values.safetensors")
    assert actual.keys() == expected.keys() >= set(scalar_arithmetic.ALL_TYPES)
    for name, values in expected.items():
        assert_same(actual[name], values)


def test_the_version_1_values_are_those_of_the_specification():
    expected = read_safetensors(VERSION_1 / "values.safetensors")
    for name, values in by_the_specification(VERSION_1 / "types.safetensors"):
        assert_same(values, expected[name])


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
@pytest.mark.parametrize("shape", [(4, 64), (64, 64), (2, 63)])
@pytest.mark.parametrize(
    "options",
    [{"type": name} for name in ("uint8", "int4", "uint4", "fp8", "nf4", *scalar_arithmetic.MICRO)]
    + [{"group_size": 40}, {"group_size": 32}, {"axis": 1}, {"block_shape": (3, 48)}],
    ids=str,
)
def test_without_its_header_a_file_reads_the_same_or_is_refused(options, shape, suffix):
    q = qtool.quantize(np.random.default_rng(1).normal(size=shape), **options)
    path = Path(f"q.{suffix}")
    qtool.save(path, {"m.weight": q})
    if suffix == "npz":
        with np.load(path) as archive:
            members = {name: archive[name] for name in archive if name != "__metadata__"}
        np.savez(path, **members)
    else:
        write_safetensors(path, read_safetensors(path))
    status = run("dequantize", path, OUT, "--dtype", "float32", status=None).status
    assert status == 0 or (status == 2 and options not in ({"type": "uint8"}, {"axis": 1}))
    if status == 0:
        assert_same(read_safetensors(OUT)["m.weight"], qtool.dequantize(q))


def test_names_that_would_collide_are_changed():
    others = {"w_scale": F([7]), "w_packed": F([8]), "v.offset": F([9])}
    run("quantize", write_safetensors("x.safetensors", {"w": X, "v": X, **others}), Q)
    stored = read_safetensors(Q)
    assert stored.keys() - others.keys() == {"w_packed_1", "w_scale_1", "v_packed", "v_scale"}
    run("dequantize", Q, OUT)
    result = read_safetensors(OUT)
    assert (
        scalar_arithmetic.sqnr(X, result["w"]) > 40 and scalar_arithmetic.sqnr(X, result["v"]) > 40
    )
    assert [result[name].item() for name in others] == [7, 8, 9]


def test_every_array_is_aligned():
    tensors = {f"t{n}": X.ravel()[: 3 + n].reshape(1, -1) for n in range(9)}
    write_safetensors("x.safetensors", tensors | {"ids": np.arange(3), "on": np.True_})
    run("quantize", "x.safetensors", Q, "--type", "uint8")
    data = Path(Q).read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    assert length % 8 == 0
    for name, array in read_safetensors(Q).items():
        assert header[name]["data_offsets"][0] % array.itemsize == 0


def test_a_newer_version_is_refused():
    write_safetensors(Q, {"w": X}, {"qtool": '{"version": 2}'})
    assert "version 2" in refused("dequantize", Q, OUT)


def test_bfloat16_is_widened_in_npz_and_restored():
    values = X.astype(ml_dtypes.bfloat16)
    qtool.save("x.npz", {"x": values})
    with np.load("x.npz") as archive:
        assert_same(archive["x"], values.astype(F))
    with qtool.load("x.npz") as tensors:
        assert_same(tensors["x"], values)
