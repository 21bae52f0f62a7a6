"""The scoreboard as a picture: one bar for each backend and mode."""

from collections.abc import Iterator, Sequence
from html import escape

from scoring.columns import HEADINGS, Score

# Okabe and Ito's palette, which the colour-blind can tell apart.
PARTS = {
    "pass": ("pass", "#009e73"),
    "fail": ("wrong answer", "#d55e00"),
    "error": ("exception or crash", "#f0c23c"),
    "inconclusive": ("inconclusive", "#56b4e9"),
    "unsupported": ("unsupported", "#e3e6e9"),
}
# Pixels.
WIDTH, MARGIN, BAR_LEFT, BAR_WIDTH, ROW, BAR_HEIGHT, LETTER = 880, 20, 190, 520, 25, 19, 7
NUMBERS = {"pass": ("pass", 760), "fail": ("wrong", 812), "error": ("errors", 860)}


def render(scores: Sequence[Score]) -> str:
    lines, y = [], MARGIN
    for mode, heading in HEADINGS.items():
        y += ROW - 8
        lines.append(_text(MARGIN, y, heading, 'font-size="15" font-weight="600"'))
        lines += [_text(x, y, name, 'text-anchor="end" fill="#555"') for name, x in NUMBERS.values()]
        y += 10
        for score in (score for score in scores if score.column.mode == mode):
            lines += _row(score, y)
            y += ROW
        y += 12
    x = BAR_LEFT
    for status, (name, colour) in PARTS.items():
        if any(score.counts[status] for score in scores):
            lines.append(f'<rect x="{x}" y="{y}" width="12" height="12" fill="{colour}"/>')
            lines.append(_text(x + 17, y + 11, name))
            x += 36 + LETTER * len(name)
    if most := max(score.column.most or 0 for score in scores):
        y += ROW - 3
        lines.append(
            _text(BAR_LEFT, y + 11, f"* only the first {most} cases of each operator", 'fill="#555"')
        )
    height = y + 12 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img"'
            f' viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="13"'
            ' fill="#222">',
            "<title>gradcheck's bundled cases on each backend, by verdict</title>",
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
            *lines,
            "</svg>\n",
        ]
    )


def _row(score: Score, y: int) -> Iterator[str]:
    backend, baseline = score.run.backend, y + BAR_HEIGHT - 5
    name = escape(backend.name) + "*" * bool(score.column.most)
    version = f'<tspan fill="#666" font-size="11">{escape(backend.version)}</tspan>'
    yield f'<text x="{MARGIN}" y="{baseline}">{name} {version}</text>'
    x = float(BAR_LEFT)
    for status, (_, colour) in PARTS.items():
        if width := BAR_WIDTH * score.counts[status] / len(score.run.records):
            yield f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
            x += width
    for status, (_, right) in NUMBERS.items():
        yield _text(right, baseline, f"{score.counts[status]:,}", 'text-anchor="end"')


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}'.rstrip() + f">{escape(words)}</text>"
