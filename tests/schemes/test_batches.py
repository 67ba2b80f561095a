"""Small tensors are encoded in stacks, to the bytes that each would get alone."""

import numpy as np
import pytest

import qtool
from qtool.schemes.types import SCALED_TYPES
from tests.support.helpers import assert_same, refused, run, write_safetensors

SHAPES = [(4, 64), (3, 40), (2, 3, 32)]
OPTIONS = [
    *({"type": type} for type in SCALED_TYPES),
    {"type": "uint4", "symmetric": True},
    {"type": "int8", "method": "mse", "axis": -1},
    {"type": "fp8", "method": "mse", "block_shape": (2, 16)},
    {"type": "uint8", "per_tensor": True, "scale_dtype": "float16"},
]


def weights():
    rng = np.random.default_rng(0)
    return {f"w{n}": rng.normal(0, n + 1, SHAPES[n % 3]).astype(np.float32) for n in range(12)}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_is_as_it_would_be_alone(tmp_path, options):
    tensors, out = weights(), tmp_path / "q.safetensors"
    result = qtool.files.quantize(
        write_safetensors(tmp_path / "s.safetensors", tensors), out, **options
    )
    with qtool.load(out) as written:
        for entry in result.tensors:
            original = tensors[entry.name]
            alone = qtool.quantize(original, **options)
            assert_same(written[entry.name].codes, alone.codes)
            assert_same(written[entry.name].scale, alone.scale)
            error = original.astype(np.float64) - qtool.dequantize(alone, dtype="float32")
            if error.any():
                sqnr = 10 * np.log10(
                    np.square(original, dtype=np.float64).sum() / np.square(error).sum()
                )
                assert entry.sqnr_db == pytest.approx(sqnr, abs=1e-3)


def test_an_error_names_the_tensor_that_has_it(tmp_path):
    tensors = weights()
    tensors["w6"][1, 1] = np.nan
    source = write_safetensors(tmp_path / "s.safetensors", tensors)
    assert "tensor 'w6': it holds NaN" in refused("quantize", source, tmp_path / "q.safetensors")
    run("quantize", source, tmp_path / "q.safetensors", "--exclude", "w6")
