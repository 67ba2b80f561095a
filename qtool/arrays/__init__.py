"""Lazy arrays, of which any box can be read, and the loop that streams them."""

from qtool.arrays.base import Array, InMemory, Unreadable, View
from qtool.arrays.bits import Packed, as_bytes, reinterpret, unpack, unpack_along
from qtool.arrays.boxes import Box, extent, grid_shape, pieces, whole
from qtool.arrays.stored import Stored
from qtool.arrays.views import (
    Cast,
    Gathered,
    Generated,
    Mapped,
    Stacked,
    broadcast,
    crop,
    reshape,
    transpose,
)
