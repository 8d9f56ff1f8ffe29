"""Draws speed-ups as bars on a logarithmic axis, so that a loss shows as plainly as a win."""
import math
from html import escape

LABEL, WIDTH, STEP, TOP = 250, 460, 17, 44
LOWEST, HIGHEST = 0.25, 64.0


def place(ratio: float) -> float:
    return LABEL + WIDTH * math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST) / math.log(HIGHEST / LOWEST)


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def svg(title: str, bars: list[tuple[str, float]]) -> str:
    bottom = TOP + STEP * len(bars)
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABEL + WIDTH + 50}" height="{bottom + 8}" '
             'font-family="sans-serif" font-size="12">', '<rect width="100%" height="100%" fill="white"/>',
             text(LABEL + WIDTH / 2, 16, "middle", title)]
    for tick in (LOWEST * 2**power for power in range(round(math.log2(HIGHEST / LOWEST)) + 1)):
        parts += [f'<path d="M{place(tick):.0f} {TOP - 4}V{bottom}" stroke="{"#000" if tick == 1 else "#ddd"}"/>',
                  text(place(tick), TOP - 8, "middle", f"{tick:g}×")]
    for index, (name, ratio) in enumerate(bars):
        (left, right), y = sorted((place(1), place(ratio))), TOP + STEP * index
        colour = "#0072b2" if ratio >= 1 else "#d55e00"
        parts += [f'<rect x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="{STEP - 4}" fill="{colour}"/>',
                  text(LABEL - 8, y + 11, "end", name), text(right + 4, y + 11, "start", f"{ratio:.2f}")]
    return "\n".join([*parts, "</svg>\n"])
