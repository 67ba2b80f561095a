"""PyTorch files, made by hand: values, names, folders, and what is refused."""

import json
import pickle
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest

from qtool.arrays import boxes
from qtool.formats import read_file
from qtool.formats.pytorch import pickles
from qtool.storage.opening import open_data_file
from tests.support.helpers import assert_same, read_metadata, read_safetensors, refused, run
from tests.support.pytorch_files import (
    Call,
    Raw,
    members_of,
    module,
    named,
    old_bytes,
    save,
    state_dict,
    tensor,
)
from tests.support.small_checkpoints import zip_bytes

W = np.arange(24, dtype=np.float32).reshape(4, 6)
CODES = np.arange(-12, 12, dtype=np.int8).reshape(4, 6)
both_formats = pytest.mark.parametrize("old", [False, True], ids=["zip", "old"])


def read(source, *options, command="convert"):
    out = source.parent / "out.safetensors"
    run(command, source, out, *options)
    return read_safetensors(out)


def quantized(*parameters):
    return tensor(CODES, 0, None, None, parameters, kind="QInt8", rebuild="qtensor")


@both_formats
def test_any_view_of_a_storage(tmp_path, monkeypatch, old):
    monkeypatch.setattr(boxes, "PIECE", 32)
    rng, data = np.random.default_rng(0), np.arange(4000, dtype=np.int32)
    saved, expected = {}, {}
    for case in range(150):
        shape = tuple(rng.integers(case % 10 > 0, 7, case % 5).tolist())
        strides = rng.choice([0, 1, 1, 2, 5, 36, 97], len(shape))
        if case % 2:  # dense, in some order of the axes
            order = rng.permutation(len(shape))
            strides[order] = boxes.strides(tuple(shape[axis] for axis in order))
        saved[f"t{case}"] = tensor(data, case, shape, tuple(strides.tolist()))
        expected[f"t{case}"] = np.lib.stride_tricks.as_strided(data[case:], shape, strides * 4)
    actual = read(save(tmp_path / "m.pt", saved, old))
    for name, array in expected.items():
        assert_same(actual[name], array)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_negated_view(tmp_path, dtype):
    data = W.astype(getattr(ml_dtypes, dtype, dtype))
    saved = {"w": tensor(data, 0, None, None, False, {}, {"neg": True})}
    assert_same(read(save(tmp_path / "m.pt", saved))["w"], -data)


def test_newer_dtypes_count_their_offset_in_elements(tmp_path):
    data = W.astype(np.uint16).ravel()
    more = (False, {}, named("torch.uint16"))
    saved = {"w": tensor(data, 3, (5,), (2,), *more, kind="Untyped", rebuild="tensor_v3")}
    assert_same(read(save(tmp_path / "m.pt", saved))["w"], data[3:13:2])


def test_big_endian_and_zipped_anew(tmp_path):
    members = {"m/": b"", "m/byteorder": b"big"} | members_of({"w": tensor(W.byteswap())}, "m")
    (tmp_path / "m.ckpt").write_bytes(zip_bytes(members, zipfile.ZIP_DEFLATED))
    assert_same(read(tmp_path / "m.ckpt")["w"], W)
    assert read_metadata(tmp_path / "out.safetensors") == {"format": "pt"}


def test_names(tmp_path):
    w = tensor(W)
    wrapped = (named(w.function), named("torch.Tensor"), w.arguments, {"note": 1})
    unsaved = Call("__builtin__.set", (["cache"],))
    buffers = {"mean": w, "cache": tensor(W + 1)}
    norm = module({}, buffers, _non_persistent_buffers_set=unsaved)
    saved = {
        "list": [None, (w,)],
        "state": {0: {"avg": Call("torch._utils._rebuild_parameter", (w, True, {}))}},
        "typed": Call("torch._tensor._rebuild_from_type_v2", wrapped),
        "python2": Call("collections.OrderedDict", ([["fc.weight", w]],), {"_metadata": {}}),
        "net": module({"bias": None}, None, {"bn": norm}),
        "ema": Call("nowhere.Average", (), {"shadow": [w]}),
        "args": Call("argparse.Namespace", (), {"rate": 0.1}),
    }
    outcome = run("inspect", save(tmp_path / "m.pt", saved), "--json")
    assert [entry["name"] for entry in outcome.json["tensors"]] == [
        *("list.1.0", "state.0.avg", "typed", "python2.fc.weight", "net.bn.mean", "ema.shadow.0")
    ]
    assert "left out" not in outcome.out + outcome.err
    assert list(read(save(tmp_path / "conv 1.pt", w))) == ["conv 1"]


def test_tensors_with_no_name_are_not_lost_in_silence(tmp_path):
    saved = module({"weight": tensor(W)}, mask=tensor(W + 1))
    outcome = run("convert", save(tmp_path / "m.pt", saved), tmp_path / "o.safetensors", "-q")
    assert "1 storage of 96 bytes" in outcome.err


def test_quantized_tensors(tmp_path):
    scales, zeros = np.array([0.5, 1, 2, 4]), np.array([1, -2, 3, 0])
    scheme = named("torch.per_channel_affine")
    saved = {
        "conv.weight": quantized(named("torch.per_tensor_affine"), 0.25, 3),
        "conv.scale": tensor(np.array(9, np.float32)),
        "conv.zero_point": tensor(np.array(7)),
        "rows": quantized(scheme, tensor(scales), tensor(zeros), 0),
        "fractions": quantized(scheme, *(tensor(p.astype("f4")) for p in (scales, zeros / 4)), 0),
    }
    expected = {
        "conv.weight": (CODES - 3) * 0.25,
        "rows": (CODES - zeros[:, None]) * scales[:, None],
        "fractions": (CODES - zeros[:, None] / 4) * scales[:, None],
    }
    actual = read(save(tmp_path / "m.pt", saved), command="dequantize")
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(actual[name], values.astype(np.float32))
    del saved["fractions"]
    run("convert", save(tmp_path / "m.pt", saved), tmp_path / "kept.safetensors")
    assert_same(read(tmp_path / "kept.safetensors", command="dequantize")["rows"], actual["rows"])


@both_formats
def test_nothing_that_a_pickle_names_is_imported_or_called(tmp_path, monkeypatch, old):
    mark = tmp_path / "mark"
    (tmp_path / "bait.py").write_text(f"open({str(mark)!r}, 'w').close()\nclass Bait: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    saved = {
        "global": named("bait.Bait"),
        "reduce": Call("os.mkdir", (str(mark),)),
        "instance": Raw(b"(ibait\nBait\n"),
        "object": Raw(b"(cbait\nBait\no"),
        "new": Raw(b"\x8c\x04bait\x8c\x04Bait\x93)\x81}b"),
        "w": tensor(W),
    }
    assert list(read(save(tmp_path / "m.pt", saved, old))) == ["w"]
    assert not mark.exists() and "bait" not in sys.modules
    pickle.loads(members_of(saved["instance"])["archive/data.pkl"])
    assert mark.exists() and sys.modules.pop("bait")  # as an unpickler would have had it


def doubling(leaf, levels):
    """A few bytes for a list that leads to `leaf` in 2**levels ways."""
    return Call("nowhere.Box", (), [leaf, Raw(b"2\x86" * levels + b"N")])


def test_cycles_and_shared_values_without_tensors_cost_nothing(tmp_path):
    saved = {"ring": Raw(b"]q\x00h\x00a"), "tree": doubling([1], 100), "w": tensor(W)}
    assert list(read(save(tmp_path / "m.pt", saved))) == ["w"]


SOUND = members_of({"w": tensor(W)})
OLD = old_bytes({"w": tensor(W)})
FROZEN = members_of(Call("__torch__.Net", (), {"w": tensor(W)})) | {"archive/constants/0": b"1"}
REFUSED = {
    "shared": (members_of(doubling(tensor(W), 40)), "limit"),
    "deep": (members_of(Raw(b")" + b"\x85" * 100_000)), "200 levels"),
    "repeated": (members_of(tensor(W, 0, (1 << 20, 1 << 20), (0, 0))), "repeat their data"),
    "no tensors": (members_of({"epoch": 3}), "holds no tensors"),
    "one name": (members_of({"a.b": tensor(W), "a": {"b": tensor(W)}}), "named 'a.b'"),
    "past the end": (members_of(tensor(W, 1)), "reaches past"),
    "backwards": (members_of(tensor(W, 5, (2,), (-1,))), "strides"),
    "no storage": ({"archive/data.pkl": SOUND["archive/data.pkl"]}, "missing"),
    "short storage": (SOUND | {"archive/data/0": bytes(95)}, "95 bytes"),
    "frozen": (FROZEN, "torch.jit.freeze"),
    "sparse": (members_of(Call("torch._utils._rebuild_sparse_tensor")), "sparse"),
    "cut zip": (zip_bytes(SOUND)[:-30], "PyTorch archive is truncated"),
    "cut pickle": (OLD[:60], "truncated"),
    "cut data": (OLD[:-1], f"{len(OLD)} bytes, but it has {len(OLD) - 1}"),
    "wrong count": (OLD[:-104] + b"\x17" + OLD[-103:], "23 elements"),
    "plain pickle": (pickle.dumps(W), "torch.save did not write"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(tmp_path, monkeypatch, case):
    monkeypatch.setattr("qtool.formats.pytorch.names.MAX_REVISITS", 5000)
    data, words = REFUSED[case]
    (tmp_path / "m.bin").write_bytes(zip_bytes(data) if isinstance(data, dict) else data)
    assert words in refused("convert", tmp_path / "m.bin", tmp_path / "out.safetensors")


@both_formats
@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_INSTRUCTIONS", "MAX_CONTAINERS"])
def test_limits_on_a_pickles_size(tmp_path, monkeypatch, limit, old):
    monkeypatch.setattr(pickles, limit, 1000)
    source = save(tmp_path / "m.pt", [tensor(W), *[["x" * 300]] * 1000], old)
    assert "over the limit of 1,000" in refused("inspect", source)


@both_formats
def test_arrays_can_be_sent_to_another_process(tmp_path, old):
    source = save(tmp_path / "m.pt", {"w": tensor(W, 1, (3, 2), (2, 12))}, old)
    array = pickle.loads(pickle.dumps(read_file(open_data_file(source)).arrays["w"]))
    assert_same(array.load(), W[::2, 1::2].T)


@both_formats
def test_a_described_bin_is_a_dump(tmp_path, old):
    source = save(tmp_path / "m.bin", {"w": tensor(W)}, old)
    params = {"m": {"type": "uint8", "shape": [source.stat().st_size]}}
    assert read(source, "--params", params)["m"].tobytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        (["pytorch_model.bin"], ["training_args.bin", "optimizer.pt", "other.bin", "mean.pt"]),
        (
            ["a.pt", "b.pth"],
            ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"],
        ),
        (["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"], ["x.bin"]),
        (["gptq-4bit.pt"], ["gptq-8bit.pt"]),
    ],
)
def test_folders(tmp_path, weights, others):
    for name in weights + others:
        save(tmp_path / "in" / name, state_dict({name: W}))
    (tmp_path / "in/quantize_config.json").write_text('{"model_file_base_name": "gptq-4bit"}')
    assert sorted(read(tmp_path / "in")) == weights


def test_index_and_safetensors_first(tmp_path):
    folder, shards = tmp_path / "in", {"a": "one.bin", "b": "two.bin"}
    for name, shard in shards.items():
        save(folder / shard, state_dict({name: W}))
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert sorted(read(folder)) == ["a", "b"]
    run("convert", folder / "one.bin", folder / "model.safetensors")
    assert list(read(folder)) == ["a"]
