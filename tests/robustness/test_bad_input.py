"""Files that are not what they should be: every command names the cause and leaves nothing."""

import gzip
import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest

import qtool
from tests.support.helpers import (
    SAMPLES,
    needs_posix,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.processes import call, limited
from tests.support.small_checkpoints import (
    INDEX,
    fp8_model,
    npy_bytes,
    safetensors_bytes,
    write_sparse,
    zip_bytes,
)

GOOD = SAMPLES / "float.safetensors"
ENTRY = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
VALID = safetensors_bytes({"w": ENTRY}, bytes(16))
NPY = npy_bytes(np.ones((2, 2), np.float32))
NPZ = zip_bytes({"w.npy": NPY})
LARGE_NPY = npy_bytes(np.arange(20_000, dtype=np.float32))


def entry(**changes):
    return safetensors_bytes({"w": ENTRY | changes}, bytes(16))


def described(text):
    return safetensors_bytes({"__metadata__": {"qtool": text}, "w": ENTRY}, bytes(16))


def npy_claiming(shape, descr="<f4"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return stream.getvalue() + bytes(16)


def with_metadata(text):
    return zip_bytes({"w.npy": NPY, "__metadata__.npy": npy_bytes(np.array(text))})


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def claiming_size(archive, size):
    at = archive.index(b"PK\x01\x02") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


#: The contents of a file, and what the message must say.
FILES = {
    "empty": (b"", "empty"),
    "a few bytes": (VALID[:5], "truncated"),
    "cut in the header": (VALID[:30], f"needs {len(VALID) - 16} bytes, but it has 30"),
    "cut in the data": (VALID[:-3], f"{len(VALID)} bytes, but it has {len(VALID) - 3}"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
    "web page": (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
    "json": (b'{"error": "Invalid username or password."}', "this is JSON"),
    "zeros": (bytes(4096), "only zeros"),
    "gzip": (gzip.compress(VALID), "gzip"),
    "pickle": (pickle.dumps({"w": [1.0]}), "pickle"),
    "torch zip": (zip_bytes({"archive/data.pkl": b"."}), "pickle"),
    "huge header": (b"\xff" * 7 + b"\x7f" + VALID[8:], "over the limit"),
    "broken json": (safetensors_bytes(b'{"w": {"dtype"'), "not valid JSON"),
    "deep json": (safetensors_bytes(b'{"w":' + b"[" * 100_000), "nested too deeply"),
    "countless lists": (safetensors_bytes(b'{"w":[' + b"[]," * 4_000_000 + b"0]}"), "4,000,000"),
    "not utf-8": (safetensors_bytes(b'{"\xff": 1}'), "utf-8"),
    "key twice": (safetensors_bytes(b'{"w": 1, "w": 2}'), "'w' twice"),
    "entry is a list": (safetensors_bytes({"w": ["F32", [], [0, 4]]}, bytes(4)), "tensor 'w'"),
    "unknown dtype": (entry(dtype="F33"), "F33"),
    "unbacked shape": (entry(shape=[1 << 20, 1 << 20]), "takes 4398046511104 bytes"),
    "unbacked offsets": (entry(shape=[1 << 40], data_offsets=[0, 1 << 42]), "truncated"),
    "overflowing shape": (entry(shape=[1 << 62, 4]), "over the limit"),
    "negative shape": (entry(shape=[-2, -2]), "not a shape"),
    "rank": (entry(shape=[1] * 40 + [4]), "rank 41"),
    "backward offsets": (entry(data_offsets=[16, 0]), "tensor 'w'"),
    "gap": (entry(data_offsets=[4, 20]) + bytes(4), "gap"),
    "overlap": (safetensors_bytes({"v": ENTRY, "w": ENTRY}, bytes(16)), "overlaps"),
    "metadata": (safetensors_bytes({"__metadata__": {"a": 1}}), "strings"),
    "newer version": (described('{"version": 2}'), "upgrade qtool"),
    "qtool entry is not json": (described("{"), "'qtool' is not valid JSON"),
    "qtool entry is deep": (described('{"a":' * 500 + "1" + "}" * 500), "nested too deeply"),
    "qtool entry lacks tensors": (described('{"version": 1}'), "`tensors`"),
    "npy cut": (NPY[:-1], f"{len(NPY)} bytes, not {len(NPY) - 1}"),
    "npy cut in the header": (NPY[:40], "truncated"),
    "npy trailing": (NPY + NPY, "trailing"),
    "npy newer": (NPY[:6] + b"\x09" + NPY[7:], "newer"),
    "npy unbacked": (npy_claiming((1 << 40,)), "truncated"),
    "npy negative": (npy_claiming((-4,)), "not a shape"),
    "npy of objects": (npy_bytes(np.array([{}], object)), "object array"),
    "npz cut": (NPZ[:-30], "truncated"),
    "npz of objects": (zip_bytes({"w.npy": npy_bytes(np.array([{}], object))}), "object array"),
    "npz unbacked": (zip_bytes({"w.npy": npy_claiming((1 << 40,))}, 8), "truncated"),
    "npz overclaims": (claiming_size(zip_bytes({"w.npy": NPY}, 8), 1 << 31), "cannot hold"),
    "npz twice": (zip_bytes({"w.npy": NPY, "w": NPY}), "twice"),
    "npz in bzip2": (zip_bytes({"w.npy": NPY}, zipfile.ZIP_BZIP2), "compressed"),
    "npz metadata": (with_metadata("{"), "__metadata__"),
    "npz metadata is not text": (
        with_metadata(np.array([*b'{"', 0xFFFFFFFF, *b'":""}'], "<u4").view("<U8").reshape(())),
        "not in range",
    ),
    "other zip": (zip_bytes({"notes.txt": b"hello"}), "no npz"),
}

#: These can be listed, and fail once values are wanted.
UNREADABLE = {
    "untyped": (zip_bytes({"w.npy": npy_bytes(np.zeros(4, "V2"))}), "untyped"),
    "strings": (zip_bytes({"w.npy": npy_bytes(np.array(["a"]))}), "not numeric"),
    "flipped bit": (flipped(zip_bytes({"w.npy": LARGE_NPY}), 60_000), "CRC"),
    "bad deflate": (flipped(zip_bytes({"w.npy": LARGE_NPY}, 8), 15_000), "damaged"),
    "undescribed": (described('{"version": 1, "tensors": {"w": {"codes": "w"}}}'), "unknown type"),
    "absent": (described('{"version": 1, "tensors": {"v": {"codes": "v"}}}'), "not stored"),
}


def assert_stops_every_command(source, cause, out, listable=False):
    out.mkdir()
    commands = [
        ["show", f"{source}::w"],
        ["dequantize", source, out / "x.npz"],
        ["quantize", source, f"{out}/x/", "--layout", "qtool"],
        ["elementwise", "add", source, 1, out / "x.safetensors"],
        ["compare", source, source],
        ["convert", source, out / "x.safetensors"],
    ]
    for command in commands + ([] if listable else [["inspect", source]]):
        message = run(*command, "--json", status=2).json["error"]["message"]
        assert cause in message and str(source) in message, command
    report = run("check", source, "--json", status=1).json
    found = [f["message"] for part in (report, *report["tensors"]) for f in part["findings"]]
    assert any(cause in message for message in found)
    assert not os.listdir(out)


@pytest.mark.parametrize("case", [*FILES, *UNREADABLE])
def test_bad_files(tmp_path_factory, case):
    folder = tmp_path_factory.mktemp("bad")  # a name that does not give the cause away
    data, cause = (FILES | UNREADABLE)[case]
    (folder / "x.safetensors").write_bytes(data)
    assert_stops_every_command(folder / "x.safetensors", cause, folder / "out", case in UNREADABLE)


BAD_JSON = {
    "empty": (b"", "not valid JSON"),
    "cut": (b'{"a": [1, ', "not valid JSON"),
    "list": (b"[]", "must be a JSON object"),
    "deep": (b'{"a":' * 600 + b"1" + b"}" * 600, "nested too deeply"),
    "deeper": (b"[" * 1_000_000, "nested too deeply"),
    "long number": (b'{"a": ' + b"9" * 9999 + b"}", "not valid JSON"),
    "lfs": (FILES["lfs"][0], "Git LFS"),
    "web page": (FILES["web page"][0], "web page"),
}


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("case", BAD_JSON)
def test_bad_json_in_a_folder(tmp_path_factory, name, case):
    folder, (data, cause) = tmp_path_factory.mktemp("bad"), BAD_JSON[case]
    fp8_model(folder / "model")
    (folder / "model" / name).write_bytes(data)
    assert_stops_every_command(folder / "model", cause, folder / "out")


@pytest.mark.parametrize("option", ["--params", "--rules"])
@pytest.mark.parametrize("case", BAD_JSON)
def test_bad_json_in_an_option(tmp_path_factory, option, case):
    path, (data, cause) = tmp_path_factory.mktemp("bad") / "given.json", BAD_JSON[case]
    path.write_bytes(data)
    message = refused("quantize", GOOD, os.devnull, option, path)
    assert cause in message and path.name in message


@pytest.mark.parametrize("weight_map", [None, [], {}, {"w": 1}])
def test_an_index_needs_a_weight_map(tmp_path, weight_map):
    fp8_model(tmp_path / "model")
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_stops_every_command(tmp_path / "model", "`weight_map`", tmp_path / "out")


@pytest.mark.parametrize(("shape", "cause"), [([3], "12"), ([1 << 40], "4,398,046,511,104")])
def test_a_dump_must_have_the_size_of_its_shape(tmp_path, shape, cause):
    (tmp_path / "w.raw").write_bytes(bytes(16))
    params = {"w": {"type": "float32", "shape": shape}}
    message = refused("convert", tmp_path / "w.raw", os.devnull, "--params", params)
    assert cause.replace(",", "") in message.replace(",", "") and "16" in message


@pytest.mark.parametrize("path", ["absent", "loop", "file/below", "x" * 300])
def test_paths_that_lead_nowhere(tmp_path, path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    for command in ("inspect", "check"):
        assert path in refused(command, tmp_path / path)
    assert path in refused("convert", GOOD, tmp_path / path / "x.npz")


@pytest.mark.parametrize("text", ["", "a\0b", "\ud800"])
def test_text_that_cannot_be_a_path(text):
    if text == "\ud800":
        needs_posix("a name that cannot be encoded")
    with pytest.raises(qtool.QtoolError, match="must be a path"):
        qtool.files.convert(GOOD, text)
    assert "must be a path" in refused(
        "quantize", GOOD, os.devnull, "--rules", {"*": {"like": text}}
    )


def test_more_tensors_than_the_limit(monkeypatch):
    monkeypatch.setattr("qtool.formats.base.MAX_TENSORS", 3)
    assert "over the limit of 3" in refused("inspect", GOOD)


@pytest.mark.parametrize("data", [safetensors_bytes({}), zip_bytes({})])
def test_a_file_with_no_tensors_is_valid(tmp_path, data):
    (tmp_path / "none").write_bytes(data)
    run("convert", tmp_path / "none", f"{tmp_path}/out/")
    assert read_safetensors(tmp_path / "out") == {}


@pytest.mark.parametrize("shape", [(1 << 40, 0), (0, 1 << 40)])
def test_a_vast_shape_with_no_values_costs_nothing(tmp_path, shape):
    source = write_safetensors(tmp_path / "x.safetensors", {"w": np.empty(shape, np.float32)})
    for options in ([], ["--type", "uint4"], ["--axis", 1], ["--type", "nvfp4"]):
        run("quantize", source, tmp_path / "q.safetensors", *options)
        run("check", tmp_path / "q.safetensors")
        run("compare", source, tmp_path / "q.safetensors")
        assert (tmp_path / "q.safetensors").stat().st_size < 1000


def test_a_cap_on_memory_does_not_limit_the_size_of_a_file(tmp_path):
    capped = limited("AS", 1 << 30)
    source = write_sparse(tmp_path / "x.safetensors", {"v": ("U8", [1 << 33]), "w": ("F32", [2])})
    status, out, err = call("dequantize", f"{source}::w", "-", "-q", preexec_fn=capped)
    assert (status, out[-8:], err) == (0, bytes(8), "")
    os.truncate(source, 1 << 32)
    status, _, err = call("inspect", source, preexec_fn=capped)
    assert status == 2 and "truncated" in err
