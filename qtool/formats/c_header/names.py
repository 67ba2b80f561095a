"""Tensors' names as C identifiers and in C comments, where they can do nothing else."""

import json
import re
from collections.abc import Iterable

from qtool.errors import QtoolError

#: The keywords of C and C++, and other words that compilers and the two included headers define.
_WORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto
i386 if inline int linux long main mutable namespace new noexcept not not_eq nullptr offsetof
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast std struct switch template this thread_local throw
true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void
volatile while xor xor_eq INFINITY NAN NULL
_Alignas _Alignof _Atomic _BitInt _Bool _Complex _Generic _Imaginary _Noreturn _Pragma
_Static_assert _Thread_local
"""
_FAMILIES = (
    r"(u?int(_fast|_least)?(8|16|32|64|max|ptr)|size|ptrdiff|wchar|char\d+|nullptr|max_align)_t",
    r"(U?INT\w*|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_(MIN|MAX|WIDTH|C)",
    r"QTOOL_\w+|_(Float|Decimal)\d+x?",
    r"__?[A-Z][A-Z0-9]+(_[A-Z0-9]+)*_{0,2}|__([a-z][a-z0-9]+(_64)?(__)?|\w+_t|(builtin|has)_\w+)",
)
_TAKEN = re.compile("|".join((*_WORDS.split(), *_FAMILIES)))


def identifier(name: str) -> str:
    """`_` stands for what C does not allow, and goes before a digit or after a keyword."""
    word = re.sub(r"[^A-Za-z0-9_]", "_", name)
    if not word or word[0].isdigit():
        return f"_{word}"
    if _TAKEN.fullmatch(word):
        return f"q{word}" if word.startswith(("_", "QTOOL_")) else f"{word}_"
    return word


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """The identifier of each array, unless two would clash, or one with another's length."""
    chosen = {name: identifier(name) for name in names}
    owners: dict[str, str] = {}
    for name, word in chosen.items():
        for defined in (word, f"{word}_len", f"{word}_shape"):
            if (other := owners.setdefault(defined, name)) != name:
                message = f"'{other}' and '{name}' would both define {defined} in a C header"
                raise QtoolError("ambiguous", f"{message}; write them to two, with SRC::NAME")
    return chosen


def in_comment(name: str) -> str:
    """A quoted name with nothing that could end a comment, begin one, or be a trigraph."""
    return json.dumps(name).replace("*", r"\u002a").replace("?", r"\u003f")
