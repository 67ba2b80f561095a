"""safetensors' dtypes."""

from math import prod

from qtool.arrays import Array, Box, View, reshape, unpack
from qtool.kernels.dtypes import CARRIERS, FLOAT4, INTEGERS
from qtool.kernels.operands import Data, Shape

DTYPES = {
    "BOOL": "bool",
    **{name[0].upper() + name.partition("int")[2]: name for name in INTEGERS},
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
BITS = {spelling: 8 * CARRIERS[name].itemsize for spelling, name in DTYPES.items()}
BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
SPELLINGS = {name: spelling for spelling, name in DTYPES.items()}


class Float4(View):
    """E2M1 codes, of which the file holds two in each of its bytes, `packed`."""

    __slots__ = ("packed",)

    def __init__(self, packed: Array, shape: Shape) -> None:
        # Rows of whole bytes can be read apart, which is quicker.
        rows = shape if shape[-1] % 2 == 0 else (prod(shape),)
        codes = unpack(reshape(packed, (*rows[:-1], rows[-1] // 2)), 4, rows[-1])
        super().__init__(reshape(codes, shape), shape, FLOAT4)
        self.packed = packed

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def read(self, box: Box) -> Data:
        return self.source.read(box)
