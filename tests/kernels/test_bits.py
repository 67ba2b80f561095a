import numpy as np
import pytest

from qtool import kernels
from tests.support import kernel_cases

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("spare", [0, 3])
@pytest.mark.parametrize("bits", range(1, 9))
def test_each_row_is_one_little_endian_integer(bits, spare):
    rng = np.random.default_rng(bits)
    for count in range(70):
        row_bytes = -(-count * bits // 8) + spare
        codes = kernel_cases.stored(rng, "int8", (2, count))
        fields = codes.astype(int) % (1 << bits)
        numbers = [sum(code << i * bits for i, code in enumerate(row)) for row in fields.tolist()]
        packed = kernels.pack(codes, bits, row_bytes)
        assert packed.tobytes() == b"".join(n.to_bytes(row_bytes, "little") for n in numbers)
        packed[:, row_bytes - spare :] = 255
        kernel_cases.assert_same(kernels.unpack(packed, bits, count), fields.astype(np.uint8))
        signed = fields - (fields >> (bits - 1) << bits)
        kernel_cases.assert_same(
            kernels.unpack(packed, bits, count, signed=True), signed.astype(np.int8)
        )


def test_the_high_nibble_can_come_first():
    data = np.uint8([0x1F, 0x82])
    assert kernels.unpack(data, 4, 4, high_first=True).tolist() == [1, 15, 8, 2]
    assert kernels.unpack(data, 4, 3, high_first=True, signed=True).tolist() == [1, -1, -8]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(0, 4), (1, 9), (16, 17), (300, 131), (2, 70, 100), (5, 4, 5)])
def test_transposing_a_slice_of_columns(dtype, shape):
    data = kernel_cases.stored(np.random.default_rng(0), dtype, (*shape[:-1], 256))[
        ..., 3 : 3 + shape[-1]
    ]
    transposed = kernels.transpose(data)
    assert transposed.flags.c_contiguous
    kernel_cases.assert_same(transposed, data.swapaxes(-1, -2))


def test_fields_become_rows_in_the_order_given(backend):
    data = np.array([[[0x21, 0x65], [0x43, 0x87]]], np.uint8)
    rows = kernels.unpack_rows(data, 4, (0, 2, 1, 3))
    assert rows.tolist() == [[[1, 5], [3, 7], [2, 6], [4, 8]]]


def test_picking_stays_within_each_rows_table(backend):
    tables = np.array([[10, 11, 12, 13], [20, 21, 22, 23]], np.uint16)
    starts, codes = np.array([2, 0, 2], np.uint32), np.array([[1, 1, 0], [0, 0, 9]], np.uint8)
    assert kernels.pick(tables, starts, codes).tolist() == [[13, 11, 12], [22, 20, 23]]
