"""Writing the reports that were asked for."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gradcheck.errors import InputError
from gradcheck.graph import write_atomically
from gradcheck.report.changes import RunComparison
from gradcheck.report.html import render as as_html
from gradcheck.report.json import render as as_json
from gradcheck.report.junit import render as as_junit
from gradcheck.report.markdown import render as as_markdown
from gradcheck.suite import Run


def write_reports(
    runs: Sequence[Run],
    comparisons: Sequence[RunComparison] = (),
    *,
    json: Path | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> None:
    """JSON holds the modes of one run. A report that cannot be written does not cost the others."""
    renderers = [
        (json, partial(as_json, *runs)),
        (junit, partial(as_junit, *runs)),
        (markdown, partial(as_markdown, runs, comparisons)),
        (html, partial(as_html, runs, comparisons)),
    ]
    failures = []
    for path, render in renderers:
        try:
            if path:
                write_atomically(path, render())
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError("; ".join(failures))
