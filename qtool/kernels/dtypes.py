"""The element formats that arrays hold, by name.

NumPy lacks bfloat16 and the small floats, and `ml_dtypes` is slow to import, so qtool carries
those as unsigned integers and passes the format's name beside the array.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOAT4 = "float4_e2m1fn"
E4M3 = "float8_e4m3fn"
E8M0 = "float8_e8m0fnu"
NF4 = "nf4"

#: What a decoded tensor can be written as.
OUTPUT_FLOATS = ("float32", "float16", "bfloat16")
FLOATS = (*OUTPUT_FLOATS, "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

#: The NumPy dtype that carries each format. Formats below 8 bits take a byte per element.
CARRIERS: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in (*INTEGERS, "float16", "float32", "float64")},
    **{name: np.dtype(name) for name in ("bool", "complex64", "complex128")},
    **{f"{sign}int{bits}": np.dtype(f"{sign}int8") for sign in ("", "u") for bits in range(2, 8)},
    **dict.fromkeys((*FLOAT8, FLOAT4, E8M0, NF4), np.dtype("uint8")),
    "bfloat16": np.dtype("uint16"),
}


@lru_cache(64)
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a dtype's name out anew each time, which takes longer than a small kernel."""
    return dtype.name


@cache
def integer_bits(dtype: str) -> int:
    """The width of `int4`, `uint16` and the like; 0 for a format that is not an integer."""
    return int(dtype.partition("int")[2] or 0)


@cache
def integer_range(dtype: str) -> tuple[int, int]:
    """The lowest and highest value of an integer format."""
    bits = integer_bits(dtype)
    lowest = 0 if dtype.startswith("u") else -(1 << (bits - 1))
    return lowest, lowest + (1 << bits) - 1
