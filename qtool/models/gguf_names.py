"""The names that tensors have in the GGUF file of every language model."""

from collections.abc import Iterable

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


def draft_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """How the names of a file's draft layers begin, such as `blk.40.`."""
    return tuple({name.partition("nextn.")[0] for name in names if ".nextn." in name})
