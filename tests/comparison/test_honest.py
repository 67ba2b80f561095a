"""No false alarms: error that is nobody's fault gets no cause."""

import ml_dtypes
import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory
from qtool.commands.compare import compare
from qtool.schemes.tensor import Tensor
from tests.support.gptq import compensated
from tests.support.helpers import corpus_cases, run
from tests.support.plain_quantization import (
    causes,
    checkpoint,
    compared,
    messages,
    quantized,
    weights,
)


def references():
    random = np.random.default_rng(0)
    outliers = weights((64, 256))
    outliers[:, 7] *= 30
    outliers[3, 100] = 5
    return {
        "trained": weights((160, 288)),
        "outliers": outliers,
        "uniform": random.uniform(-1, 1, (32, 128)).astype(np.float32),
        "relu": random.normal(size=(32, 128)).clip(0).astype(np.float32),
        "columns": (random.normal(size=128) + 0.1 * random.normal(size=(64, 128))).astype("f4"),
        "norm": (1 + 0.02 * random.normal(size=(1, 576))).astype(np.float32),
        "tiny": weights((4, 8)),
    }


def alarms(a, b):
    result = compare(checkpoint(a), checkpoint(b))
    assert result.summary.compared == len(a)
    return {entry.name: messages(entry) for entry in result.tensors if causes(entry)}


@pytest.mark.parametrize("rounding", [np.rint, np.trunc])
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8, 16])
def test_minmax(bits, rounding):
    a, b = {}, {}
    for name, values in references().items():
        for block, signed, form in [
            ((0, 0), True, "float32"),
            ((0, 0), False, "codes"),
            ((1, 0), True, "bfloat16"),
            ((0, 1), False, "float32"),
            ((1, 32), True, "codes"),
            ((1, 32), False, "float32"),
        ]:
            key = f"{name} {block} {signed} {form}"
            a[key], b[key] = (
                values,
                quantized(values, bits, block, signed, rounding).stored_as(form),
            )
    assert not alarms(a, b)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"type": f"{sign}int{bits}", "method": "mse"}
            for sign in ("", "u")
            for bits in (2, 3, 4, 8)
        ),
        *({"type": f"int{bits}", "method": "mse", "per_tensor": True} for bits in (2, 4, 8)),
        *({"type": name} for name in ("fp8", "float8_e5m2", "nf4", "mxfp4", "mxfp8", "nvfp4")),
    ],
    ids=str,
)
def test_fitted_scales_and_small_floats(options):
    a = references()
    b = {name: qtool.quantize(values, **options) for name, values in a.items()}
    assert not {t.name: messages(t) for t in qtool.compare(a, b).tensors if causes(t)}
    assert not alarms(a, {name: qtool.dequantize(q, dtype="float32") for name, q in b.items()})


@pytest.mark.parametrize("form", ["codes", "float32"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_error_compensation_has_no_cause_but_does_not_hide_one(bits, form):
    a = weights((96, 256))
    inputs = np.random.default_rng(0).normal(size=(a.shape[1], 40))
    q = compensated(a, inputs @ inputs.T / 40 + 0.1 * np.eye(a.shape[1]), bits)
    assert causes(compared(a, q.stored_as(form))) == []
    if bits > 2:
        off_by_one = q.but(zero_point=q.zero_point + 1).stored_as(form)
        assert causes(compared(a, off_by_one)) == ["wrong_zero_point"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("bits", "loudness"), [(6, 6400), (6, 25600), (8, 12800), (8, 51200)])
def test_columns_that_make_up_for_a_massive_input_are_no_damage(bits, loudness, transposed):
    """One token's input is thousands of times the others, as the first one's is in most models."""
    a, first = weights((256, 256)), np.zeros(256)
    first[[7, 100, 101]] = loudness, 70, 70
    moments = np.outer(first, first) + 1024 * np.eye(256)
    b = compensated(a, moments, bits, by_size=True, damping=0).values
    sqnr = 10 * np.log10((a * a).sum(0) / ((b - a) ** 2).sum(0))
    assert sqnr.min() < 6

    def found(values):
        return compared(*(np.ascontiguousarray(w.T if transposed else w) for w in (a, values)))

    assert causes(found(b)) == []
    for wrong in (weights((256, 2), seed=1), a[:, 40:42] + 8 * weights((256, 2), seed=1)):
        damaged = b.copy()
        damaged[:, 40:42] = wrong
        assert causes(entry := found(damaged)) == ["wrong_values"]
        assert " 40:42 are wrong" in messages(entry)


def test_a_block_that_calibration_spends_on_a_massive_input_is_no_damage():
    """Every row errs more in that block, and a few lose it altogether."""
    a, noise, block = weights((128, 1536)), weights((128, 1536), seed=1), slice(1024, 1280)
    usual = a + noise / 50
    spent = usual.copy()
    spent[:, block] += noise[:, block] / 10
    lost = -0.7 * a[40, block] + noise[40, block]
    spent[40, block] = usual[40, block] = lost
    assert causes(compared(a, spent)) == []
    assert causes(compared(a, usual)) == ["wrong_values"]
    spent[70] = noise[70]
    assert causes(entry := compared(a, spent)) == ["wrong_values"]
    assert "rows 70:71 are wrong" in messages(entry)


@pytest.mark.parametrize("seed", range(3))
def test_outputs_of_like_tokens_through_a_rounded_weight(seed):
    """Their error is nearly a factor for each row times one for each column."""
    random = np.random.default_rng(seed)
    tokens = random.normal(1, 0.2, (128, 1)) * random.normal(size=256) + weights((128, 256), seed)
    w = weights((192, 256), seed)
    y, rounded = (np.float32(tokens @ each.T) for each in (w, quantized(w, 6, (1, 64)).values))
    assert compared(y, rounded).findings == []


@pytest.mark.parametrize("form", ["codes", "float32"])
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_scales_refitted_to_one_weighty_column(bits, form):
    """As llama.cpp does with an imatrix: codes first, then the scale by weighted least squares."""
    a = weights((192, 256))
    q, importance = quantized(a, bits, (1, 32)), np.where(np.arange(256) == 70, 1e4, 1)
    sums = [(importance * q.codes * x).reshape(192, -1, 32).sum(-1) for x in (a, q.codes)]
    assert compared(a, q.but(scale=sums[0] / sums[1]).stored_as(form)).findings == []


def test_rounded_and_truncated_floats():
    a = references()
    for change in (
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: x.astype(np.float16),
        lambda x: (x.view(np.uint32) & 0xFFFF0000).view(np.float32),
        lambda x: (x.view(np.uint32) & 0xFFF00000).view(np.float32),
    ):
        assert not alarms(a, {name: change(values) for name, values in a.items()})


@pytest.mark.parametrize("size", [0.003, 0.03, 0.3])
def test_fine_tuned_copies(size):
    a, random = references(), np.random.default_rng(1)

    def tuned(x):
        drift = random.normal(size=x.shape) + random.normal(size=x.shape[-1]) + 0.5
        return (x * (1 - size / 2) + size * x.std() * drift).astype(np.float32)

    del a["norm"]  # its decay would be all of its change, and that is a factor
    assert not alarms(a, {name: tuned(values) for name, values in a.items()})


def test_unrelated_and_tiny_tensors():
    random = np.random.default_rng(0)
    a, b = {}, {}
    for number in range(40):
        for shape in [(), (1,), (2,), (3,), (2, 2), (8,), (4, 4), (5, 16)]:
            x, y = random.normal(size=(2, *shape)).astype(np.float32)
            a[f"{number} {shape}"], b[f"{number} {shape}"] = x, y * 10.0 ** (number % 3 - 1)
            a[f"{number} {shape} near"], b[f"{number} {shape} near"] = x, x + y / 100
    a["large"], b["large"] = weights((300, 300)), weights((300, 300), seed=1)
    a["norm"], b["norm"] = 1 + weights((576,)), 1.05 + weights((576,), seed=1)
    assert not alarms(a, b)


class Counted(InMemory):
    values_read = 0

    def read(self, box):
        self.values_read += self.data[box].size
        return super().read(box)


@pytest.mark.parametrize(("bits", "form"), [(8, "codes"), (4, "codes"), (8, "bfloat16")])
def test_a_healthy_tensor_is_read_once(bits, form):
    a = Counted(weights((1100, 1024)))
    assert compared(Tensor.plain("w", a), quantized(a.data, bits, (1, 32)).stored_as(form)).ok
    assert a.values_read == a.size


@pytest.mark.parametrize("case", corpus_cases("layouts"))
def test_published_layouts_against_their_own_decoding(case):
    files = case["root"] / case["expected"], case["root"] / case["input"]
    result = run("compare", *files, "--json", status=None).json
    assert not {t["name"]: messages(t) for t in result["tensors"] if t["findings"]}
    assert result["ok"]
