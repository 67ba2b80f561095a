"""Every type against the scalar model, ml_dtypes and its specification."""

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support import scalar_arithmetic
from tests.support.helpers import assert_same
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("backend")

NARROW_INTEGERS = [
    name for name in scalar_arithmetic.INTEGERS if scalar_arithmetic.limits(name)[1] < 256
]


def weights(shape, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) * rng.lognormal(size=shape)).astype(F)


@pytest.mark.parametrize("name", NARROW_INTEGERS)
@pytest.mark.parametrize("rounding", ["half_even", "half_away", "to_zero"])
def test_every_integer_code_and_every_tie(name, rounding):
    low, high = scalar_arithmetic.limits(name)
    codes, zero_point = np.arange(low, high + 1), low + 1
    values = qtool.dequantize(qtool.QTensor(codes, name, 0.3, zero_point))
    assert_same(
        values, np.array([scalar_arithmetic.decode(code, 0.3, zero_point) for code in codes])
    )
    ties = (np.arange(low - 3, high + 3) - zero_point + 0.5).astype(F) * F(0.25)
    x = np.concatenate([ties, np.nextafter(ties, F(9e9)), np.nextafter(ties, F(-9e9)), values])
    q = qtool.quantize(x, name, scale=0.25, zero_point=zero_point, rounding=rounding)
    assert q.codes.tolist() == [
        scalar_arithmetic.encode(v, 0.25, zero_point, name, rounding) for v in x
    ]


@pytest.mark.parametrize(
    "name", [*scalar_arithmetic.FLOAT8, "float4_e2m1fn", "nf4", *scalar_arithmetic.MICRO]
)
def test_every_small_float_code(name):
    table = scalar_arithmetic.table(name)
    codes = np.arange(table.size)
    assert_same(qtool.dequantize(qtool.QTensor(codes, name, 0.5)), table * F(0.5))
    finite, expected = np.isfinite(table), codes.copy()
    if table.size == 16 and name != "nf4":
        expected[8] = 0  # ONNX encodes an exact -0 as +0 in float4
    encoded = qtool.quantize(table[finite] * 2, name, scale=2).codes
    np.testing.assert_array_equal(encoded, expected[finite])


@pytest.mark.parametrize("name", [*scalar_arithmetic.FLOAT8, "float4_e2m1fn"])
def test_small_floats_round_as_ml_dtypes_does(name):
    values = np.unique(scalar_arithmetic.table(name)[np.isfinite(scalar_arithmetic.table(name))])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, F(9e9)), np.nextafter(ties, F(-9e9)), values * 3])
    unsigned_zero = x + F(0) if name == "float4_e2m1fn" else x  # as ONNX has it
    expected = np.clip(unsigned_zero, values[0], values[-1]).astype(getattr(ml_dtypes, name))
    assert_same(qtool.quantize(x, name, scale=1).codes, expected.view(np.uint8))


@pytest.mark.parametrize("name", [*scalar_arithmetic.INTEGERS, *scalar_arithmetic.ARM])
@pytest.mark.parametrize(
    ("options", "block_shape"),
    [
        ({"per_tensor": True}, (3, 5, 11)),
        ({"axis": 1}, (3, 1, 11)),
        ({"axis": -1}, (3, 5, 1)),
        ({"group_size": 4}, (1, 1, 4)),
        ({"group_size": 2, "axis": 0}, (2, 1, 1)),
        ({"block_shape": (2, 3)}, (1, 2, 3)),
    ],
)
def test_minmax(name, options, block_shape):
    x = weights((3, 5, 11))
    x[0, :2], x[1, :2], x[2, :2] = 0, np.abs(x[1, :2]), -np.abs(x[2, :2])
    rounding = "half_away" if name in scalar_arithmetic.ARM else "half_even"
    scale_dtype = "bfloat16" if np.ptp(scalar_arithmetic.limits(name)) < 255 else "float32"
    for asymmetric in (False,) if name.startswith("qsymm") else (False, True):
        q = qtool.quantize(x, name, method="minmax", asymmetric=asymmetric, **options)
        assert q.block_shape == block_shape
        for at, block in scalar_arithmetic.blocks(x.shape, block_shape):
            scale, zero_point = scalar_arithmetic.minmax(x[block], name, asymmetric, scale_dtype)
            assert (q.scale[at], q.zero_point[at]) == (scale, zero_point)
            codes = [
                scalar_arithmetic.encode(v, scale, zero_point, name, rounding)
                for v in x[block].flat
            ]
            assert q.codes[block].ravel().tolist() == codes


@pytest.mark.parametrize(
    ("alias", "dtype", "zero_point", "codes"),
    [
        # Arm's types round ties away from zero. Signed32 is plain int32, which rounds them to even.
        ("QAsymmU8", "uint8", 10, [0, 7, 11, 13, 255]),
        ("QAsymmS8", "int8", 10, [-128, 7, 11, 13, 127]),
        ("QSymmS8", "int8", 0, [-128, -3, 1, 3, 127]),
        ("QSymmS16", "int16", 0, [-32768, -3, 1, 3, 32767]),
        ("Signed32", "int32", 0, [-100000, -2, 0, 2, 100000]),
    ],
)
def test_arm_nns_names_for_types(alias, dtype, zero_point, codes):
    x = np.float32([-100000, -2.5, 0.5, 2.5, 100000])
    q = qtool.quantize(x, alias, scale=1.0, zero_point=zero_point)
    assert (q.codes.dtype, q.codes.tolist()) == (dtype, codes)
    if alias.startswith("QSymm"):
        with pytest.raises(qtool.QtoolError, match="zero point"):
            qtool.quantize(x, alias, scale=1.0, zero_point=10)


@pytest.mark.parametrize(
    ("name", "block_shape", "has_zero_point"),
    [
        ("int8", (1, 80), False),
        ("uint16", (1, 80), True),
        ("int3", (1, 32), False),
        ("uint4", (1, 32), True),
        ("QAsymmU8", (4, 80), True),
        ("QAsymmS8", (4, 80), True),
        ("QSymmS16", (4, 80), False),
        ("qsymm8_per_channel", (1, 80), False),
        ("Signed32", (1, 80), False),
        ("FP8", (1, 80), False),
        ("nf4", (1, 64), False),
        ("nvfp4", (1, 16), False),
    ],
)
def test_defaults(name, block_shape, has_zero_point):
    q = qtool.quantize(weights((4, 80)), name)
    assert (q.block_shape, bool(q.zero_point.any())) == (block_shape, has_zero_point)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("size", [1e-44, 1e-30, 1e-7, 1e9, 3e38])
@pytest.mark.parametrize("name", ["int4", "uint8", "fp8"])
def test_scales_are_never_zero_or_infinite(name, dtype, size):
    q = qtool.quantize(np.array([size, -size, size / 3], F), name, scale_dtype=dtype)
    assert np.isfinite(q.scale).all() and q.scale.all()
    assert_same(q.scale.astype(getattr(ml_dtypes, dtype, dtype)).astype(F), q.scale)


@pytest.mark.parametrize(
    ("name", "element", "top_exponent"),
    [("mxfp4", ml_dtypes.float4_e2m1fn, 2), ("mxfp8", ml_dtypes.float8_e4m3fn, 8)],
)
def test_mx_follows_the_ocp_specification(name, element, top_exponent):
    """Section 6.3: the scale is 2^(floor(log2 max|x|) - emax), and elements are clamped."""
    x = weights((6, 96)) * F(10.0) ** np.arange(-30, 30, 10, dtype=F)[:, None]
    x[0, :32] = 2.0 ** np.arange(-32, 0)
    groups = x.reshape(6, 3, 32).astype(np.float64)
    scale = 2 ** (np.floor(np.log2(np.abs(groups).max(-1))) - top_exponent)
    top = float(ml_dtypes.finfo(element).max)
    codes = np.clip(groups / scale[..., None], -top, top).astype(F).astype(element)
    q = qtool.quantize(x, name)
    assert_same(q.scale, scale.astype(F))
    assert_same(q.codes, codes.view(np.uint8).reshape(x.shape))


def test_nvfp4_follows_nvidias_recipe():
    x = weights((5, 64))
    groups = x.reshape(5, 4, 16)
    factor = np.abs(x).max() / F(6 * 448)
    blocks = (np.abs(groups).max(-1) / (6 * factor)).astype(ml_dtypes.float8_e4m3fn)
    scale = blocks.astype(F) * factor
    codes = np.clip(groups / scale[..., None], -6, 6).astype(ml_dtypes.float4_e2m1fn)
    q = qtool.quantize(x, "nvfp4")
    assert_same(q.scale, scale)
    assert_same(q.codes, codes.view(np.uint8).reshape(x.shape))


def test_nf4_takes_the_nearest_table_entry():
    x = weights((4, 128))
    groups = x.reshape(4, 2, 64)
    peak = np.abs(groups).max(-1)
    distances = np.abs(
        (groups / peak[..., None])[..., None].astype(np.float64) - scalar_arithmetic.NF4
    )
    q = qtool.quantize(x, "nf4", scale_dtype="float32")
    assert_same(q.scale, peak)
    np.testing.assert_array_equal(q.codes, distances.argmin(-1).reshape(x.shape))


@pytest.mark.parametrize(
    "name", ["int2", "uint3", "int4", "int8", "int32", "nf4", *scalar_arithmetic.MICRO]
)
def test_mse_is_never_worse_than_minmax_in_any_block(name):
    x = weights((16, 256))
    errors = {}
    for method in ("minmax", "mse"):
        q = qtool.quantize(x, name, method=method)
        squares = (qtool.dequantize(q).astype(np.float64) - x) ** 2
        errors[method] = squares.reshape(q.scale.size, -1).sum(1)
    assert (errors["mse"] <= errors["minmax"] * 1.0001 + 1e-12).all()
    assert name == "int32" or errors["mse"].sum() < errors["minmax"].sum()


def test_mse_clips_one_very_large_block():
    x = np.random.default_rng(0).laplace(size=(300, 300)).astype(F)
    by_method = [qtool.quantize(x, "int4", per_tensor=True, method=m) for m in ("minmax", "mse")]
    plain, searched = (scalar_arithmetic.sqnr(x, qtool.dequantize(q)) for q in by_method)
    assert searched > plain + 4


@pytest.mark.peers
def test_microscaling_types_agree_with_compressed_tensors():
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    x = weights((32, 128))
    t = torch.from_numpy(x)
    args = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    divisor = generate_gparam(t.min(), t.max())
    groups = t.reshape(32, -1, 16)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, divisor)
    theirs = fake_quantize(t, scale, zero, args, global_scale=divisor).numpy()
    # That library divides by its global scale where NVIDIA's multiplies.
    np.testing.assert_allclose(qtool.dequantize(qtool.quantize(x, "nvfp4")), theirs, rtol=5e-7)


@pytest.mark.peers
def test_mxfp4_agrees_with_ggml():
    import gguf

    x, kind = weights((32, 128)), gguf.GGMLQuantizationType.MXFP4
    theirs = gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind)
    np.testing.assert_array_equal(qtool.dequantize(qtool.quantize(x, "mxfp4")), theirs)
