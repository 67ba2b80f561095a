"""The `--rename` options that would pair the names that did not pair."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from qtool.comparison.pairing import Pair, Rename
from qtool.errors import Finding, counted
from qtool.kernels.operands import Shape

Names = dict[str, Shape]

# Each rule tried costs a walk over the names, so these keep the whole search linear.
_MOST_RULES = 6
_EXAMPLES = 3
_RIVALS = 24

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_INDEX = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_NAME_LENGTH = 200


def suggest_renames(pairs: list[Pair]) -> list[Finding]:
    """A note with the options to add, if there are any that pair more tensors."""
    ours = {pair.name: pair.a.shape for pair in pairs if pair.a}
    theirs = {pair.name: pair.b.shape for pair in pairs if pair.b}
    paired = at_first = _paired(ours, theirs)
    rules: list[Rename] = []
    while len(rules) < _MOST_RULES:
        best = None
        for rule in dict.fromkeys(_candidates(ours, theirs)):
            first, second = _applied(rule, ours), _applied(rule, theirs)
            distinct = (len(first), len(second)) == (len(ours), len(theirs))
            if distinct and (count := _paired(first, second)) > paired:
                best, paired = (rule, first, second), count
        if best is None:
            break
        rule, ours, theirs = best
        rules.append(rule)
    if not rules:
        return []
    options = " ".join(f"--rename {shlex.quote(str(rule))}" for rule in rules)
    gained = counted(paired - at_first, "more tensor")
    return [Finding("rename", "note", f"to pair {gained}, add {options}")]


def _applied(rule: Rename, names: Names) -> Names:
    return {rule(name): shape for name, shape in names.items()}


def _paired(ours: Names, theirs: Names) -> int:
    return sum(name in theirs for name in ours)


def _candidates(ours: Names, theirs: Names) -> Iterator[Rename]:
    """Rules from a few unpaired names, each set against the likeliest name on the other side."""

    def key(name: str, shape: Shape) -> tuple[object, ...]:
        return *sorted(shape), None, *_INDEX.findall(name)

    unpaired = {name: key(name, shape) for name, shape in theirs.items() if name not in ours}
    rivals = defaultdict(list)
    for name, its_key in unpaired.items():
        rivals[its_key].append(name)
    lonely = [name for name in ours if name not in theirs]
    # An added prefix or suffix may have a number of its own, as `:0` does.
    for name in _examples(lonely):
        holders = (other for other in unpaired if name in other or other in name)
        if other := next(
            (o for o in holders if theirs[o] == ours[name] and _is_affixed(o, name)), None
        ):
            yield from _rules(*sorted((name, other), key=len, reverse=True))
    for name in _examples([name for name in lonely if key(name, ours[name]) in rivals]):
        others = rivals[key(name, ours[name])]
        by_ends = sorted(others, key=lambda other: -_shared_ends(name, other))[:_RIVALS]
        likeness, other = max((_likeness(name, other), other) for other in by_ends)
        if likeness >= 0.4:
            yield from _rules(other, name)
            yield from _rules(name, other)


def _is_affixed(name: str, other: str) -> bool:
    """Whether one is the other with whole parts added at one end."""
    short, long = sorted((_TOKEN.findall(name), _TOKEN.findall(other)), key=len)
    return short in (long[: len(short)], long[-len(short) :])


def _examples(names: list[str]) -> list[str]:
    return names[:: -(-len(names) // _EXAMPLES) or 1]


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    """How many items they have in common at the start."""
    unequal = (at for at, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(unequal, min(len(one), len(other)))


def _shared_ends(name: str, other: str) -> int:
    return _shared(name, other) + _shared(name[::-1], other[::-1])


def _likeness(name: str, other: str) -> float:
    return SequenceMatcher(None, name[-_NAME_LENGTH:], other[-_NAME_LENGTH:], False).ratio()


def _rules(name: str, wanted: str) -> Iterator[Rename]:
    """Rules that turn `name` into `wanted`: the part that differs, alone and with neighbours."""
    old, new = _TOKEN.findall(name), _TOKEN.findall(wanted)
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    if head + tail == len(old):
        return  # nothing to match; the opposite direction removes the addition instead
    for context in (0, 2):
        start, rest = max(0, head - context), max(0, tail - context)
        found, put = "".join(old[start : len(old) - rest]), "".join(new[start : len(new) - rest])
        pattern, text = re.escape(found), put.replace("\\", "\\\\")
        if _INDEX.findall(pattern) == _INDEX.findall(text):
            first, *others = _INDEX.split(text)
            text = first + "".join(f"\\{group}{part}" for group, part in enumerate(others, 1))
            pattern = r"(\d+)".join(_INDEX.split(pattern))
        if "=" not in text:
            yield Rename(re.compile("^" * (not start) + pattern + "$" * (not rest)), text)
