"""The names that tensors have in the GGUF file of every language model."""

import re

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9]\d{0,8})(?=\.)")


def without_expert(name: str) -> str:
    """The name with `{}` for the number of its expert."""
    return _EXPERT.sub("{}", name)
