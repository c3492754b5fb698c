"""Draws a chart as SVG."""

import math
from html import escape

from benchmarks.findings import Chart, times

WIDTH, LABELS, MARGIN, TOP, ROW = 720, 210, 56, 44, 22
WIN, LOSS, INK = "#2b7bba", "#d9622b", "#24292f"


def svg(chart: Chart) -> str:
    """The scale is logarithmic, so that a loss is as long as a win of the same factor."""
    logarithms = [0.0, *(math.log(ratio) for ratio in chart.ratios.values() if ratio)]
    low, span = min(logarithms), max(max(logarithms) - min(logarithms), 0.5)
    height = TOP + ROW * len(chart.ratios) + ROW

    def x(ratio: float) -> int:
        return round(LABELS + MARGIN + (math.log(ratio) - low) / span * (WIDTH - LABELS - 2 * MARGIN))

    def text(left: int, top: int, anchor: str, words: str) -> str:
        return f'<text x="{left}" y="{top + 12}" text-anchor="{anchor}">{escape(words)}</text>'

    shapes = [
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(chart.title)}</text>',
        f'<path d="M{x(1)} {TOP - 4}V{height - ROW}" stroke="{INK}"/>',
        text(x(1), height - ROW + 2, "middle", "1x"),
    ]
    for row, (label, ratio) in enumerate(chart.ratios.items()):
        top = TOP + ROW * row
        shapes.append(text(LABELS - 8, top, "end", label))
        if not ratio:
            shapes.append(text(x(1) + 6, top, "start", "no result"))
            continue
        left, right = sorted((x(1), x(ratio)))
        colour = WIN if (ratio > 1) == chart.higher_is_better else LOSS
        shapes.append(f'<rect x="{left}" y="{top}" width="{right - left}" height="16" fill="{colour}"/>')
        place, anchor = (right + 6, "start") if ratio >= 1 else (left - 6, "end")
        shapes.append(text(place, top, anchor, times(ratio)))
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"])
