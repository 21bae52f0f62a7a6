"""Writing the reports that were asked for."""

from collections.abc import Sequence
from pathlib import Path

from gradcheck.graph import write_atomically
from gradcheck.report.changes import Comparison
from gradcheck.report.html import render as as_html
from gradcheck.report.json import render as as_json
from gradcheck.report.junit import render as as_junit
from gradcheck.report.markdown import render as as_markdown
from gradcheck.suite import Run


def write_reports(
    runs: Sequence[Run],
    comparisons: Sequence[Comparison] = (),
    *,
    json: Path | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> None:
    """JSON holds one run. It is written first, since the others can be made from it."""
    if json:
        write_atomically(json, as_json(*runs))
    if junit:
        write_atomically(junit, as_junit(*runs))
    if markdown:
        write_atomically(markdown, as_markdown(runs, comparisons))
    if html:
        write_atomically(html, as_html(runs, comparisons))
