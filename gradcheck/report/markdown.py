"""A summary in Markdown, for a CI job's page."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gradcheck.phrases import without_middle
from gradcheck.report.changes import RunComparison
from gradcheck.report.summary import (
    absence,
    by_operator,
    category,
    causes_summary,
    conclusion,
    counted,
    grouped,
    heading,
    labels,
    left_out_of_tables,
    not_nested,
    not_running,
    notes,
    tally,
    uncaused,
    unexpected_causes,
    weights_advice,
)
from gradcheck.report.text import printable, purpose, verdict
from gradcheck.suite import Record, Run
from gradcheck.suite.causes.grouping import Cause

MAX_BYTES = 60_000
"""GitHub takes 1 MiB in a job summary but only 65,536 characters in a comment. This fits both."""

MAX_MESSAGE = 1_500
"""Characters of one message, about a screenful, so that one flood of output does not fill the summary."""

MAX_PHRASE = 300
"""Characters of a name or a note, which belongs on one line."""

_RESERVE = 100
"""Bytes kept back in each section for the line that counts what did not fit."""

# Markup of CommonMark and GitHub's tables and maths, and the marks that make bare addresses into links.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#!]|:(?=\S)|(?<=www)\.|@", re.IGNORECASE)


def render(runs: Sequence[Run], comparisons: Sequence[RunComparison] = ()) -> str:
    """At most `MAX_BYTES`. What does not fit is counted."""
    names = labels(runs)
    sections = [(f"# gradcheck: {inline(heading(runs))}\n\n", [_overview(run) for run in runs])]
    for run, name in zip(runs, names, strict=True):
        if causes := unexpected_causes(run):
            head = f"## Causes on {inline(name)}\n\n{causes_summary(run, causes)}\n\n"
            sections.append((head, list(map(_cause, causes))))
    sections += map(_changes, comparisons)
    sections.append(_operators(runs, names))
    for run, name in zip(runs, names, strict=True):
        if groups := grouped(uncaused(run)):
            sections.append(
                (f"## Otherwise not as expected on {inline(name)}\n\n", list(map(_failure, groups)))
            )
    for run, name in zip(runs, names, strict=True):
        if lines := list(_notes(run)):
            sections.append((f"## Known, expected and skipped on {inline(name)}\n\n", lines))
    # Short sections take what they need, and the long ones share the rest evenly.
    room, fitted = MAX_BYTES, {}
    by_size = sorted(range(len(sections)), key=lambda index: sum(map(_size, sections[index][1])))
    for done, index in enumerate(by_size):
        fitted[index] = _fit(*sections[index], room // (len(sections) - done))
        room -= _size(fitted[index])
    return "".join(fitted[index] for index in range(len(sections))).rstrip() + "\n"


def _fit(head: str, items: Sequence[str], room: int) -> str:
    room -= _size(head) + _RESERVE
    if room < 0:
        return ""
    for count, item in enumerate(items):
        room -= _size(item)
        if room < 0:
            rest = f"\n{len(items) - count:,} more did not fit. The HTML and JSON reports have them all.\n\n"
            return head + "".join(items[:count]) + rest
    return head + "".join(items) + "\n"


def _overview(run: Run) -> str:
    mark = "✅" if run.ok else "❌"
    shard = f"Shard {run.shard[0]}/{run.shard[1]}: " if run.shard else ""
    counts = (tally(run.records) or "no results") + (f", {len(run.skipped):,} skipped" if run.skipped else "")
    remarks = " ".join(filter(None, (not_running(run), not_nested(run), weights_advice(run))))
    words = f"{shard}{counts}. **{inline(conclusion(run))}** {inline(remarks)}".rstrip()
    return f"- {mark} {inline(run.backend.whose_gradients)} {words}\n"


def _changes(comparison: RunComparison) -> tuple[str, list[str]]:
    head = f"## {inline(comparison.title)}\n\n{comparison.summary}\n\n"
    rows = [_row([c.kind, inline(c.id), c.before, c.after]) for c in comparison.changes]
    return head + (_header(["Change", "Case", "Before", "After"]) if rows else ""), rows


def _operators(runs: Sequence[Run], names: Sequence[str]) -> tuple[str, list[str]]:
    """Only those with something to say, the unexpected first."""
    absent = left_out_of_tables(runs)
    table = {op: row for op, row in by_operator(runs).items() if op not in absent}
    notable = [op for op, row in table.items() if any(category(r) != "pass" for cell in row for r in cell)]
    notable.sort(key=lambda op: all(record.expected for cell in table[op] for record in cell))
    head = f"## Operators\n\n{len(table) - len(notable)} of {len(table)} pass every case that was run.\n\n"
    if absent:
        head += f"Besides those, {inline(absence(absent))}\n\n"
    rows = [_row([inline(op), *map(_cell, table[op])]) for op in notable]
    return head + (_header(["Operator", *map(inline, names)]) if rows else ""), rows


def _cell(records: Sequence[Record]) -> str:
    return (tally(records) or "-") if all(record.expected for record in records) else f"**{tally(records)}**"


def _cause(cause: Cause) -> str:
    example, count = cause.example, counted(len(cause.records), "failure")
    title = f"### {cause.kind.replace('-', ' ').capitalize()}: {inline(cause.title)}"
    return f"{title}\n\n{count}, such as {inline(example.id)}: {verdict(example.result)}\n\n{_block(example)}"


def _failure(group: Sequence[Record]) -> str:
    first, *others = group
    also = f", and {len(others)} more of its dtypes and poses" if others else ""
    return f"### {inline(first.id)}: {verdict(first.result)}{also}\n\n{_block(first)}"


def _block(record: Record) -> str:
    lines = (
        without_middle(record.note, MAX_MESSAGE),
        without_middle(purpose(record), MAX_MESSAGE),
        without_middle(record.result.message, MAX_MESSAGE),
        record.rerun and f"Rerun: {without_middle(record.rerun, MAX_MESSAGE)}",
    )
    body = "\n".join(filter(None, lines))
    return f"{fenced(body)}\n\n" if body else ""


def fenced(text: str, language: str = "text") -> str:
    """Text from outside, as a block that it cannot end."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _notes(run: Run) -> Iterator[str]:
    for (word, op, note), count in notes(run).items():
        yield f"- {count:,} {word} in {inline(f'{op}: {note}' if note else op)}\n"
    for why, count in Counter(item.why for item in run.skipped).most_common():
        yield f"- {count:,} skipped: {inline(why)}\n"


def _header(cells: Sequence[str]) -> str:
    return _row(cells) + _row(["---"] * len(cells))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def inline(text: str) -> str:
    """Text from outside, to go inside a line."""
    line = without_middle(" ".join(printable(text).split()), MAX_PHRASE)
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _MARKUP.sub(lambda mark: entities.get(mark[0], f"\\{mark[0]}"), line)


def _size(text: str) -> int:
    return len(text.encode())
