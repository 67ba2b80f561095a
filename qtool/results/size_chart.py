"""The result of `evaluate` as an SVG chart of file size against loss."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from qtool.results import evaluation_rows as rows
from qtool.results.records import Record, Result

_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 696, 48, 384
_LINE_HEIGHT, _CHARACTER_WIDTH, _LONGEST_LABEL = 14, 6.8, 40
_INK, _GRID, _BEST, _BEATEN, _FAULTY = "#24292f", "#d8dee4", "#0969da", "#8c959f", "#cf222e"
#: A logarithmic axis has no 0, so a smaller loss is drawn here.
_LEAST_LOSS = 1e-6


class _Scale(NamedTuple):
    """From values to pixels."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)


class _Point(NamedTuple):
    x: float
    y: float
    label: str
    colour: str
    entry: Record


def size_chart(result: Result, reference: str) -> str:
    """Files that no other beats are joined by a line. One that computes NaN is left out."""
    shown = [
        entry for entry in reversed(rows.largest_first(result)) if rows.loss(entry) is not None
    ]
    names = rows.short_names([reference, *(entry.source for entry in result.candidates)])
    unit_bytes, unit = rows.size_unit(result)
    sizes = [entry.bytes / unit_bytes for entry in shown]
    logarithms = [math.log10(max(rows.loss(entry) or 0, _LEAST_LOSS)) for entry in shown]
    across = _scale(sizes or [1], least_margin=0.05 * max(sizes or [1]), pixels=(_LEFT, _RIGHT))
    up = _scale(logarithms or [-2], least_margin=0.35, pixels=(_BOTTOM, _TOP))
    loss_name = "1 - cosine" if "paragraphs" in result.summary else "KL divergence"

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    svg.attrib |= {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "width": str(_WIDTH), "fill": _INK}
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "12"}
    title = f"{_label(names[reference])}: file size against {loss_name}"
    _add(svg, "title", title)
    _add(svg, "rect", width=_WIDTH, height=_HEIGHT, fill="white")
    _add(svg, "text", title, x=_LEFT, y=28, font_size=15, font_weight=600)
    _draw_axes(svg, across, up, f"File size ({unit})", f"{loss_name} (lower is better)")
    points = [
        _Point(across(size), up(log), _label(names[entry.source]), _colour(entry, shown), entry)
        for entry, size, log in zip(shown, sizes, logarithms, strict=True)
    ]
    _draw_points(svg, points)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _scale(values: list[float], least_margin: float, pixels: tuple[int, int]) -> _Scale:
    margin = max(0.08 * (max(values) - min(values)), least_margin)
    return _Scale(min(values) - margin, max(values) + margin, *pixels)


def _label(name: str) -> str:
    """Short, and with no character that XML forbids."""
    name = name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}"
    return "".join(character if character.isprintable() else "?" for character in name)


def _colour(entry: Record, candidates: list[Record]) -> str:
    if rows.has_errors(entry):
        return _FAULTY
    return _BEATEN if rows.is_beaten(entry, candidates) else _BEST


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    named = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = text
    return element


def _draw_axes(svg: Element, across: _Scale, up: _Scale, x_title: str, y_title: str) -> None:
    for size in _even_ticks(across):
        x = across(size)
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke=_GRID)
        _add(svg, "text", f"{size:g}", x=x, y=_BOTTOM + 18, text_anchor="middle")
    for loss in _logarithmic_ticks(up):
        y = up(math.log10(loss))
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID)
        _add(svg, "text", f"{loss:g}", x=_LEFT - 8, y=y + 4, text_anchor="end")
    _add(svg, "text", x_title, x=(_LEFT + _RIGHT) // 2, y=_BOTTOM + 42, text_anchor="middle")
    turned = f"translate(18 {(_TOP + _BOTTOM) // 2}) rotate(-90)"
    _add(svg, "text", y_title, transform=turned, text_anchor="middle")


def _even_ticks(scale: _Scale) -> list[float]:
    """At most eight, a step of 1, 2 or 5 times a power of ten apart."""
    least_step = (scale.high - scale.low) / 8
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    first, last = math.ceil(max(0, scale.low) / step), math.floor(scale.high / step)
    return [number * step for number in range(first, last + 1)]


def _logarithmic_ticks(scale: _Scale) -> Iterator[float]:
    factors = (1, 2, 5) if scale.high - scale.low < 3 else (1,)
    for exponent in range(math.floor(scale.low), math.ceil(scale.high)):
        ticks = (factor * 10.0**exponent for factor in factors)
        yield from (tick for tick in ticks if scale.low <= math.log10(tick) <= scale.high)


def _draw_points(svg: Element, points: list[_Point]) -> None:
    frontier = " ".join(f"{point.x},{point.y}" for point in points if point.colour == _BEST)
    _add(svg, "polyline", points=frontier, fill="none", stroke=_BEST, stroke_width=1.5)
    placed: list[tuple[float, float, float]] = []  # each label's left, right and baseline
    for point in sorted(points, key=lambda point: point.y):
        figure = rows.figure_columns(point.entry)[0]
        circle = _add(svg, "circle", cx=point.x, cy=point.y, r=4.5, fill=point.colour)
        _add(circle, "title", f"{point.label}: {figure.title} {figure.cell(point.entry)}")
        width = _CHARACTER_WIDTH * len(point.label)
        left, y = min(point.x + 8, _WIDTH - 4 - width), point.y - 8
        while any(
            a < left + width and left < b and abs(y - at) < _LINE_HEIGHT for a, b, at in placed
        ):
            y += _LINE_HEIGHT / 2
        placed.append((left, left + width, y))
        colour = _FAULTY if point.colour == _FAULTY else _INK
        _add(svg, "text", point.label, x=round(left, 1), y=round(y, 1), fill=colour)
