"""docs/faults.md, and a page for each engine under docs/faults."""

import ast
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gradcheck.report.markdown import fenced, inline
from gradcheck.report.text import printable
from scoring.columns import HEADINGS, Column
from scoring.conventions import convention_of
from scoring.findings import Finding, Findings
from scoring.pages import NOTICE, listed, table

KINDS = {"wrong-gradient": "Wrong gradient", "wrong-output": "Wrong output", "crash": "Crash"}
SHORT, MOST_LINES = 30, 40
"""Lines of a script: that a maintainer reads at a glance, and that a page shows."""
MOST_IDS = 3
"""That are named of an entry's other failures. Its data file has all of them."""

# What a script calls to build arrays, to differentiate and to compare.
_PLUMBING = {
    *("tensor", "array", "asarray", "from_numpy", "ones", "zeros", "ones_like", "zeros_like", "full"),
    *("grad", "vjp", "jvp", "requires_grad_", "make_dual", "unpack_dual", "dual_level", "pullback"),
    *("numpy", "detach", "eval", "jit", "compile", "enable_x64", "update", "set_default_device", "stream"),
    *("disable_compile", "filterwarnings"),
}

INDEX = """\
# Faults found in backends

Wrong gradients, wrong outputs and crashes that the bundled cases find, each with a way to see it. Every
entry was measured, and none is a diagnosis of the engine's code. An exception is no fault: the case does
not run.

{summary}

*Entries again* means that only the ids of earlier entries were run, so such a page lacks what newer cases
would find. Each page says what its engine got. The [scoreboard](scoreboard.md) counts the cases that
pass.

## What an entry claims

1. An engine's failures are [grouped by what they need](causes.md), and one of each group is reduced. The
   title has its operator, and the conditions without which that case passes. The fault may take more than
   those, and another case may show it without some of them. Groups with the same operator and kind share
   an entry. One mistake in the engine can still make entries for several operators.
2. The expected values are the oracle's, and the error is more than a loss of precision. An engine that we
   did not write, onnxruntime or onnx.reference and never the accused, gets the reduced case right. For a
   gradient, it runs gradcheck's gradient graph.
3. Its [reproducer](reports.md#reproducers), which needs no gradcheck, has been run, and got the wrong
   value or died of a signal. Of the {scripts} scripts for PyTorch, JAX and MLX, {short} fit in {lines}
   lines.

A group that misses a step is listed as *not shown*, and is no accusation. Nor is a *convention*: a choice
or a limit that the engine's docs, code or maintainers state, as listed in
`scripts/scoring/conventions.toml`. Where the standard itself has [two
readings](verdicts.md#disputed-semantics), neither fails.

An entry without a script gives a command that writes one, in a clone with the variables of
[Backends](backends.md#another-interpreter). The gradient that it quotes is that of the outputs times a
random cotangent.

```sh
python scripts/scoreboard.py --published    # measure the entries again, and drop what no longer holds
python scripts/scoreboard.py torch --redo   # run one engine's cases again
python scripts/scoreboard.py --no-run       # only write the pages, from docs/faults/data
```
"""


def render(findings: Mapping[Column, Findings]) -> dict[str, str]:
    """By their paths under docs."""
    engines = defaultdict(dict)
    for column, found in findings.items():
        engines[column.backend][column] = found
    texts = {f"faults/{name}.md": _page(name, columns) for name, columns in engines.items()}
    return {path: f"{NOTICE}\n{text}" for path, text in {"faults.md": _index(findings), **texts}.items()}


def functions_in(script: str) -> list[str]:
    """The engine's functions and methods that a script calls to compute its outputs."""
    tree, names = ast.parse(script), []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr not in _PLUMBING:
            path = ast.unparse(call.func)
            root = path.partition(".")[0]
            is_dotted = root in ("torch", "F", "jax", "jnp", "lax", "mx", "nn") and "(" not in path
            if root not in ("np", "faulthandler", "warnings"):
                names.append(path if is_dotted else call.func.attr)
    return list(dict.fromkeys(names))


def _parted(column: Column, found: Findings) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Faults with the worst kind first, conventions, and the groups that are not shown."""
    shown = [entry for entry in found.entries if not entry.doubt]
    meant = [entry for entry in shown if convention_of(column.label, entry.example)]
    faults = [entry for entry in shown if entry not in meant]
    faults.sort(key=lambda entry: (list(KINDS).index(entry.kind), entry.title.casefold()))
    return faults, meant, [entry for entry in found.entries if entry.doubt]


def entries_of(faults: Sequence[Finding]) -> list[list[Finding]]:
    """Findings of one kind are one entry if they have the same operators, or call the same functions."""
    entries: list[list[Finding]] = []
    for finding in faults:
        entry = next((entry for entry in entries if _are_akin(entry[0], finding)), None)
        if entry is None:
            entries.append([finding])
        elif entry[-1].title == finding.title:
            entry[-1] = replace(entry[-1], ids=[*entry[-1].ids, *finding.ids])
        else:
            entry.append(finding)
    return entries


def _are_akin(one: Finding, other: Finding) -> bool:
    calls_alike = bool(functions_in(one.script)) and functions_in(one.script) == functions_in(other.script)
    return one.kind == other.kind and (one.operators == other.operators or calls_alike)


def _index(findings: Mapping[Column, Findings]) -> str:
    rows, lengths = [], []
    for column, found in findings.items():
        faults, meant, doubted = _parted(column, found)
        lengths += [len(entry.script.splitlines()) for entry in faults if entry.script]
        scope = "Entries again" if found.scope == "published" else "Quick suite"
        if column.most:
            scope += ", from a sample"
        counts = [sum(entry[0].kind == kind for entry in entries_of(faults)) for kind in KINDS]
        link = f"[{column.backend}](faults/{column.backend}.md) {found.version}"
        rows.append([link, column.mode, scope, *counts, len(meant), len(doubted)])
    head = [
        "Engine",
        "Mode",
        "Run",
        "Wrong gradients",
        "Wrong outputs",
        "Crashes",
        "Conventions",
        "Not shown",
    ]
    short = sum(length <= SHORT for length in lengths)
    return INDEX.format(summary=table(head, rows), scripts=len(lengths), short=short, lines=SHORT)


def _page(name: str, columns: Mapping[Column, Findings]) -> str:
    versions = listed(found.version for found in columns.values())
    blocks = [f"# Faults of {name} {versions}", "[Faults](../faults.md) says what an entry claims."]
    for column, found in columns.items():
        blocks += _section(column, found)
    return "\n\n".join(blocks) + "\n"


def _section(column: Column, found: Findings) -> Iterator[str]:
    faults, meant, doubted = _parted(column, found)
    yield f"## {HEADINGS[column.mode]} (`{column.mode}`)"
    yield " ".join(_what_was_run(column, found))
    if not faults:
        yield "No fault was shown."
    for first, *others in entries_of(faults):
        kind = KINDS[first.kind].replace("gradient", "tangent" if column.mode == "forward" else "gradient")
        yield f"### {kind}: {inline(first.operators if others else first.title)}"
        if others:
            yield f"It shows in {len(others) + 1} ways, which may be one mistake or several."
        for finding in (first, *others):
            if others:
                yield f"#### {inline(finding.title)}"
            yield from _entry(column, finding)
    if meant:
        yield "### Conventions"
        yield "These differ from the expected value on purpose or by a stated limit, and are no faults."
        rows = []
        for entry in meant:
            convention = convention_of(column.label, entry.example)
            rows.append([inline(entry.title), _code(entry.example), convention.choice, convention.source])
        yield table(["Where", "Case", "The choice", "Source"], rows)
    if doubted:
        yield "### Not shown"
        rows = [[_code(entry.example), len(entry.ids), entry.doubt] for entry in doubted]
        yield table(["Example", "Cases", "Why"], rows)
    if found.refusals:
        yield "### Does not run"
        yield "The most frequent refusals and exceptions, in the words of the engine or of its adapter."
        rows = [[refusal.count, _code(refusal.example), _code(refusal.words)] for refusal in found.refusals]
        yield table(["Cases", "For example", "Words"], rows)


def _what_was_run(column: Column, found: Findings) -> Iterator[str]:
    cases = "the first case of each operator" if column.most else "the quick suite"
    if found.scope == "quick":
        yield f"It got {cases}: {found.cases:,} ids."
    else:
        yield f"Only the ids of earlier entries were run, {found.cases:,} in all. Those came from {cases}."
    if column.most:
        yield "That is a small sample, since it is slow to compile: expect more faults than these."
    if found.extra:
        yield f"It also got {found.extra:,} further ids, chosen from the full suite."
    if column.max_opset:
        yield f"Its cases stop at opset {column.max_opset}."


def _entry(column: Column, entry: Finding) -> Iterator[str]:
    others = [name for name in entry.ids if name != entry.example]
    functions = functions_in(entry.script)
    sentences = [f"It calls {listed(map(_code, functions))}."] if functions else []
    if others:
        sentences.append(f"Grouped with it: {_some(others)}.")
    # A script whose arrays lie in a file beside it cannot run from a page.
    if entry.script and len(entry.script.splitlines()) <= MOST_LINES and ".npz" not in entry.script:
        yield from filter(None, [" ".join(sentences), fenced(entry.script.rstrip(), "py")])
        return
    command = f"gradcheck reduce {shlex.quote(entry.example)} {column.flags}"
    yield fenced(f"{entry.case}\n\n{entry.outcome}")
    yield " ".join([*sentences, f"Reproducer: {_code(command)}"])


def _some(ids: Sequence[str]) -> str:
    more = [f"{len(ids) - MOST_IDS} more"] if len(ids) > MOST_IDS else []
    return listed([*map(_code, ids[:MOST_IDS]), *more])


def _code(text: str) -> str:
    """Any text as a span of code, also in a table's cell."""
    return "`" + " ".join(printable(text).split()).replace("`", "'").replace("|", r"\|") + "`"
