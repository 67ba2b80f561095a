"""What a tokenizer does, whether it comes from a folder or from a GGUF file."""

from dataclasses import dataclass

from qtool.errors import Finding
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles


@dataclass(frozen=True)
class TokenizerSummary:
    kind: str
    tokens: int
    pre_tokenizer: str | None
    adds_bos: bool
    adds_eos: bool
    stop_tokens: list[str]
    chat_template: bool


@dataclass(frozen=True)
class TokenizerDescription:
    summary: TokenizerSummary


def describe_folder(files: SideFiles, config: Json) -> TokenizerDescription | None:
    return None


def describe_keys(keys: Keys) -> TokenizerDescription | None:
    return None


def check(description: TokenizerDescription, rows: int | None) -> list[Finding]:
    return []


def compare(a: TokenizerDescription, b: TokenizerDescription) -> list[Finding]:
    return []
