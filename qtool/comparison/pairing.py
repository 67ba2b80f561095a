"""Which tensor of B answers to which tensor of A."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.renaming import undo_renaming
from qtool.errors import QtoolError
from qtool.notes import Notes
from qtool.schemes.selection import Globs, select
from qtool.schemes.tensor import Tensor

#: `REGEX=TEXT`, several of those, or a mapping from regular expression to text.
Renames = str | Iterable[str] | Mapping[str, str]


class Pair(NamedTuple):
    """The tensors that go by one name. One of them may be absent."""

    name: str
    a: Tensor | None
    b: Tensor | None


class Rename(NamedTuple):
    pattern: re.Pattern[str]
    text: str

    def __call__(self, name: str) -> str:
        return self.pattern.sub(self.text, name)

    def __str__(self) -> str:
        return f"{self.pattern.pattern}={self.text}"


def parse_renames(renames: Renames) -> list[Rename]:
    if isinstance(renames, Mapping):
        return [_rename(pattern, text) for pattern, text in renames.items()]
    rules = []
    for rule in [renames] if isinstance(renames, str) else renames or ():
        # The last sign divides them, because a lookahead has one of its own.
        pattern, _, text = str(rule).rpartition("=")
        if not pattern:
            raise QtoolError(
                "usage", rf"--rename takes REGEX=TEXT, such as '^model\.=', not '{rule}'"
            )
        rules.append(_rename(pattern, text))
    return rules


def _rename(pattern: str, text: str) -> Rename:
    try:
        rule = Rename(re.compile(pattern), text)
        rule("")  # the text's group references are checked on first use
    except (re.error, IndexError, TypeError) as error:
        raise QtoolError("usage", f"--rename '{pattern}={text}' is not valid: {error}") from None
    return rule


def pair_up(notes: Notes, a: Checkpoint, b: Checkpoint, renames: list[Rename]) -> list[Pair]:
    """A's tensors in their order, and then those that only B has."""
    unused = set(renames)
    common = undo_renaming(a, b)
    notes.relay(common.notes)
    ours, theirs = _renamed(a, common.a, renames, unused), _renamed(b, common.b, renames, unused)
    for rule in filter(unused.__contains__, renames):
        notes.add("unused_rename", "warning", f"--rename '{rule}' changes no name")
    if len(ours) == len(theirs) == 1:
        (name, first), (other, second) = *ours.items(), *theirs.items()
        if name != other and not (a.single or b.single):
            notes.add("paired", "note", f"paired '{name}' with '{other}', the only tensors here")
        return [Pair(name, first, second)]
    pairs = [Pair(name, tensor, theirs.get(name)) for name, tensor in ours.items()]
    return pairs + [Pair(name, None, tensor) for name, tensor in theirs.items() if name not in ours]


def _renamed(
    side: Checkpoint, tensors: Mapping[str, Tensor], renames: list[Rename], unused: set[Rename]
) -> Mapping[str, Tensor]:
    if not renames:
        return tensors
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for rule in renames:
            if name != (name := rule(name)):
                unused.discard(rule)
        if renamed.setdefault(name, tensor) is not tensor:
            message = (
                f"--rename gives '{renamed[name].name}' and '{tensor.name}' one name, '{name}'"
            )
            raise QtoolError("usage", message, side.label)
    return renamed


def narrowed(pairs: list[Pair], include: Globs, exclude: Globs) -> list[Pair]:
    """The pairs that the globs leave. A pair answers to its name on either side."""
    if not include and not exclude:
        return pairs
    aliases = [[pair.name, *(t.name for t in (pair.a, pair.b) if t)] for pair in pairs]
    names = list(dict.fromkeys(name for known in aliases for name in known))
    included, spared = set(select(names, include)), set(select(names, exclude=exclude))
    return [
        pair
        for pair, known in zip(pairs, aliases, strict=True)
        if not included.isdisjoint(known) and spared.issuperset(known)
    ]
