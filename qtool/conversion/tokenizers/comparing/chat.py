"""Differences in where a text stops, and in how a conversation is laid out."""

from collections.abc import Iterator
from itertools import takewhile

from qtool.conversion.tokenizers.comparing.sides import Sides, TokenizerDifference, listed
from qtool.conversion.tokenizers.description import (
    UNUSED,
)
from qtool.conversion.tokenizers.templates import render, variables_used


def stop_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    if not (a.generates and b.generates):
        return
    stops = []
    for side in (a, b):
        found = set(side.effective_stops)
        if a.is_gguf or b.is_gguf:  # the names that only some builds know do not count
            found = found.intersection(side.stops) | side.stops_by_name(surely=True)
        rows = len(sides.across.file.tokens) if sides.across else len(side.tokens)
        stops.append({n for n in found if n < rows and side.types[n] != UNUSED})
    if differing := stops[0] ^ stops[1]:
        number = min(differing)
        stopping, other = (a, b) if number in stops[0] else (b, a)
        shown = listed(a, a.effective_stops), listed(b, b.effective_stops)
        message = (
            f"the stop token {stopping.named(number)} of {sides.name(stopping)} does not "
            f"stop {sides.name(other)}; {sides.a_name} stops at {shown[0]}, "
            f"and {sides.b_name} at {shown[1]}"
        )
        # A folder made from a GGUF file stops where the file did, so at known names too.
        is_mild = differing <= stops[1] & b.stops_by_name()
        yield TokenizerDifference("stop_tokens", message, is_mild)


def template_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b, code = sides.a, sides.b, "chat_template"
    in_a, in_b = a.templates.get("default"), b.templates.get("default")
    if in_a is None or in_b is None:
        if in_a != in_b:
            found = ("absent", "present") if in_a is None else ("present", "absent")
            is_mild = in_a is None or not a.generates
            yield sides.differs("the chat template", *found, code=code, is_mild=is_mild)
        return
    if in_a == in_b and variables_used(a) == variables_used(b):
        return
    renderings = render(a), render(b)
    if not any(renderings[0].texts):
        message = f"the chat templates differ, and that of {sides.a_name} cannot be rendered"
        yield TokenizerDifference(code, message, is_mild=True)
        return
    for one, other in zip(renderings[0].texts, renderings[1].texts or [None], strict=False):
        if one is not None and one != other:
            agreeing = takewhile(bool, map(str.__eq__, one, other or ""))
            start = max(sum(agreeing) - 20, 0)
            shown = repr(one[start : start + 70]), repr((other or "")[start : start + 70])
            what = "the chat template's text for a plain conversation"
            in_b = "not to be had" if other is None else shown[1]
            yield sides.differs(what, shown[0], in_b, code=code)
            return
