"""Every view gives NumPy's answer for any box."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool import arrays
from qtool.arrays import boxes, stored
from qtool.storage.opening import open_data_file
from tests.support import scalar_arithmetic

shapes = st.lists(st.integers(1, 9), max_size=4).map(tuple)


def box_in(data, shape):
    ends = [sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in shape]
    return tuple(slice(*pair) for pair in ends)


def counting(shape, dtype="int32"):
    return np.arange(prod(shape)).astype(dtype).reshape(shape)


@settings(max_examples=300)
@given(st.data(), shapes)
def test_chains_of_views(tmp_path_factory, data, shape):
    expected = counting(shape)
    path = tmp_path_factory.getbasetemp() / "views.bin"
    path.write_bytes(b"pad" + expected.tobytes())
    array = arrays.Stored(open_data_file(path), 3, shape, "int32")
    for step in data.draw(st.lists(st.sampled_from("trbcgy"), max_size=4)):
        rank = expected.ndim
        if step == "t":
            axes = data.draw(st.permutations(range(rank)))
            array, expected = arrays.transpose(array, axes), expected.transpose(axes)
        elif step == "r":
            shape = tuple(
                data.draw(st.permutations([prod(expected.shape[:2]), *expected.shape[2:]]))
            )
            array, expected = arrays.reshape(array, shape), expected.reshape(shape)
        elif step == "b":
            shape = (2, *(3 if n == 1 else n for n in expected.shape))
            array, expected = arrays.broadcast(array, shape), np.broadcast_to(expected, shape)
        elif step == "c":
            box = box_in(data, expected.shape)
            array, expected = arrays.crop(array, box), np.asarray(expected[box])
        elif step == "g" and rank:
            axis = data.draw(st.integers(0, rank - 1))
            positions = st.integers(0, expected.shape[axis] - 1)
            index = np.array(data.draw(st.lists(positions, min_size=1, max_size=9)))
            array = arrays.Gathered(array, axis, arrays.InMemory(index))
            expected = np.take(expected, index, axis)
        elif step == "y" and rank:
            array, expected = arrays.as_bytes(array), np.ascontiguousarray(expected).view(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "PIECE", data.draw(st.sampled_from([4, 1 << 20])))
        patch.setattr(stored, "_PANEL_BYTES", data.draw(st.sampled_from([16, 200, 1 << 20])))
        patch.setattr(stored, "_SHORT_RUN", data.draw(st.sampled_from([0, 24, 8192])))
        for _ in range(2):
            box = box_in(data, expected.shape)
            np.testing.assert_array_equal(array.read(box), expected[box], strict=True)


@given(st.data(), st.integers(1, 8), st.integers(1, 100), st.sampled_from(["uint8", "int32"]))
def test_packing_matches_a_bit_stream(data, bits, count, word):
    codes = np.random.default_rng(count).integers(0, 2**bits, (3, count)).astype(np.uint8)
    packed = arrays.Packed(arrays.InMemory(codes), bits, word)
    words = packed.load()
    np.testing.assert_array_equal(scalar_arithmetic.unpack(words, bits, count, False), codes)
    box = box_in(data, packed.shape)
    np.testing.assert_array_equal(packed.read(box), words[box])
    box = box_in(data, codes.shape)
    unpacked = arrays.unpack(arrays.InMemory(words), bits, count, signed=True)
    np.testing.assert_array_equal(
        unpacked.read(box), scalar_arithmetic.unpack(words, bits, count, True)[box]
    )


@given(st.data(), st.lists(st.integers(0, 70), max_size=3).map(tuple), st.integers(20, 3000))
def test_pieces_of_a_band_run_through_the_data_in_whole_blocks(data, shape, size):
    block = tuple(data.draw(st.integers(1, n or 1)) for n in shape)
    positions, seen = counting(shape), [np.empty(0, np.int32)]
    for box in arrays.pieces(shape, boxes.band(shape, block), size):
        assert all(part.start % b == 0 for part, b in zip(box, block, strict=True))
        assert not box or box[-1].start % boxes.ROW_CUT == 0
        seen.append(np.ravel(positions[box]))
    np.testing.assert_array_equal(np.concatenate(seen), positions.ravel())


def test_a_single_long_row_is_cut():
    first = next(arrays.pieces((1, 1 << 40)))
    assert first == (slice(0, 1), slice(0, boxes.PIECE))
