"""GGML's types as qtool writes them, judged by the `gguf` package's decoders."""

import pickle

import numpy as np
import pytest

import qtool
from qtool import kernels
from qtool.arrays import InMemory, boxes
from qtool.errors import QtoolError
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.ggml import BLOCKS
from qtool.schemes.exact import exact_blocks, exact_type
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import recipe_for
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import OUTPUT_KEYS, SOURCE_KEYS, Settings

gguf = pytest.importorskip("gguf")

WEIGHTS = (np.random.default_rng(0).standard_t(8, (2, 9, 512)) * 0.03).astype(np.float32)
#: The SQNR that llama.cpp's encoders give `WEIGHTS`, rounded down.
THEIR_SQNR = {
    "Q8_0": 44.29999923706055,
    "Q4_0": 20.200000762939453,
    "Q4_1": 21.399999618530273,
    "Q5_0": 26.299999237060547,
    "Q5_1": 27.700000762939453,
    "Q2_K": 9.899999618530273,
    "Q3_K": 15.600000381469727,
    "Q4_K": 22.100000381469727,
    "Q5_K": 28.0,
    "Q6_K": 34.0,
    "IQ4_NL": 21.5,
    "IQ4_XS": 21.5,
    "MXFP4": 18.5,
}


def blocks_of(values, type, tally=None, **options):
    recipe = recipe_for(values.shape, Settings(type=type, **options))
    return encode(InMemory(values), recipe, tally)


def by_package(data, type):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type])


def round_trip(values, type):
    return by_package(blocks_of(values, type).data.load(), type)


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
def test_the_loss_is_what_the_tally_says_and_about_llama_cpps(type):
    tally = Tally()
    decoded = by_package(blocks_of(WEIGHTS, type, tally).data.load(), type)
    signal, noise = (
        np.square(x, dtype=float).sum() for x in (WEIGHTS, decoded - WEIGHTS.astype(float))
    )
    assert tally.totals() == pytest.approx((signal, noise, 0))
    assert 10 * np.log10(signal / noise) > THEIR_SQNR[type]


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
def test_bytes_depend_on_neither_backend_nor_pieces_nor_process(type, monkeypatch):
    with kernels.using("numpy"):
        expected = blocks_of(WEIGHTS, type).data.load()
    monkeypatch.setattr(boxes, "PIECE", 300)
    data = pickle.loads(pickle.dumps(blocks_of(WEIGHTS, type).data))
    pieces = [data.read(box).ravel() for box in data.pieces()]
    assert len(pieces) > 18
    np.testing.assert_array_equal(np.concatenate(pieces), expected.ravel())
    np.testing.assert_array_equal(data.read(np.s_[1:2, 3:5, 7:150]), expected[1:2, 3:5, 7:150])


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
def test_zeros_stay_zero_and_odd_rows_stay_close(type):
    values = np.zeros((6, 256), np.float32)
    values[1], values[2], values[3, 40], values[4] = 3, -3, 1e-30, np.linspace(4, 5, 256)
    values[5, :32] = WEIGHTS[0, 0, :32]
    decoded = round_trip(values, type)
    assert not decoded[0].any() and not decoded[5, 32:].any()
    assert np.abs(decoded - values).max() <= (1 if type == "MXFP4" else 0.5)


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
def test_codes_and_scales_give_the_values_of_any_bytes(type):
    data = np.random.default_rng(1).integers(0, 256, (3, 40 * BLOCKS[type].nbytes), np.uint8)
    scaled, expected = Blocks(InMemory(data), type).unpacked(), by_package(data, type)
    finite = np.isfinite(expected).reshape(3, 40, -1).all(2).repeat(BLOCKS[type].values, 1)
    np.testing.assert_array_equal(scaled.load()[finite], expected[finite])
    np.testing.assert_array_equal(scaled.read(np.s_[1:3, 37:300]), scaled.load()[1:3, 37:300])


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e10, -1e10])
def test_values_that_no_scale_fits_are_refused(type, value):
    values = WEIGHTS[0].copy()
    values[3, 300] = value
    if type == "MXFP4" and np.isfinite(value):
        assert round_trip(values, type)[3, 300] == pytest.approx(value, rel=0.2)
        return
    with pytest.raises(QtoolError, match="beyond float16" if np.isfinite(value) else "holds"):
        round_trip(values, type)


@pytest.mark.parametrize("type", BLOCK_STRUCTS)
def test_values_beyond_float16_are_kept_while_their_scales_fit(type):
    values = WEIGHTS[0].copy()
    values[3, 300] = 2e5
    assert round_trip(values, type)[3, 300] == pytest.approx(2e5, rel=0.02)


@pytest.mark.parametrize("type", ["Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "Q8_0"])
def test_a_nearly_constant_column_stays_so(type, monkeypatch):
    rng = np.random.default_rng(2)
    values = np.float32(rng.standard_normal((2, 130, 256)) * 0.13)
    values[1, :, 77] = -0.2 + 0.0005 * rng.standard_normal(130)
    values[:, :, 200:210] = 0  # dead, so no reason to spoil their neighbours
    errors = round_trip(values, type) - values
    assert errors[1, :, 77].std() < 0.4 * errors[0].std()
    assert errors[:, :, 210:224].std() < 1.2 * errors[:, :, :64].std()
    monkeypatch.setattr(boxes, "PIECE", 9000)
    data = blocks_of(values, type).data
    pieces = [data.read(box).ravel() for box in data.pieces()]
    np.testing.assert_array_equal(np.concatenate(pieces), data.load().ravel())


def test_names_take_any_case_and_mxfp4_keeps_its_meaning():
    def parsed(name, keys=OUTPUT_KEYS):
        return Settings.parse({"type": name}, keys).type

    assert [parsed(name) for name in ("q4_k", "Iq4_Xs", "MXFP4")] == ["Q4_K", "IQ4_XS", "mxfp4"]
    with pytest.raises(QtoolError, match="cannot be 'Q4_K'"):
        parsed("Q4_K", SOURCE_KEYS)


def test_options_and_shapes_that_a_block_cannot_take_are_refused():
    with pytest.raises(QtoolError, match="leave out --group-size"):
        blocks_of(WEIGHTS, "Q4_0", group_size=64)
    with pytest.raises(QtoolError, match="multiple of 256"):
        blocks_of(WEIGHTS[..., :96], "Q4_K")


@pytest.mark.parametrize(
    ("options", "type"),
    [
        ({"type": "int4", "group_size": 128}, "Q4_0"),
        ({"type": "int3"}, "Q4_0"),
        ({"type": "uint4", "symmetric": True}, "Q4_0"),
        ({"type": "int5", "block_shape": (4, 64)}, "Q5_0"),
        ({"type": "int8", "per_tensor": True}, "Q8_0"),
        (
            {
                "type": "uint4",
                "scale_dtype": "bfloat16",
                "method": "minmax",
                "scale": 2**-6,
                "zero_point": 3,
            },
            "Q4_1",
        ),
        ({"type": "int5", "scale": 2**-7, "zero_point": -3}, "Q5_1"),
        ({"type": "mxfp4", "scale_dtype": None}, "MXFP4"),
    ],
)
def test_codes_are_kept_where_a_block_type_holds_them(options, type):
    settings = Settings.parse({"scale_dtype": "float16"} | options, OUTPUT_KEYS)
    scaled = encode(InMemory(WEIGHTS), recipe_for(WEIGHTS.shape, settings), None)
    assert exact_type(scaled) == type
    data = exact_blocks(scaled, type).data
    np.testing.assert_array_equal(by_package(data.load(), type), scaled.load())
    np.testing.assert_array_equal(data.read(np.s_[1:2, 3:6, 41:150]), data.load()[1:2, 3:6, 41:150])


def test_an_offset_of_its_own_is_kept():
    codes = InMemory(np.arange(64, dtype=np.uint8).reshape(1, 64) % 16)
    scale, bias = (InMemory(np.float16([[0.1, -0.3]]) * n) for n in (1, 7))
    scaled = Scaled(codes, "uint4", scale, (1, 32), bias=bias)
    for type in ("Q4_1", "Q5_1"):
        decoded = by_package(exact_blocks(scaled, type).data.load(), type)
        np.testing.assert_array_equal(decoded, scaled.load())


@pytest.mark.parametrize(
    ("options", "type"),
    [
        ({"type": "int4", "scale_dtype": "float32"}, "Q4_0"),
        ({"type": "int4", "group_size": 16}, "Q4_0"),
        ({"type": "int8", "scale_dtype": "float16"}, "Q4_0"),
        ({"type": "uint4", "scale_dtype": "float16"}, "Q4_0"),
        ({"type": "uint4", "scale_dtype": "float16"}, "Q4_1"),
        ({"type": "int4", "scale_dtype": "float16"}, "Q4_K"),
        ({"type": "nf4"}, "IQ4_NL"),
    ],
)
def test_nothing_is_rounded_to_make_it_fit(options, type):
    scaled = encode(InMemory(WEIGHTS), recipe_for(WEIGHTS.shape, Settings(**options)), None)
    with pytest.raises(QtoolError) as raised:
        exact_blocks(scaled, type).data.load()
    assert raised.value.code == "inexact"


def test_arrays_in_memory_cannot_be_of_a_block_type():
    with pytest.raises(QtoolError, match="Q4_K"):
        qtool.quantize(WEIGHTS, "Q4_K")
    with pytest.raises(QtoolError, match="Q4_K"):
        qtool.elementwise("add", WEIGHTS, 1, type="Q4_K")
