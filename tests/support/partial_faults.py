"""Faults in a part of a matrix, made before it is quantized.

Each takes the matrix, another layer's and a random generator. It returns the faulty matrix, the
cause that it should get, and the place that the message should give.
"""

from functools import partial


def span(part):
    return f"{part.start}:{part.stop}"


def band(length, size, random):
    """A `size` below 1 is a share of the length."""
    size = size if size >= 1 else int(size * length)
    start = size * int(random.integers(length // size))
    return slice(start, start + size)


def zeroed(size, w, other, random):
    rows, b = band(len(w), size, random), w.copy()
    b[rows] = 0
    return b, "all_zero", f"rows {span(rows)}"


def exchanged(size, w, other, random):
    first, second = (
        slice(n * size, (n + 1) * size) for n in sorted(random.choice(len(w) // size, 2, False))
    )
    b = w.copy()
    b[first], b[second] = w[second], w[first]
    return b, "misplaced", f"rows {span(first)} and rows {span(second)} are exchanged"


def foreign(axis, size, w, other, random):
    lines, b = band(w.shape[axis], size, random), w.copy()
    box = (slice(None),) * axis + (lines,)
    b[box] = other[box]
    return b, "wrong_values", f"{('rows', 'columns')[axis]} {span(lines)}"


def junk(size, w, other, random):
    rows, b = band(len(w), 1, random), w.copy()
    b[rows] = random.normal(0, size * w.std(), w.shape[1])
    return b, "wrong_values", f"rows {span(rows)}"


def rotary(halves, w, other, random):
    b = w.reshape(-1, *((2, 32) if halves else (32, 2)), w.shape[1]).swapaxes(1, 2)
    return b.reshape(w.shape), "rotary_order", "each head of 64 rows"


PARTS = {
    "one row zeroed": partial(zeroed, 1),
    "8 rows zeroed": partial(zeroed, 8),
    "half the rows zeroed": partial(zeroed, 0.5),
    "two rows exchanged": partial(exchanged, 1),
    "two heads exchanged": partial(exchanged, 64),
    "16 rows from another layer": partial(foreign, 0, 16),
    "half the rows from another layer": partial(foreign, 0, 0.5),
    "32 columns from another layer": partial(foreign, 1, 32),
    "a quarter of the columns from another layer": partial(foreign, 1, 0.25),
    "a row of junk": partial(junk, 1),
    "a row of faint junk": partial(junk, 0.1),
    "a row of loud junk": partial(junk, 5),
    "rotary halves interleaved": partial(rotary, True),
    "rotary pairs parted": partial(rotary, False),
}
