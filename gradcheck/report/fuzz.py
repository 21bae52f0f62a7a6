"""What a person sees of fuzzing: progress, the smallest failure of each cause, and counts by status."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rich.console import Console

from gradcheck.report.reduction import candidate_text
from gradcheck.report.summary import CATEGORIES, counted
from gradcheck.report.text import printable, verdict
from gradcheck.suite.causes import describe
from gradcheck.suite.fuzz import Campaign, Example


@contextmanager
def progress() -> Iterator[Callable[[Example], None]]:
    """Yields the function to call with each example. It shows on standard error, if that is a terminal."""
    numbers = count(1)
    with Console(stderr=True).status("starting") as status:

        def advance(example: Example) -> None:
            doing = "reducing a failure of" if example.failed else "now"
            status.update(f"{next(numbers)} examples, {doing} {example.case.op}")

        yield advance


def show_failure(failure: Example) -> None:
    if reduction := failure.reduction:
        lines = [f"Trigger: {describe([reduction.trigger])}", candidate_text(reduction.candidate)]
    else:
        tensors = {**failure.case.inputs, **failure.case.constants}
        shapes = ", ".join(f"{name}{list(tensor.shape or ())}" for name, tensor in tensors.items())
        lines = [f"{failure.case.graph}", f"at opset {failure.case.opset}, with {shapes}"]
    details = textwrap.indent("\n".join([*lines, failure.result.message]), "  ")
    print(printable(f"{failure.id}: {verdict(failure.result)}\n{details}"))


def show_saved(path: Path, rerun: str) -> None:
    print(printable(f"  Saved as {path}. Run it again with: {rerun}\n"))


def show_campaign(campaign: Campaign) -> None:
    for why, number in campaign.stepped_over.items():
        print(printable(f"stepped over {number} of {why}"))
    counts = ", ".join(f"{campaign.counts[word]} {word}" for word in CATEGORIES if word in campaign.counts)
    total = counted(sum(campaign.counts.values()), "example")
    summary = f"{total} in {campaign.seconds:.1f} s: {counts or 'none ran'}"
    summary += f". {counted(len(campaign.failures), 'new cause')}." if campaign.failures else ""
    print(printable(campaign.backend.whose_gradients))
    print(f"Interrupted after {summary}" if campaign.interrupted else summary)
    if not campaign.ok and not campaign.failure:
        print("Nothing passed, so nothing was shown to be right.")
