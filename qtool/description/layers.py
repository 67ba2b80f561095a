"""Absent layers in words."""

_MOST_NAMED = 4


def absent_layers(stack: str, layers: list[int]) -> str:
    """`stack` is what comes before a layer's number in the names of its tensors."""
    named = ", ".join(map(str, layers[:_MOST_NAMED]))
    if len(layers) > _MOST_NAMED:
        named += f" and {len(layers) - _MOST_NAMED:,} more"
    subject = f"layer {named} has" if len(layers) == 1 else f"layers {named} have"
    return f"{subject} no tensors ('{stack}.{layers[0]}.*')"
