"""Write docs/operators.md from the rules' docstrings. With --check, only say whether it is current."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from gradcheck.autodiff import OperatorSupport, operator_support
from gradcheck.autodiff.support import LABELS
from gradcheck.graph import write_atomically
from gradcheck.rules.registry import REVIEWED_OPSET

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

How each operator of ONNX's default domain is differentiated, up to opset {opset}.
`python scripts/operator_docs.py` writes this page from the rules. `gradcheck ops OP` shows the same text
with the gradient graph, and [Writing a rule](rules.md) explains how to add one.

| Gradient | Operators |
|---|---|
{counts}

`dY` is the cotangent of the output `Y`, and `dX` the gradient for the input `X`. "Summed back" means summed
over the axes along which that input was broadcast. At a kink the gradient is the subgradient of least
magnitude, and ties are shared evenly, unless the operator's entry says otherwise.
"""

OTHERS = """\
## Other domains

Most of these are [written once in standard operators](deployed.md), whose rules then apply.

| Operator | What it computes, or why it has no gradient |
|---|---|
"""

SECTIONS = {
    "With a gradient": ("rule", "body"),
    "Zero gradient": ("zero",),
    "No gradient": ("none",),
    "No rule yet": ("missing",),
}


def row(support: OperatorSupport) -> str:
    text = " ".join(support.text.split())
    for special in "|*<":
        text = text.replace(special, f"\\{special}")
    if support.kind == "body" and "function body" not in text:
        text += " Differentiated through its function body."
    return f"| {support.full_name} | {text} |"


def render() -> str:
    operators = [support for support in operator_support(REVIEWED_OPSET) if not support.domain]
    counts = Counter(support.kind for support in operators)
    table = "\n".join(f"| {label} | {counts[kind]} |" for kind, label in LABELS.items() if counts[kind])
    parts = [INTRODUCTION.format(opset=REVIEWED_OPSET, counts=table)]
    for title, kinds in SECTIONS.items():
        if rows := [row(support) for support in operators if support.kind in kinds]:
            heading = "Formula" if "rule" in kinds else "Why"
            parts.append(f"## {title}\n\n| Operator | {heading} |\n|---|---|\n" + "\n".join(rows) + "\n")
    others = "\n".join(row(support) for support in operator_support(REVIEWED_OPSET) if support.domain)
    return "\n".join([*parts, OTHERS + others + "\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with status 1 if the page is out of date")
    check = parser.parse_args().check
    text = render()
    if not check:
        write_atomically(PAGE, text)
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        print("docs/operators.md is out of date: run `python scripts/operator_docs.py`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
