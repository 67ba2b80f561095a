"""A model's tokens by number, each with llama.cpp's type and score."""

import re
from array import array
from collections.abc import Iterable

from qtool.conversion.tokenizers.splitting import SPACE
from qtool.errors import QtoolError
from qtool.jsontext import Json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_ADDED_SCORE, _PADDING_SCORE = -1000, -10000
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
#: Added tokens that llama.cpp hides as control tokens, though some models do not mark them so.
_LOOKS_SPECIAL = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)


class Vocabulary:
    """One token for each row of the embedding. Rows that no token uses get a placeholder."""

    def __init__(self, size: int) -> None:
        self.tokens: list[str | None] = [None] * size
        self.types = bytearray([UNUSED]) * size
        self.scores = array("f", [_PADDING_SCORE]) * size
        #: Added tokens for which the model has no row.
        self.beyond: list[str] = []

    def put(self, number: int, text: str, type: int = NORMAL, score: float = 0) -> None:
        if not 0 <= number < len(self.tokens):
            raise QtoolError(
                "mismatch",
                f"the tokenizer has more tokens than the embedding's {len(self.tokens):,} rows, "
                "so it is not this model's",
            )
        self.tokens[number], self.types[number], self.scores[number] = text, type, score

    def add(self, added: dict[int, Json], as_marked: bool = False) -> None:
        """Tokens that are matched whole. `as_marked`: with no judging by their looks."""
        for number, token in added.items():
            text = token["content"]
            if number >= len(self.tokens):
                self.beyond.append(text)
            elif token.get("special") or (not as_marked and _LOOKS_SPECIAL.fullmatch(text)):
                self.put(number, text, CONTROL, _ADDED_SCORE)
            else:
                text = text if as_marked else text.replace(SPACE, " ")
                self.put(number, text, USER_DEFINED, _ADDED_SCORE)

    def lacks(self, number: int, token: Json) -> bool:
        """Whether an added token would not be matched whole as things stand."""
        texts = token["content"], token["content"].replace(SPACE, " ")
        known = number < len(self.tokens) and self.tokens[number] in texts
        return not known or self.types[number] == NORMAL

    def put_ranked(self, tokens: Iterable[tuple[str, int]], merges: Iterable[list[str]]) -> None:
        """llama.cpp joins the pair whose result scores highest, so scores follow the merges."""
        numbers = dict(tokens)
        for text, number in numbers.items():
            self.put(number, text, BYTE if _BYTE.fullmatch(text) else NORMAL, -1e9)
        for rank, pair in enumerate(merges):
            if (made := numbers.pop("".join(pair), None)) is not None:
                self.scores[made] = -rank

    def texts(self) -> Iterable[str]:
        return (f"[PAD{n}]" if text is None else text for n, text in enumerate(self.tokens))
