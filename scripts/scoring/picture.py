"""The scoreboard as a picture: one bar for each backend and mode."""

from collections.abc import Iterator, Sequence
from html import escape

from scoring.columns import HEADINGS, OUTCOMES, Score

# Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = dict(zip(OUTCOMES, ("#009e73", "#d55e00", "#f0c23c", "#cc79a7", "#e3e6e9", "#56b4e9"), strict=True))
# Pixels.
WIDTH, MARGIN, BAR_LEFT, BAR_WIDTH, ROW, BAR_HEIGHT, LETTER = 960, 20, 200, 450, 23, 17, 6
NUMBERS = {
    "pass": (("", "pass"), 700),
    "wrong-gradient": (("wrong", "gradient"), 762),
    "wrong-output": (("wrong", "output"), 820),
    "crash": (("", "crash"), 872),
    "does-not-run": (("does", "not run"), 940),
}


def render(scores: Sequence[Score]) -> str:
    lines, y = [], MARGIN
    for mode, heading in HEADINGS.items():
        y += ROW - 8
        lines.append(_text(MARGIN, y, heading, 'font-size="15" font-weight="600"'))
        for words, x in NUMBERS.values():
            lines += [
                _text(x, y - up, word, 'text-anchor="end" fill="#555"')
                for up, word in zip((14, 0), words, strict=True)
            ]
        y += 10
        for score in (score for score in scores if score.column.mode == mode):
            lines += _row(score, y)
            y += ROW
        y += 20
    x = BAR_LEFT
    for status, colour in COLOURS.items():
        name = OUTCOMES[status]
        if any(score.counts[status] for score in scores):
            lines.append(f'<rect x="{x}" y="{y}" width="12" height="12" fill="{colour}"/>')
            lines.append(_text(x + 17, y + 11, name))
            x += 36 + LETTER * len(name)
    if any(score.column.most for score in scores):
        y += ROW - 3
        lines.append(_text(BAR_LEFT, y + 11, "* only the first case of each operator", 'fill="#555"'))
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
    name = escape(backend.name) + ("*" if score.column.most else "")
    version = f'<tspan fill="#666" font-size="11">{escape(backend.version)}</tspan>'
    yield f'<text x="{MARGIN}" y="{baseline}">{name} {version}</text>'
    x = float(BAR_LEFT)
    for status, colour in COLOURS.items():
        if width := BAR_WIDTH * score.counts[status] / len(score.run.records):
            yield f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
            x += width
    for status, (_, right) in NUMBERS.items():
        yield _text(right, baseline, f"{score.counts[status]:,}", 'text-anchor="end"')


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}'.rstrip() + f">{escape(words)}</text>"
