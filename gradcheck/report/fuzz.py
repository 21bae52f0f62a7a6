"""What a person sees of fuzzing: progress, the smallest failure, and counts by status."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import get_args

from rich.console import Console

from gradcheck.report.text import printable, verdict
from gradcheck.result import Status
from gradcheck.suite.fuzz import Campaign, Example


@contextmanager
def progress() -> Iterator[Callable[[Example], None]]:
    """Yields the function to call with each example. It shows on standard error, if that is a terminal."""
    numbers = count(1)
    with Console(stderr=True).status("starting") as status:

        def advance(example: Example) -> None:
            doing = "shrinking a failure of" if example.failed else "now"
            status.update(f"{next(numbers)} examples, {doing} {example.case.op}")

        yield advance


def show_campaign(campaign: Campaign) -> None:
    if failure := campaign.failure:
        tensors = {**failure.case.inputs, **failure.case.constants}
        shapes = ", ".join(f"{name}{list(tensor.shape or ())}" for name, tensor in tensors.items())
        details = (
            f"{failure.case.graph}\nat opset {failure.case.opset}, with {shapes}\n{failure.result.message}"
        )
        print(printable(f"{failure.id}: {verdict(failure.result)}\n{textwrap.indent(details, '  ')}\n"))
    counts = [
        f"{campaign.counts[status]} {status}" for status in get_args(Status) if status in campaign.counts
    ]
    total = sum(campaign.counts.values())
    summary = (
        f"{total} example{'s' * (total != 1)} in {campaign.seconds:.1f} s: {', '.join(counts) or 'none ran'}"
    )
    print(printable(campaign.backend.whose_gradients))
    print(f"Interrupted after {summary}" if campaign.interrupted else summary)
    if not campaign.ok and not failure:
        print("Nothing passed, so nothing was shown to be right.")


def show_saved(path: Path, rerun: str) -> None:
    print(printable(f"Saved as {path}. Run it again with: {rerun}"))
