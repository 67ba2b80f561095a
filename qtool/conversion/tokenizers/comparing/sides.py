"""The two tokenizers of a comparison, and the wording of a difference between them."""

from dataclasses import dataclass
from typing import NamedTuple

from qtool.conversion.tokenizers.description import TokenizerDescription


class TokenizerDifference(NamedTuple):
    code: str
    message: str
    #: A habit of llama.cpp that published models meet too, or a difference that is not certain.
    is_mild: bool = False


class FolderAndFile(NamedTuple):
    folder: TokenizerDescription
    file: TokenizerDescription


@dataclass(frozen=True)
class Sides:
    """`a` is the reference. `a_name` and `b_name` are what the messages call the two."""

    a: TokenizerDescription
    b: TokenizerDescription
    a_name: str = "A"
    b_name: str = "B"

    @property
    def shared(self) -> int:
        """How many token numbers both have."""
        return min(len(self.a.tokens), len(self.b.tokens))

    @property
    def across(self) -> FolderAndFile | None:
        """Which side is which, where a folder is held against a GGUF file."""
        if self.a.is_gguf == self.b.is_gguf:
            return None
        return FolderAndFile(self.b, self.a) if self.a.is_gguf else FolderAndFile(self.a, self.b)

    def name(self, side: TokenizerDescription) -> str:
        return self.a_name if side is self.a else self.b_name

    def differs(
        self, what: str, *values: str, code: str = "tokenizer", is_mild: bool = False
    ) -> TokenizerDifference:
        in_a, in_b = values
        message = f"{what} is {in_a} in {self.a_name}, but {in_b} in {self.b_name}"
        return TokenizerDifference(code, message, is_mild)


def habit(message: str) -> TokenizerDifference:
    return TokenizerDifference("tokenizer", message, is_mild=True)


def listed(side: TokenizerDescription, numbers: tuple[int, ...] | list[int]) -> str:
    more = ", and more" if len(numbers) > 8 else ""
    return ", ".join(map(side.named, numbers[:8])) + more or "nothing"
