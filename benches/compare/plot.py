"""Draws speed-ups on a logarithmic axis, so that a loss shows as plainly as a win."""
import math
from html import escape

from rig import sized

LABEL, WIDTH, STEP, TOP = 250, 460, 17, 44
LOWEST, HIGHEST = 0.25, 64.0
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def place(ratio: float) -> float:
    return LABEL + WIDTH * math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST) / math.log(HIGHEST / LOWEST)


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def picture(width: float, height: float, parts: list[str]) -> str:
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
                      'font-size="12">', '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def bars(title: str, ratios: list[tuple[str, float]]) -> str:
    bottom, parts = TOP + STEP * len(ratios), [text(LABEL + WIDTH / 2, 16, "middle", title)]
    for tick in (LOWEST * 2**power for power in range(round(math.log2(HIGHEST / LOWEST)) + 1)):
        parts += [f'<path d="M{place(tick):.0f} {TOP - 4}V{bottom}" stroke="{"#000" if tick == 1 else "#ddd"}"/>',
                  text(place(tick), TOP - 8, "middle", f"{tick:g}×")]
    for index, (name, ratio) in enumerate(ratios):
        (left, right), y = sorted((place(1), place(ratio))), TOP + STEP * index
        colour = COLOURS[ratio < 1]
        parts += [f'<rect x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="{STEP - 4}" fill="{colour}"/>',
                  text(LABEL - 8, y + 11, "end", name), text(right + 4, y + 11, "start", f"{ratio:.2f}")]
    return picture(LABEL + WIDTH + 50, bottom + 8, parts)


def curves(title: str, lines: dict[str, dict[int, float]]) -> str:
    """A line of ratios by size for each name."""
    left, width, height = 50, 540, 320
    powers = sorted({size.bit_length() - 1 for line in lines.values() for size in line})
    logs = [math.log2(ratio) for line in lines.values() for ratio in line.values()]
    lowest, highest = min(-1, math.floor(min(logs))), max(1, math.ceil(max(logs)))

    def x(power: float) -> float:
        return left + width * (power - powers[0]) / (powers[-1] - powers[0])

    def y(log: float) -> float:
        return TOP + height * (highest - log) / (highest - lowest)

    parts = [text(left + width / 2, 16, "middle", title)]
    for log in range(lowest, highest + 1):
        parts += [f'<path d="M{left} {y(log):.0f}h{width}" stroke="{"#ddd" if log else "#000"}"/>',
                  text(left - 6, y(log) + 4, "end", f"{2.0**log:g}×")]
    parts += [text(x(power), TOP + height + 18, "middle", sized(1 << power)) for power in powers[1::2]]
    for index, (name, line) in enumerate(lines.items()):
        points = " ".join(f"{x(math.log2(size)):.1f},{y(math.log2(ratio)):.1f}" for size, ratio in line.items())
        stroke, row = f'fill="none" stroke="{COLOURS[index % len(COLOURS)]}" stroke-width="2"', TOP + STEP * index
        parts += [f'<polyline points="{points}" {stroke}/>', f'<path d="M{left + width + 16} {row}h20" {stroke}/>',
                  text(left + width + 42, row + 4, "start", name)]
    return picture(left + width + 190, TOP + height + 30, parts)
