"""What a tensor's name says about its place in a model: the kind of layer, and which layer."""

import re

#: A number that is a part of its own, as in `layers.3.mlp`, `h/3/attn` or `block_3`.
_INDEX = re.compile(r"(?:^|[./_:-])(\d{1,9})(?=$|[./_:-])")
_DIGITS = re.compile(r"\d+")


def layer_of(name: str) -> int | None:
    """The first number in the name: 3 for `model.layers.3.mlp.experts.7.up_proj.weight`."""
    found = _INDEX.search(name)
    return int(found[1]) if found else None


def stack_of(name: str) -> str:
    """What comes before the layer's number: `model.layers` for the name above."""
    found = _INDEX.search(name)
    return name[: found.start()] if found else ""


def kind_of(name: str) -> str:
    """What repeats from layer to layer: `mlp.experts.*.up_proj.weight` for the name above."""
    first = _INDEX.search(name)
    if not first:
        return name
    head, tail = name[: first.start(1)], name[first.end(1) :]
    if "." in tail[1:] or "/" in tail[1:]:
        return _starred(tail[1:])
    # A bare `weight` or nothing at all would lump unrelated layers together.
    return head + "*" + _starred(tail)


def _starred(text: str) -> str:
    """Further indices, such as an expert's. The 1 of `ln_1` or `fc1` is a part of the name."""
    return ".".join("*" if _DIGITS.fullmatch(part) else part for part in text.split("."))
