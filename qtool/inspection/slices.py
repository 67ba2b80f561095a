"""The part of a tensor that `--slice` names, in Python's notation."""

import re

from qtool.errors import QtoolError
from qtool.kernels.operands import Shape

#: For each axis, one index, which drops the axis as in NumPy, or a range of them.
Selection = list[int | range]

_BOUND = r"\s*([+-]?[0-9]{1,30})?\s*"
_PART = re.compile(rf"{_BOUND}(?:(:){_BOUND}(?::{_BOUND})?)?")
_CORNER = (4, 6)


def corner(shape: Shape) -> Selection:
    """The first few rows and columns."""
    sizes = (*(1 for _ in shape), *_CORNER)[len(_CORNER) :]
    return [range(min(n, size)) for n, size in zip(shape, sizes, strict=True)]


def parse_slice(text: str, shape: Shape) -> Selection:
    """Axes that the text leaves out, at its end or at a `...`, are taken whole."""
    inside = str(text).strip().removeprefix("[").removesuffix("]").removesuffix(",")
    parts = [part.strip() for part in inside.split(",")] if inside else []
    gap = parts.index("...") if "..." in parts else len(parts)
    given = len(parts) - ("..." in parts)
    if given > len(shape):
        raise QtoolError("usage", f"--slice '{text}' has more axes than shape {list(shape)}")
    parts[gap : gap + 1] = [":"] * (len(shape) - given)
    return [_parse_part(part, shape, axis) for axis, part in enumerate(parts)]


def _parse_part(part: str, shape: Shape, axis: int) -> int | range:
    match = _PART.fullmatch(part)
    if not part or not match or int(match[4] or 1) == 0:
        raise QtoolError(
            "usage",
            f"--slice cannot have '{part}'; give an index or START:STOP[:STEP] for each axis, "
            "as in 0:4,0:8",
        )
    indices = range(shape[axis])
    if match[2]:
        return indices[slice(*(int(bound) if bound else None for bound in match.group(1, 3, 4)))]
    if not -len(indices) <= int(part) < len(indices):
        raise QtoolError("usage", f"--slice index {part} is outside axis {axis} of {list(shape)}")
    return indices[int(part)]


def spelled(selection: Selection) -> str:
    """The text that gives the same selection, with its bounds written out."""

    def spell(part: int | range) -> str:
        if isinstance(part, int):
            return str(part)
        if not part:
            return "0:0"
        stop = "" if part.stop < 0 else part.stop
        return f"{part.start}:{stop}" + ("" if part.step == 1 else f":{part.step}")

    return ",".join(map(spell, selection))


def indices_of(part: int | range) -> range:
    return range(part, part + 1) if isinstance(part, int) else part


def blocks_of(part: int | range, block: int) -> list[int]:
    """The blocks that the indices lie in, each once and in their order."""
    return list(dict.fromkeys(index // block for index in indices_of(part)))
