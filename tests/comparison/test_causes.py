"""Each injected fault gets exactly its own cause."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from qtool.commands.compare import compare
from tests.support.helpers import run
from tests.support.plain_quantization import (
    causes,
    checkpoint,
    codes,
    compared,
    messages,
    quantized,
    weights,
)
from tests.support.whole_faults import FAULTS

SCHEMES = {
    "int8-tensor": ((48, 80), 8, (0, 0), True),
    "int8-rows": ((96, 96), 8, (1, 0), True),
    "int8-rows-large": ((200, 448), 8, (1, 0), True),
    "int8-columns": ((72, 40), 8, (0, 1), True),
    "int8-tiles": ((256, 320), 8, (128, 128), True),
    "int8-conv": ((24, 16, 3, 3), 8, (1, 0, 0, 0), True),
    "int8-vector": ((512,), 8, (0,), True),
    "uint8-tensor": ((1, 12, 12, 16), 8, (0, 0, 0, 0), False),
    "uint8-rows": ((64, 200), 8, (1, 0), False),
    "int4-groups": ((64, 256), 4, (1, 32), True),
    "uint4-groups": ((128, 128), 4, (1, 64), False),
    "uint4-groups-down": ((256, 48), 4, (128, 1), False),
    "uint4-experts": ((4, 32, 128), 4, (1, 1, 32), False),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_own_cause_in_every_scheme_and_form(fault):
    cause, inject = FAULTS[fault]
    wrong = {}
    for number, (scheme, (shape, *how)) in enumerate(SCHEMES.items()):
        a, decoded = weights(shape), "float32" if number % 2 else "bfloat16"
        for form in ("codes", decoded) if (q := inject(quantized(a, *how))) else ():
            entry = compared(a, q.stored_as(form))
            if causes(entry) != [cause] or entry.ok:
                wrong[scheme, form] = messages(entry)
    assert not wrong


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_against_the_decoded_values_too(fault):
    cause, inject = FAULTS[fault]
    for scheme in ("uint8-rows", "uint4-groups"):
        shape, *how = SCHEMES[scheme]
        q = quantized(weights(shape), *how)
        for form in ("codes", "float32") if inject(q) else ():
            assert causes(compared(q.values, inject(q).stored_as(form))) == [cause], (scheme, form)


@pytest.mark.parametrize("form", ["codes", "float32", "bfloat16"])
@pytest.mark.parametrize(
    ("bits", "block", "factor"),
    [(8, (1, 0), 127 / 128), (8, (1, 32), 128 / 127), (4, (1, 32), 7 / 8), (4, (1, 32), 1.1)],
)
def test_a_factor_as_slight_as_the_rounding(bits, block, factor, form):
    a = weights((128, 256))
    q = quantized(a, bits, block)
    assert causes(compared(a, q.but(scale=q.scale * factor).stored_as(form))) == ["wrong_scale"]


@pytest.mark.parametrize("form", ["codes", "float32"])
def test_one_bad_row_in_a_large_tensor_is_named(form):
    a = weights((1500, 384))
    q = quantized(a, 8, (1, 0))
    q.scale[1234] *= 1.5
    entry = compared(a, q.stored_as(form))
    assert entry.sqnr_db > 30
    assert "times A in 1 of 1,500 rows (worst row 1234)" in messages(entry)


@pytest.mark.parametrize(
    ("fault", "scheme", "words"),
    [
        ("dropped scale", "int8-rows", "in every row: B holds the bare codes, so the scale was"),
        ("inverted scale", "int8-columns", "in every column: the scale is inverted"),
        ("negated scale", "int8-rows", "B is -1.000 times A throughout: the scale has the wrong"),
        ("each scale wrong", "int4-groups", "in every group of 32 along axis 1"),
        ("each scale wrong", "int8-conv", "in every channel of axis 0"),
        ("each scale wrong", "int8-tiles", "in every tile of 128x128"),
        ("bare codes", "uint8-rows", "the scale and zero point were dropped"),
        ("zero point plus one", "uint4-groups", "the zero point is off by one"),
        ("dropped zero point", "uint8-rows", "the zero point was dropped"),
        ("other sign", "int4-groups", "or the reverse (4 bits)"),
        ("other sign", "uint8-rows", "or the reverse (8 bits)"),
        ("AWQ order down", "uint4-groups", "along axis 0 are in AWQ's packing order"),
    ],
)
@pytest.mark.parametrize("form", ["codes", "float32"])
def test_the_message_gives_the_evidence(fault, scheme, words, form):
    shape, *how = SCHEMES[scheme]
    a = weights(shape)
    assert words in messages(compared(a, FAULTS[fault][1](quantized(a, *how)).stored_as(form)))


@pytest.mark.parametrize(
    ("bits", "fault"), [(2, "other sign"), (2, "zero point plus one"), (16, "zero point plus one")]
)
def test_the_narrowest_and_widest_codes(bits, fault):
    cause, inject = FAULTS[fault]
    a = weights((32, 128))
    assert causes(compared(a, inject(quantized(a, bits, (1, 32), False)).values)) == [cause]


def test_a_plain_factor_is_quoted():
    a = weights((8, 16))
    assert "B is 127.0 times A throughout" in messages(compared(a, a * 127))
    assert causes(compared(np.ones(64, "f4"), np.full(64, 127, "f4"))) == ["wrong_scale"]
    assert causes(compared(a[0, :6], a[0, :6] * 2)) == ["wrong_scale"]


@pytest.mark.parametrize("size", [64, 400])
def test_scales_along_the_wrong_axis(size):
    a = weights((size, size))
    q = quantized(a, 8, (1, 0))
    entry = compared(a, q.but(scale=q.scale.T, zero_point=q.zero_point.T, block=(size, 1)).tensor)
    assert causes(entry) == ["wrong_scale"]
    assert "wrong axis" in messages(entry)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("shape", [(96, 96), (40, 72), (520, 300), (3, 32, 32)])
def test_transposition(shape, bits):
    a = weights(shape)
    q = quantized(a, bits, (1,) * (len(shape) - 1) + (32,), signed=False)
    b = np.ascontiguousarray(q.values.swapaxes(-1, -2))
    entry = compared(a, b)
    assert causes(entry) == ["transposed"]
    assert ("shape" in codes(entry)) == (b.shape != shape)
    assert causes(compared(a, b.reshape(shape))) == ["transposed"]
    assert causes(compared(a, q.values.reshape(b.shape).swapaxes(-1, -2))) == (["transposed"])


def test_codes_transposed_without_their_scales():
    a = weights((128, 128))
    q = quantized(a, 8, (1, 0))
    assert causes(compared(a, q.but(codes=q.codes.T).tensor)) == ["transposed"]


def test_other_values_in_a_transposed_shape_are_only_a_wrong_shape():
    assert codes(compared(weights((40, 72)), weights((72, 40), seed=1))) == ["shape"]


def test_the_same_values_in_another_shape_are_not_a_transposition():
    a = weights((40, 72))
    entry = compared(a, a.reshape(72, 40))
    assert set(codes(entry)) == {"shape"}
    assert "in A's order" in messages(entry)


@pytest.mark.parametrize("shape", [(1, 3, 20, 20), (2, 8, 8, 8)])
def test_the_permute_that_is_suggested_for_nhwc_works(shape, tmp_path):
    a = np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", a.transpose(0, 2, 3, 1).copy())
    files = tmp_path / "a.npy", tmp_path / "b.npy"
    findings = run("compare", *files, "--json", status=1).json["tensors"][0]["findings"]
    (message,) = [finding["message"] for finding in findings if finding["code"] == "transposed"]
    assert "NHWC where A is NCHW" in message
    option = shlex.split(message.partition(" add ")[2])
    assert json.loads(option[1]) == {"b": {"permute": [0, 3, 1, 2]}}
    run("compare", *files, *option, "--exact")
    assert causes(compared(a, a.transpose(0, 2, 3, 1).reshape(shape))) == ["transposed"]


@pytest.mark.parametrize("form", ["codes", "float32"])
@pytest.mark.parametrize(
    ("bits", "block", "shrink"),
    [(8, (0, 0), 0.3), (8, (1, 0), 0.6), (8, (0, 1), 0.5), (4, (1, 64), 0.3), (8, (0, 0), 0.02)],
)
def test_clipping_is_named_and_does_not_fail(bits, block, shrink, form):
    a = weights((200, 320))
    entry = compared(a, quantized(a, bits, block, shrink=shrink).stored_as(form))
    assert causes(entry) == ["clipped"]
    assert entry.ok == (entry.sqnr_db >= 3)


def test_a_relu_is_clipping():
    a = weights((64, 64)) + 0.02
    assert causes(compared(a, a.clip(0))) == ["clipped"]


def test_plain_integers_read_with_the_other_sign():
    a = quantized(weights((64, 64)), 8, (1, 0)).codes.astype(np.int8)
    assert causes(compared(a, a.view(np.uint8))) == ["wrong_signedness"]


def test_codes_with_no_parameters_are_said_to_be_so():
    a = weights((64, 64))
    entry = compared(a, quantized(a, 8, (1, 0)).codes.astype(np.int8))
    assert codes(entry) == ["wrong_scale", "low_sqnr", "no_params"]
    assert "--params-b" in messages(entry)


def test_damage_of_no_known_kind_gets_no_cause():
    a = weights((128, 256))
    random = np.random.default_rng(2)
    spiked = np.where(random.random(a.shape) < 0.01, a + 1, a)
    for b in (
        spiked,
        random.permutation(a.ravel()).reshape(a.shape),
        np.abs(a),
        np.roll(a, 300)[::-1],
    ):
        assert causes(compared(a, b)) == []


def test_a_fault_in_the_window_alone_must_hold_for_the_whole_tensor():
    a, b = weights((1024, 512)), weights((1024, 512), seed=1)
    b[:128] = a[:128] * 2
    a[5, 5], b[5, 5] = 1, 2
    assert codes(compared(a, b)) == ["low_sqnr"]


def test_values_that_are_not_finite_do_not_hide_a_cause():
    a = weights((64, 64))
    b = a * 3
    b[0, 0] = np.nan
    assert codes(compared(a, b))[:2] == ["nonfinite", "wrong_scale"]


def awq_pair(layout):
    a = {"norm": 1 + weights((256,)), "q": weights((64, 256)), "up": weights((96, 256), seed=1)}
    columns, rows = np.random.default_rng(0).lognormal(0, 0.3, (2, 256)).astype(np.float32)
    folded = {"q": a["q"] * columns, "up": a["up"] * columns / rows[:96, None]}
    b = {
        n: replace(quantized(w, 4, (1, 128), False).tensor, layout=layout)
        for n, w in folded.items()
    }
    return checkpoint(a), checkpoint({"norm": a["norm"] / columns, **b})


def test_awq_folded_scales_are_explained_and_do_not_fail():
    result = compare(*awq_pair("awq"))
    assert result.ok
    assert [codes(entry) for entry in result.tensors] == [["folded_scales"]] * 3
    assert "computes the same" in result.notes[0].message


def test_the_same_scales_in_another_layout_are_a_fault():
    assert [causes(t) for t in compare(*awq_pair("gptq")).tensors[1:]] == [["wrong_scale"]] * 2
