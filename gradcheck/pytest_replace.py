"""`pytest --gradcheck-replace`: the drop-ins for a whole suite, and a summary of what became of its calls."""

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from gradcheck.stand_in import Confirmation, replacing

# Without -v, so many tests are listed under each heading.
_MOST_LISTED = 20


class Replacement:
    """The calls travel on the tests' reports, which xdist carries back from its workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._pending: list[tuple[Confirmation, str]] = []
        self._calls: list[tuple[str, Confirmation, str]] = []
        stack = ExitStack()
        stack.enter_context(replacing(lambda outcome, why: self._pending.append((outcome, why))))
        config.add_cleanup(stack.close)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        report.gradcheck_calls, self._pending = self._pending, []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._calls += [
            (report.nodeid, outcome, why) for outcome, why in getattr(report, "gradcheck_calls", ())
        ]

    @pytest.hookimpl(optionalhook=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from gradcheck.report.text import printable

        terminalreporter.section("gradcheck")
        if not self._calls:
            terminalreporter.write_line("No test called PyTorch's or JAX's gradient checker.")
            return
        most = None if terminalreporter.verbosity > 0 else _MOST_LISTED
        for heading in ("mostly unjudged", "left to the old checker", "found wrong"):
            tests = {test: why for test, outcome, why in reversed(self._calls) if outcome == heading}
            if tests:
                terminalreporter.write_line(
                    f"{heading.capitalize()}:", bold=True, red=heading == "found wrong"
                )
            for test in sorted(tests)[:most]:
                terminalreporter.write_line(printable(f"  {test}: {tests[test]}".partition("\n")[0]))
            if most and len(tests) > most:
                terminalreporter.write_line(f"  and {len(tests) - most:,} more, which -v lists")
        terminalreporter.write_line(self._totals())

    def _totals(self) -> str:
        counts = Counter(outcome for _, outcome, _ in self._calls)
        faint = f" ({counts['mostly unjudged']:,} mostly unjudged)" if counts["mostly unjudged"] else ""
        return (
            f"{counts.total():,} {'call' if counts.total() == 1 else 'calls'}: "
            f"{counts['confirmed'] + counts['mostly unjudged']:,} confirmed{faint}, "
            f"{counts['found wrong']:,} found wrong, "
            f"{counts['left to the old checker']:,} left to the old checker"
        )
