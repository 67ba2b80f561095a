"""The backend, the thread count and the piece size never change a written byte."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qtool
from qtool import kernels
from qtool.arrays import boxes
from qtool.schemes.fitting import mse
from tests.support import scalar_arithmetic
from tests.support.helpers import assert_same, read_safetensors, write_safetensors

CONDITIONS = [
    (backend, threads, piece)
    for backend, threads, piece in [
        ("numpy", 1, 1 << 20),
        ("native", 1, 1 << 20),
        ("native", 3, 32),
        ("numpy", 2, 250),
    ]
    if backend in kernels.available()
]


@st.composite
def tensors(draw, shape=None):
    sizes = st.sampled_from([0, 1, 1, 2, 3, 5, 7, 17, 33, 70])
    shape = tuple(draw(st.lists(sizes, max_size=3))) if shape is None else shape
    shape = shape if np.prod(shape) < 6000 else shape[1:]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = rng.normal(size=shape) * draw(st.sampled_from([1, 1, 1e-42, 1e-20, 3e4, 4e37]))
    style = draw(st.sampled_from(["plain", "plain", "positive", "negative", "sparse", "zero"]))
    x = {"positive": abs(x), "negative": -abs(x), "zero": x * 0}.get(style, x)
    if style == "sparse" and shape:
        x[..., : shape[-1] // 2] = 0
    return np.asarray(x, np.float32).astype(draw(st.sampled_from([np.float32, ml_dtypes.bfloat16])))


@st.composite
def options_for(draw, shape):
    name = draw(st.sampled_from(scalar_arithmetic.ALL_TYPES))
    options = {"type": name, "method": draw(st.sampled_from(["minmax", "mse"]))}
    if name in scalar_arithmetic.MICRO:
        return options
    options["scale_dtype"] = draw(st.sampled_from([None, "float32", "float16", "bfloat16"]))
    if name in scalar_arithmetic.INTEGERS:
        options["symmetric"] = draw(st.sampled_from([None, True, False]))
        options["rounding"] = draw(st.sampled_from([None, "half_away", "to_zero"]))
    choices = [{}, {"per_tensor": True}]
    if shape:
        axis, size = draw(st.integers(-1, len(shape) - 1)), draw(st.sampled_from([1, 3, 16, 40]))
        tile = [draw(st.integers(1, 9)) for _ in shape]
        choices += [{"axis": axis}, {"axis": axis, "group_size": size}, {"block_shape": tile}]
    return options | draw(st.sampled_from(choices))


def same_under_all_conditions(write, path):
    written = set()
    for backend, threads, piece in CONDITIONS:
        with pytest.MonkeyPatch.context() as patch, kernels.using(backend):
            patch.setattr(boxes, "PIECE", piece)
            write(path, threads)
        written.add(path.read_bytes())
    assert len(written) == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("determinism")


@settings(max_examples=250)
@given(st.data(), tensors(), st.sampled_from([20, mse.WHOLE_BLOCK]))
def test_quantize_and_dequantize(folder, data, x, whole_block):
    options = data.draw(options_for(x.shape))
    source = write_safetensors(folder / "x.safetensors", {"x": x})
    q = folder / data.draw(st.sampled_from(["q.safetensors", "q.npz"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mse, "WHOLE_BLOCK", whole_block)
        same_under_all_conditions(
            lambda path, threads: qtool.files.quantize(source, path, threads=threads, **options), q
        )
        in_memory = qtool.quantize(x, **options)
    dtype = data.draw(st.sampled_from(["float32", "float16", "bfloat16"]))
    out = {"dtype": dtype, "overflow": "inf"}
    same_under_all_conditions(
        lambda path, threads: qtool.files.dequantize(q, path, threads=threads, **out),
        folder / "y.safetensors",
    )
    assert_same(read_safetensors(folder / "y.safetensors")["x"], qtool.dequantize(in_memory, **out))


@settings(max_examples=120)
@given(st.data(), tensors(), st.sampled_from(["add", "sub", "mul", "div", "power", "prelu", "min"]))
def test_elementwise(folder, data, a, op):
    kept = a.shape[data.draw(st.integers(0, a.ndim)) :]
    b = data.draw(tensors(tuple(data.draw(st.sampled_from([1, n])) for n in kept)))
    sides = [folder / "a.safetensors", folder / "b.safetensors"]
    for path, x in zip(sides, data.draw(st.permutations([a, b])), strict=True):
        qtool.save(path, {"x": qtool.quantize(x, **data.draw(options_for(x.shape)))})
    options = data.draw(options_for(a.shape))
    same_under_all_conditions(
        lambda path, threads: qtool.files.elementwise(op, *sides, path, threads=threads, **options),
        folder / "r.safetensors",
    )
