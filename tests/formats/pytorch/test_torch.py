"""Files that torch itself writes."""

import argparse
import collections
import pathlib

import numpy as np
import pytest

from tests.support.helpers import read_safetensors, refused, run

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

Pair = collections.namedtuple("Pair", "low high")
DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
NEWER = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "uint16", "uint32"]


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def assert_holds(source, expected, command="convert", **tolerance):
    out = source.with_name("out.safetensors")
    outcome = run(command, source, out)
    actual = read_safetensors(out)
    assert actual.keys() == expected.keys() and "left out" not in outcome.err
    for name, tensor in expected.items():
        assert f"torch.{actual[name].dtype}" == str(tensor.dtype)
        values = tensor.detach().resolve_neg().double().numpy()
        np.testing.assert_allclose(actual[name].astype(float), values, 0, strict=True, **tolerance)


def network(torch):
    nn = torch.nn
    layers = (nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3))
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_dtypes_views_and_containers(torch, tmp_path, zipped, protocol):
    base = torch.rand(6, 5, 4) * 100
    tensors = {name: base.to(getattr(torch, name)).mT[1:, ::2] for name in DTYPES + NEWER}
    tensors |= {
        "expanded": base[0, :, :1].expand(3, 5, 7),
        "windows": base.unfold(0, 3, 1),
        "channels_last": base[None].contiguous(memory_format=torch.channels_last),
        "negated": torch.complex(base, base).conj().imag.clone()._neg_view(),
        "empty": base[:0],
        "scalar": base[1, 2, 3],
        "parameter": torch.nn.Parameter(base),
    }
    others = {
        "pair": Pair(base, 1),
        "queue": collections.deque([base]),
        "lists": collections.defaultdict(list, {7: [base]}),
        "args": argparse.Namespace(path=pathlib.Path("x"), rate=np.float32(1), kinds={"a"}),
    }
    path = tmp_path / "m.pt"
    torch.save(
        tensors | others, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    reached = {"queue.0": base, "lists.7.0": base, "pair.0": base}
    assert_holds(path, tensors | reached)


@pytest.mark.parametrize("how", ["zip", "old", "no checksums", "script", "trace"])
def test_whole_modules(torch, tmp_path, request, how):
    model, path = network(torch), tmp_path / "m.pt"
    if how == "script":
        torch.jit.script(model).save(path)
    elif how == "trace":
        torch.jit.trace(model, torch.rand(1, 2, 3, 3)).save(path)
    else:
        torch.serialization.set_crc32_options(how == "zip")
        request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
        model.add_module("lstm", torch.nn.LSTM(2, 2))
        model.add_module("again", model[0])
        model.register_buffer("cache", torch.ones(2), persistent=False)
        torch.save(model, path, _use_new_zipfile_serialization=how != "old")
    assert_holds(path, model.state_dict())


def test_frozen_module_is_refused(torch, tmp_path):
    torch.jit.freeze(torch.jit.script(network(torch))).save(tmp_path / "m.pt")
    assert "torch.jit.freeze" in refused("inspect", tmp_path / "m.pt")


def test_quantized_tensors(torch, tmp_path):
    x, scales = torch.randn(3, 4, 5), torch.rand(4) / 20 + 0.01
    tensors = {
        "uint8": torch.quantize_per_tensor(x, 0.03, 120, torch.quint8).transpose(0, 2),
        "int32": torch.quantize_per_tensor(x, 1e-5, 0, torch.qint32),
        "channels": torch.quantize_per_channel(x, scales, torch.arange(4), 1, torch.qint8),
        "fractions": torch.quantize_per_channel(x[0], scales, torch.rand(4) * 99, 0, torch.quint8),
    }
    torch.save(tensors, tmp_path / "m.pt")
    decoded = {name: tensor.dequantize() for name, tensor in tensors.items()}
    assert_holds(tmp_path / "m.pt", decoded, "dequantize", atol=2e-6)


@pytest.mark.parametrize("how", ["state_dict", "module", "script"])
def test_dynamically_quantized_layer(torch, tmp_path, how):
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 4)))
    if how == "script":
        torch.jit.script(model).save(tmp_path / "m.pt")
    else:
        torch.save(model if how == "module" else model.state_dict(), tmp_path / "m.pt")
    run("dequantize", tmp_path / "m.pt", tmp_path / "out.safetensors")
    (weight,) = (a for a in read_safetensors(tmp_path / "out.safetensors").values() if a.ndim == 2)
    np.testing.assert_array_equal(weight, model[0].weight().dequantize())


def test_tensors_that_cannot_be_read_are_listed(torch, tmp_path):
    odd = {"sparse": torch.eye(3).to_sparse(), "meta": torch.empty(2, 3, device="meta")}
    odd["nibbles"] = torch.quantize_per_tensor(torch.rand(2, 4), 0.1, 0, torch.quint4x2)
    torch.save(odd | {"w": torch.ones(2)}, path := tmp_path / "m.pt")
    assert len(run("inspect", path, "--json").json["tensors"]) == 4
    for name, words in {"sparse": "sparse", "meta": "no values", "nibbles": "quint4x2"}.items():
        assert words in refused("show", f"{path}::{name}")
    run("show", f"{path}::w")


def test_transformers_loads_a_converted_folder(torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(5)[None]
    config.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in/pytorch_model.bin")
    run("convert", tmp_path / "in", f"{tmp_path}/out/")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded(ids).logits.equal(model(ids).logits)
