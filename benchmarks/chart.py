"""The README's chart: time as a multiple of `cp`'s, for the rows that have a target."""

from html import escape

from benchmarks.on_disk import ROWS

LEFT, WIDTH, ROW, TOP = 200, 440, 26, 58
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.bar{fill:#2f7ed8}.back{fill:#fff}"
    "line{stroke:#1f2328;stroke-dasharray:3 3}.dim{fill:#656d76}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}line{stroke:#e6edf3}"
    ".back{fill:#0d1117}.dim{fill:#9198a1}}"
)


def draw(results):
    rows = {name: r for name, r in results.items() if "cp" in r and ROWS.get(name, [0])[0]}
    unit = WIDTH / max(2, *(r["cp"]["ratio"] for r in rows.values()))
    height, right = TOP + ROW * len(rows) + 12, LEFT + WIDTH + 60
    note = f'<text class="dim" x="{right + 98}" y="{{}}" text-anchor="end">{{}}</text>'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right + 110} {height}">',
        f'<style>{STYLE}</style><rect class="back" width="100%" height="100%"/>',
        '<text x="12" y="22" style="font-weight:600">'
        "qtool's time, as a multiple of copying the float model</text>",
        f'<text x="{LEFT + unit:.0f}" y="{TOP - 12}" text-anchor="middle">cp</text>',
    ]
    if any(label.endswith("script") for result in rows.values() for label in result):
        parts.append(note.format(TOP - 12, "a Python script"))
    for position, (name, result) in enumerate(rows.items()):
        y, ratio = TOP + ROW * position, result["cp"]["ratio"]
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect class="bar" x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="18" rx="2"/>',
            f'<text x="{LEFT + 6}" y="{y + 14}" style="fill:#fff">{ratio:.2f}</text>',
        ]
        for script in (r for label, r in result.items() if label.endswith("script")):
            times = script["seconds"] / result["cp"]["seconds"]
            parts.append(note.format(y + 14, f"{times:.1f}"))
    x = f"{LEFT + unit:.0f}"
    return "\n".join(
        [*parts, f'<line x1="{x}" x2="{x}" y1="{TOP - 6}" y2="{height - 12}"/>', "</svg>\n"]
    )
