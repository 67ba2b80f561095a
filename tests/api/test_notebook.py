"""`out=`, slices of a QTensor, and what a notebook shows."""

import json
import pickle
from html.parser import HTMLParser
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import qtool
from qtool.schemes.types import SCALED_TYPES
from tests.support.helpers import SAMPLES, assert_same, write_safetensors

X = np.random.default_rng(0).normal(size=(6, 80)).astype(np.float32)
GIVEN = {"type": "uint8", "scale": 0.05, "zero_point": 128}


def arrays(shape, dtype):
    """In C order, in Fortran order, and with gaps."""
    gapped = np.empty((shape[0], 2 * shape[1]), dtype)[:, ::2]
    return np.empty(shape, dtype), np.empty(shape, dtype, order="F"), gapped


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_dequantize_fills_and_returns_out(dtype, backend, small_pieces):
    q = qtool.quantize(X, **GIVEN)
    for out in arrays(X.shape, dtype):
        assert qtool.dequantize(q, out=out) is out
        assert_same(out, ((q.codes - np.float32(128)) * np.float32(0.05)).astype(dtype))


@pytest.mark.parametrize("options", [GIVEN, {"type": "int4"}, {"type": "fp8"}, {"type": "nvfp4"}])
def test_quantize_keeps_its_codes_in_out(options, backend, small_pieces):
    expected = qtool.quantize(X, **options)
    for out in arrays(X.shape, expected.codes.dtype):
        q = qtool.quantize(X, out=out, **options)
        assert np.shares_memory(q.codes, out)
        assert_same(out, expected.codes)
        assert_same(q.scale, expected.scale)


@pytest.mark.parametrize("flip", [1, -1])
def test_out_may_be_an_operand(flip, small_pieces):
    a, b = qtool.quantize(X, **GIVEN), qtool.quantize(X[::-1], **GIVEN)
    expected = qtool.elementwise("add", a, b, **GIVEN).codes
    assert_same(qtool.elementwise("add", a, b, out=a.codes[::flip], **GIVEN).codes, expected)
    x = X.copy()
    assert qtool.elementwise("sub", x, x[::-1], out=x) is x
    assert_same(x, X - X[::-1])


@pytest.mark.parametrize(
    "out", [np.empty((6, 81), "f4"), np.empty(X.shape, "f8"), [], np.broadcast_to(X, X.shape)]
)
def test_an_unfit_out_is_refused(out):
    with pytest.raises(qtool.QtoolError, match="out must be"):
        qtool.dequantize(qtool.quantize(X), out=out)


@pytest.mark.parametrize("type", ["int8", "uint4", "qasymm8", "nvfp4", "mxfp4", "nf4"])
@pytest.mark.parametrize(
    "index", [2, -1, np.s_[1:4], np.s_[..., 64:], np.s_[3, :70], np.s_[:, 5], np.s_[2:2], (1, 7)]
)
def test_a_slice_has_the_values_of_the_same_slice(type, index):
    q = qtool.quantize(X, type)
    assert q[index].type == type
    assert_same(qtool.dequantize(q[index]), qtool.dequantize(q)[index])


@pytest.mark.parametrize("index", [np.s_[:, 8:40], np.s_[::2], 6, [0, 1], (0, 0, 0), None])
def test_other_slices_are_refused(index):
    with pytest.raises(qtool.QtoolError) as caught:
        qtool.quantize(X, "int4")[index]
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize("type", SCALED_TYPES)
def test_nbytes_is_the_size_in_a_file(tmp_path, type):
    q = qtool.quantize(X[:, :75], type)
    qtool.save(tmp_path / "q.safetensors", {"w": q})
    data = (tmp_path / "q.safetensors").read_bytes()
    assert q.nbytes == len(data) - 8 - int.from_bytes(data[:8], "little")


def test_a_notebook_shows_a_qtensors_size_and_values():
    shown, q = [], qtool.quantize(X, "int4")
    q._repr_pretty_(SimpleNamespace(text=shown.append), False)
    values = np.array2string(qtool.dequantize(q), precision=4, threshold=0)
    assert shown == [f"{q!r}\n276 bytes, 4.6 bits a value\n{values}"]


def test_a_row_is_found_by_name():
    result = qtool.files.inspect(SAMPLES / "int8.safetensors")
    assert result.tensors["embed.weight"] is result.tensors[0] and "embed.weight" in result.tensors
    assert result.tensors[0] in result.tensors and "embed" not in result.tensors
    with pytest.raises(KeyError, match="did you mean"):
        result.tensors["embed.wieght"]
    assert json.loads(json.dumps(result)) == result == pickle.loads(pickle.dumps(result))


def test_a_result_is_a_table_in_which_names_stay_text(tmp_path):
    names = ["<img src=x onerror=alert(1)>", *(f"w{n}" for n in range(99))]
    result = qtool.files.inspect(write_safetensors(tmp_path / "x.st", dict.fromkeys(names, X)))
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(result._repr_html_())
    assert tags.count("table") == 2 and "img" not in tags
    assert {names[0], "[6, 80]", "and 60 more"} <= set(texts)


@pytest.mark.peers
def test_bfloat16_gets_to_torch_as_the_manual_says():
    torch = pytest.importorskip("torch")
    values = qtool.dequantize(qtool.quantize(X), "bfloat16")
    tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    assert_same(tensor.float().numpy(), values.astype(np.float32))
