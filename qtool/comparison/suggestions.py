"""The `--rename` options that would pair the names that did not pair.

Names propose a rule, and values decide: the tensors that it pairs must be copies of each other.
"""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from qtool.comparison.pairing import Pair, Rename
from qtool.comparison.probes import is_copy, some_of
from qtool.errors import Finding, counted
from qtool.schemes.tensor import Tensor

Named = dict[str, Tensor]

# Each rule tried costs a walk over the names, so these keep the whole search linear.
_MOST_RULES = 6
_EXAMPLES = 3
_RIVALS = 24
_PROBED = 11
_LEAST_LIKENESS = 0.4

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_INDEX = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_NAME_LENGTH = 200


def suggest_renames(pairs: list[Pair]) -> list[Finding]:
    """A note with the options to add, if there are any that pair more tensors."""
    ours = {pair.name: pair.a for pair in pairs if pair.a}
    theirs = {pair.name: pair.b for pair in pairs if pair.b}
    at_first = _paired(ours, theirs)
    rules: list[Rename] = []
    while len(rules) < _MOST_RULES and (rule := _best_rule(ours, theirs)):
        ours, theirs = _applied(rule, ours), _applied(rule, theirs)
        rules.append(rule)
    if not rules:
        return []
    options = " ".join(f"--rename {shlex.quote(str(rule))}" for rule in rules)
    gained = counted(_paired(ours, theirs) - at_first, "more tensor")
    return [Finding("rename", "note", f"to pair {gained}, add {options}")]


def _best_rule(ours: Named, theirs: Named) -> Rename | None:
    """The rule that pairs the most tensors, of those that the values bear out."""
    best, most = None, _paired(ours, theirs)
    lonely = [name for name in ours if name not in theirs]
    for rule in dict.fromkeys(_candidates(ours, theirs)):
        first, second = _applied(rule, ours), _applied(rule, theirs)
        keeps_names_apart = (len(first), len(second)) == (len(ours), len(theirs))
        if keeps_names_apart and (count := _paired(first, second)) > most:
            gained = [rule(name) for name in lonely if rule(name) in second]
            copies = [is_copy(first[name], second[name]) for name in some_of(gained, _PROBED)]
            # Not all: a converter may also have reordered some rows, or B may be faulty.
            if 2 * sum(copies) > len(copies):
                best, most = rule, count
    return best


def _applied(rule: Rename, tensors: Named) -> Named:
    return {rule(name): tensor for name, tensor in tensors.items()}


def _paired(ours: Named, theirs: Named) -> int:
    return sum(name in theirs for name in ours)


def _candidates(ours: Named, theirs: Named) -> Iterator[Rename]:
    """Rules from a few unpaired names, each set against the likeliest name on the other side."""
    lonely = [name for name in ours if name not in theirs]
    unpaired = [name for name in theirs if name not in ours]

    # An added prefix or suffix may have a number of its own, as `:0` does.
    for name in _spread(lonely, _EXAMPLES):
        for other in unpaired:
            is_part = name in other or other in name
            if is_part and theirs[other].shape == ours[name].shape and _is_affixed(other, name):
                yield from _rules(*sorted((name, other), key=len, reverse=True))
                break

    rivals = defaultdict(list)
    for name in unpaired:
        rivals[_signature(name, theirs[name])].append(name)
    contested = [name for name in lonely if _signature(name, ours[name]) in rivals]
    for name in _spread(contested, _EXAMPLES):
        others = rivals[_signature(name, ours[name])]
        nearest = sorted(others, key=lambda other: -_shared_ends(name, other))[:_RIVALS]
        copies = [other for other in nearest if is_copy(ours[name], theirs[other])]
        likeness, other = max((_likeness(name, other), other) for other in copies or nearest)
        if likeness >= _LEAST_LIKENESS:
            yield from _rules(other, name)
            yield from _rules(name, other)


def _signature(name: str, tensor: Tensor) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """What renaming leaves as it was: the lengths of the axes, and the numbers in the name."""
    return tuple(sorted(tensor.shape)), tuple(_INDEX.findall(name))


def _is_affixed(name: str, other: str) -> bool:
    """Whether one is the other with whole parts added at one end."""
    short, long = sorted((_TOKEN.findall(name), _TOKEN.findall(other)), key=len)
    return short in (long[: len(short)], long[-len(short) :])


def _spread(names: list[str], count: int) -> list[str]:
    """At most `count` of the names, evenly spaced."""
    return names[:: math.ceil(len(names) / count) or 1]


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
