"""The pytest plugin: each `*.gradcheck.toml` file is collected, with one item for each id and mode.

`--gradcheck-replace` puts the drop-ins in place of PyTorch's and JAX's checkers.

pytest imports this module in every project of an environment, so only such a file loads the suite.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradcheck.suite import Suite, Task

SUFFIX = ".gradcheck.toml"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradcheck").addoption(
        "--gradcheck-replace",
        action="store_true",
        help="check gradients with gradcheck wherever the tests call PyTorch's or JAX's checker",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import the checkers."""
    if early_config.known_args_namespace.gradcheck_replace:
        _replace_checkers(early_config)


def _replace_checkers(config: pytest.Config) -> None:
    from gradcheck.pytest_replace import Replacement

    if not config.pluginmanager.has_plugin("gradcheck-replace"):
        config.pluginmanager.register(Replacement(config), "gradcheck-replace")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return ConfigFile.from_parent(parent, path=file_path) if file_path.name.endswith(SUFFIX) else None


class ConfigFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from gradcheck.errors import InputError
        from gradcheck.suite import open_suites, read_config

        stack = ExitStack()
        try:
            suites = stack.enter_context(open_suites(read_config(self.path)))
        except InputError as error:
            raise self.CollectError(str(error)) from None
        self.config.add_cleanup(stack.close)
        self.size = sum(suite.size + len(suite.skipped) for suite in suites)
        for suite in suites:
            mode = f"[{suite.backend.mode}]" if len(suites) > 1 else ""
            for task in suite.tasks:
                for pose, name in zip(task.poses, task.ids, strict=True):
                    yield CaseItem.from_parent(self, name=name + mode, suite=suite, task=task, pose=pose)
            for skipped in suite.skipped:
                item = CaseItem.from_parent(self, name=skipped.id + mode, suite=suite, task=None, pose="")
                item.add_marker(pytest.mark.skip(reason=skipped.why))
                yield item


class CaseItem(pytest.Item):
    def __init__(
        self, *, suite: Suite, task: Task | None, pose: str, parent: ConfigFile, **kwargs: Any
    ) -> None:
        super().__init__(parent=parent, **kwargs)
        self._suite, self._task, self._pose = suite, task, pose
        self.file_facts = {"tested": suite.backend.whose_gradients, "size": parent.size}

    def runtest(self) -> None:
        from gradcheck.report.text import describe, printable

        assert self._task is not None
        record = self._suite.examine(self._task, self._pose)
        if not record.expected:
            pytest.fail(describe(record), pytrace=False)
        if record.result.status == "unsupported":
            pytest.skip(printable(f"unsupported: {record.result.message}".partition("\n")[0]))
        if not record.result:
            pytest.xfail(printable(f"known defect: {record.note}" if record.known else record.note))
            pytest.fail(describe(record), pytrace=False)  # Under --runxfail, xfail() returns.

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """The summary is made from an attribute of the reports, which xdist carries back from its workers.

    `user_properties` would be written into each JUnit test case, where Jenkins's schema forbids them.
    """
    outcome = yield
    if isinstance(item, CaseItem):
        outcome.get_result().gradcheck_file = item.file_facts


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("gradcheck_replace"):  # A conftest.py may itself have loaded this plugin.
        _replace_checkers(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary())


class _Summary:
    """Says whose gradients each config file tested, and fails the run if none of a file's items passed."""

    def __init__(self) -> None:
        self._reports: dict[str, dict[str, pytest.TestReport]] = defaultdict(dict)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        decides = report.when == "call" or not report.passed
        if decides and hasattr(report, "gradcheck_file"):
            self._reports[report.nodeid.partition("::")[0]][report.nodeid] = report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and any(map(self._nothing_passed, self._reports)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(optionalhook=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for file in self._reports:
            for tested in dict.fromkeys(facts["tested"] for facts in self._facts(file)):
                terminalreporter.write_line(f"{file}: {tested}")
            if self._nothing_passed(file):
                terminalreporter.write_line(f"{file}: Nothing passed, which fails the run.", red=True)

    def _facts(self, file: str) -> list[dict[str, object]]:
        return [report.gradcheck_file for report in self._reports[file].values()]

    def _nothing_passed(self, file: str) -> bool:
        """Only of a whole file: someone who picks out one expected failure has not run the suite."""
        reports = self._reports[file].values()
        return len(reports) == self._facts(file)[0]["size"] and not any(report.passed for report in reports)
