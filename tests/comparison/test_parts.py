"""Faults in a part of a tensor are found, named and placed."""

import numpy as np
import pytest

from qtool.commands.compare import compare
from qtool.comparison.parts import lines
from tests.support.partial_faults import PARTS
from tests.support.plain_quantization import (
    causes,
    checkpoint,
    codes,
    compared,
    messages,
    quantized,
    weights,
)

A, OTHER = weights((256, 192)), weights((256, 192), seed=1)


def stored(values, bits=8):
    return quantized(values, bits, (1,) * (values.ndim - 1) + (32,)).tensor


@pytest.mark.parametrize("fault", PARTS)
def test_each_fault_in_codes_and_in_floats(fault):
    faulty, cause, place = PARTS[fault](A, OTHER, np.random.default_rng(0))
    for how, form in [
        ((8, (1, 0)), "codes"),
        ((8, (0, 0)), "bfloat16"),
        ((4, (1, 32)), "float32"),
        ((4, (1, 64), False), "codes"),
    ]:
        entry = compared(A, quantized(faulty, *how).stored_as(form))
        assert (entry.ok, causes(entry)) == (False, [cause]), (how, form)
        assert place in messages(entry)


def test_the_answer_does_not_depend_on_pieces_or_sections(small_pieces, monkeypatch, backend):
    monkeypatch.setattr(lines, "_SECTION", 100)
    a, b = A[:, :64], A[:, :64].copy()
    b[120:130] = 0
    assert messages(compared(a, stored(b))) == "B is zero in rows 120:130, and A is not"
    long, zeroed = weights((4, 9000)), weights((4, 9000)) * np.float32([[1], [1], [0], [1]])
    assert "rows 2:3" in messages(compared(long, stored(zeroed)))


def test_zeroed_rows_do_not_pass_for_the_step_that_they_are_given():
    b = A.copy()
    b[7] = 0
    assert compared(A, stored(A), max_steps=1).ok
    entry = compared(A, stored(b), max_steps=1)
    assert (entry.ok, entry.max_steps, codes(entry)) == (False, 0, ["all_zero"])
    assert compared(A, stored(b), min_sqnr=15).findings[0].severity == "warning"


def test_a_faint_row_is_missed_neither_beside_loud_ones_nor_in_a_band():
    a = A * np.where(np.arange(256) % 50 == 3, np.float32(0.03), 1)[:, None].astype("f4")
    for rows in (slice(53, 54), slice(100, 110)):
        b = a.copy()
        b[rows] = 0
        assert f"rows {rows.start}:{rows.stop}," in messages(compared(a, stored(b, 4)))


def test_scattered_rows_are_counted():
    b = A.copy()
    b[::8] = 0
    assert "rows 0:1, 8:9, 16:17 and 29 more" in messages(compared(A, stored(b)))


def test_similar_rows_that_were_exchanged():
    a = A * 0.2 + A[0]
    b = a.copy()
    b[[5, 90]] = a[[90, 5]]
    assert "rows 5:6 and rows 90:91 are exchanged" in messages(compared(a, stored(b)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: a[[*range(192), *range(64)]], "rows 192:256 of B are rows 0:64 of A"),
        (lambda a: np.roll(a, 128, 0), "rows 0:128 and rows 128:256 are exchanged"),
        (lambda a: np.roll(a, 48, 1), "out of order: columns 0:48 of B are columns 144:192 of A"),
    ],
)
def test_shards_merged_in_the_wrong_order(change, words):
    entry = compared(A, stored(change(A), 4))
    assert causes(entry) == ["misplaced"]
    assert words in messages(entry)


def test_an_order_is_not_named_unless_undoing_it_works():
    """Neighbouring rows are alike, so an order that is nearly right removes much of the error."""
    a = np.repeat(A[::2], 2, axis=0) + OTHER / 2
    halves = np.arange(256).reshape(-1, 2, 16).swapaxes(1, 2).ravel()
    nearly = np.where(np.arange(256) % 6 < 4, np.arange(256) ^ 1, np.arange(256))
    assert causes(compared(a, stored(a[nearly][halves]))) == ["misplaced"]


def test_a_bias_in_the_other_rotary_order():
    a = weights((384,))
    assert causes(compared(a, a.reshape(-1, 2, 32).swapaxes(1, 2).ravel())) == ["rotary_order"]


@pytest.mark.parametrize("form", ["codes", "float32", "integers"])
@pytest.mark.parametrize(
    ("shape", "box", "place"),
    [
        ((64, 96), np.s_[:, 40:43], "columns 40:43"),
        ((1, 1000), np.s_[:, 7:10], "columns 7:10"),
        ((1, 28, 28, 32), np.s_[..., 5:7], "columns 5:7 of axis 3"),
        ((1, 28, 28, 32), np.s_[:, :, 26:], "indices 26:28 of axis 2"),
        ((1, 40, 40, 3), np.s_[:, :, 38:], "indices 38:40 of axis 2"),
        ((1, 32, 14, 14), np.s_[:, 9:11], "indices 9:11 of axis 1"),
    ],
)
def test_a_few_lines_of_a_dump_100_steps_off(shape, box, place, form):
    random = np.random.default_rng(0)
    q = quantized(random.normal(size=shape).astype("f4"), 8, (0,) * len(shape), signed=False)
    near = (q.codes + random.integers(-1, 2, shape)).clip(0, 255)
    far = near.copy()
    far[box] += np.where(far[box] < 128, 100, -100)

    def side(values):
        return values.astype("u1") if form == "integers" else q.but(codes=values).stored_as(form)

    assert compared(side(q.codes), side(near)).findings == []
    entry = compared(side(q.codes), side(far))
    assert not entry.ok
    assert place in messages(entry)


def test_lines_with_a_fault_that_can_be_undone_get_its_name_and_their_place():
    q = quantized(A, 8, (1, 0))
    q.scale[30:40] *= 0.25
    entry = compared(A, q.tensor)
    assert causes(entry) == ["wrong_scale"]
    assert "rows 30:40" in messages(entry)


@pytest.mark.parametrize("form", ["codes", "float32"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_lines_that_a_shared_scale_has_rounded_away_are_no_fault(bits, form):
    loud_rows, loud_column, spikes = A.copy(), A.copy(), A.copy()
    loud_rows[::37] *= 4 * 2**bits
    loud_column[:, 70] = 2**bits
    spikes[::9, 100] = 0.2 * 2**bits
    for a, block in [
        (loud_rows, (0, 0)),
        (loud_rows, (32, 1)),
        (loud_column, (1, 32)),
        (spikes, (1, 0)),
    ]:
        assert causes(compared(a, quantized(a, bits, block).stored_as(form))) == [], block


def model():
    a = {f"{layer}.{n}": weights((64, 96), seed) for seed, (layer, n) in enumerate(
        (layer, n) for layer in range(3) for n in ("gate", "up")
    )}  # fmt: skip
    return a | {f"{layer}.norm": 1 + weights((96,), layer) for layer in range(3)}


def findings(a, b, **options):
    result = compare(checkpoint(a), checkpoint(b), **options)
    return {entry.name: entry.findings[0] for entry in result.tensors if not entry.ok}


@pytest.mark.parametrize("pair", [("1.gate", "1.up"), ("0.norm", "2.norm")])
def test_exchanged_tensors_name_each_other(pair):
    a = model()
    b = a | dict(zip(pair, (a[name] for name in pair[::-1]), strict=True))
    found = findings(a, {name: stored(w, 4) if w.ndim > 1 else w for name, w in b.items()})
    assert found.keys() == set(pair)
    for name, other in (pair, pair[::-1]):
        assert found[name].code == "wrong_tensor"
        assert f"'{other}'" in found[name].message and "exchanged" in found[name].message


def test_a_copy_is_traced_to_a_tensor_that_was_not_selected():
    a = model()
    found = findings(a, a | {"0.norm": a["1.norm"]}, include="0.*")
    assert found["0.norm"].message == "B matches A's '1.norm' exactly"


@pytest.mark.parametrize("box", [np.s_[16:32], np.s_[:, 48:]])
def test_a_band_is_traced_to_its_layer(box):
    a = model()
    merged = a["1.up"].copy()
    merged[box] = a["2.up"][box]
    found = findings(a, a | {"1.up": stored(merged)})
    assert found["1.up"].message.endswith("they match A's '2.up'")
