"""The README's chart of file size against KL, with a panel for each kind of text."""

import math
from html import escape

LEFT, TOP, WIDTH, HEIGHT, GAP = 62, 76, 320, 220, 30
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.back{fill:#fff}.dim{fill:#656d76}"
    "line{stroke:#d0d7de}polyline{fill:none;stroke:#2f7ed8;stroke-width:2}"
    ".ours{fill:#2f7ed8}.tuned{fill:#1a7f37}.theirs{fill:#d1660f}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}line{stroke:#30363d}"
    ".back{fill:#0d1117}.dim{fill:#9198a1}.ours{fill:#58a6ff}.theirs{fill:#f0883e}"
    ".tuned{fill:#3fb950}}"
)


def label(x, y, text, style="", anchor="start"):
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text class="{style}" {place}>{escape(text)}</text>'


def draw(title, kinds, ours, tuned, theirs):
    """A point is bytes, and a KL for each kind. `theirs` has its points by name."""
    points = [*ours, *tuned, *theirs.values()]
    sizes, kls = [size for size, _ in points], [kl for _, own in points for kl in own]
    margin = (max(sizes) - min(sizes)) / 10
    low, high = min(sizes) - margin, max(sizes) + 2.5 * margin
    bottom, top = min(kls) / 1.3, max(kls) * 1.3
    steps = (m * 10**e for e in range(13) for m in (1, 2, 5))
    step = next(step for step in steps if step >= (high - low) / 4)  # so that the labels fit
    levels = [m * 10.0**e for e in range(-5, 2) for m in (1, 2, 5) if bottom < m * 10.0**e < top]
    width, height = LEFT + len(kinds) * (WIDTH + GAP) - GAP + 14, TOP + HEIGHT + 30

    def y(kl):
        return TOP + HEIGHT * math.log(top / kl) / math.log(top / bottom)

    def panel(number, kind):
        left = LEFT + number * (WIDTH + GAP)

        def x(size):
            return left + WIDTH * (size - low) / (high - low)

        yield label(left + WIDTH, TOP - 4, f"on {kind}", anchor="end")
        for level in (f"{y(kl):.0f}" for kl in levels):
            yield f'<line x1="{left}" x2="{left + WIDTH}" y1="{level}" y2="{level}"/>'
        for size in range(math.ceil(low / step) * step, int(high), step):
            yield label(x(size), TOP + HEIGHT + 18, f"{size / 1e6:,.0f} MB", "dim", "middle")
        places = [(f"{x(size):.0f}", f"{y(own[number]):.0f}") for size, own in sorted(ours)]
        yield f'<polyline points="{" ".join(map(",".join, places))}"/>'
        yield from (f'<circle class="ours" cx="{cx}" cy="{cy}" r="4"/>' for cx, cy in places)
        for size, own in tuned:
            yield f'<path class="tuned" d="M{x(size):.0f} {y(own[number]) + 5:.0f}l-5-9h10z"/>'
        for name, (size, own) in theirs.items():
            corner = f'x="{x(size) - 4:.0f}" y="{y(own[number]) - 4:.0f}"'
            yield f'<rect class="theirs" {corner} width="8" height="8"/>'
            yield label(x(size) + 8, y(own[number]) + 4, name, "theirs")

    heading = f"{escape(title)}: KL divergence from the float model, by file size (lower is better)"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">',
            f'<style>{STYLE}</style><rect class="back" width="100%" height="100%"/>',
            f'<text x="12" y="22" style="font-weight:600">{heading}</text>',
            label(12, 44, "\N{BLACK CIRCLE} qtool --max-size, calibrated", "ours"),
            label(240, 44, "\N{BLACK DOWN-POINTING TRIANGLE} and with --tune", "tuned"),
            label(390, 44, "\N{BLACK SQUARE} llama-quantize, with an imatrix", "theirs"),
            *(label(LEFT - 8, y(kl) + 4, f"{kl:g}", "dim", "end") for kl in levels),
            *(part for number, kind in enumerate(kinds) for part in panel(number, kind)),
            "</svg>\n",
        ]
    )
