"""Tokenizers, stop tokens and chat templates: to GGUF's keys and back, checked and compared.

All of it goes through one `TokenizerDescription`, which `from_folder` and `from_keys` make.
"""

from qtool.conversion.tokenizers.checking import check
from qtool.conversion.tokenizers.comparing import compare
from qtool.conversion.tokenizers.description import TokenizerDescription, TokenizerSummary
from qtool.conversion.tokenizers.from_folder import describe_folder
from qtool.conversion.tokenizers.from_keys import describe_keys
from qtool.conversion.tokenizers.keys import PRE
from qtool.conversion.tokenizers.to_files import tokenizer_files
from qtool.conversion.tokenizers.to_keys import tokenizer_keys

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
