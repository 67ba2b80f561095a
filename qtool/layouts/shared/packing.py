"""The orders in which producers pack codes, and so the ways in which readers get them wrong."""

import numpy as np

_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
_HALVES = tuple(i // 2 + i % 2 * 16 for i in range(32))

#: For each place in a run of B, the place in A that its value belongs to.
NIBBLE_ORDERS = {
    "neighbours are swapped along axis {}, as when the high nibble of a byte is read first": (1, 0),
    "each 8 values along axis {} are in AWQ's packing order, 0 2 4 6 1 3 5 7": _AWQ,
    "each 8 values along axis {} were unpacked in AWQ's order, but were not packed in it": (
        tuple(np.argsort(_AWQ))
    ),
    "each 8 values along axis {} are reversed, as when a word is read from its top": (
        tuple(range(8))[::-1]
    ),
    "each 32 values along axis {} are in GGUF's packing order, 0 16 1 17 and so on": _HALVES,
    "each 32 values along axis {} were unpacked in GGUF's order, but were not packed in it": (
        tuple(np.argsort(_HALVES))
    ),
}
