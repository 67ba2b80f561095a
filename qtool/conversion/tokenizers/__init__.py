"""Tokenizers, stop tokens and chat templates: to GGUF's keys and back, checked and compared."""

from qtool.conversion.tokenizers.description import (
    TokenizerDescription,
    TokenizerSummary,
    check,
    compare,
    describe_folder,
    describe_keys,
)
from qtool.conversion.tokenizers.to_keys import PRE, tokenizer_files, tokenizer_keys

__all__ = [
    "PRE",
    "TokenizerDescription",
    "TokenizerSummary",
    "check",
    "compare",
    "describe_folder",
    "describe_keys",
    "tokenizer_files",
    "tokenizer_keys",
]
