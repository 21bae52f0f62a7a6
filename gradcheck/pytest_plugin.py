"""The pytest plugin: each `*.gradcheck.toml` file is collected, with one item for each id.

pytest imports this module in every project of an environment, so only such a file loads the suite.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradcheck.suite import Suite, Task

SUFFIX = ".gradcheck.toml"

# The summary is made from these properties of the reports, which xdist carries back from its workers.
_TESTED = "gradcheck"
_SIZE = "gradcheck_ids"


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return ConfigFile.from_parent(parent, path=file_path) if file_path.name.endswith(SUFFIX) else None


class ConfigFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from gradcheck.errors import InputError
        from gradcheck.suite import Suite, read_config

        try:
            self.suite: Suite = Suite(read_config(self.path))
        except InputError as error:
            raise self.CollectError(str(error)) from None
        self.config.add_cleanup(self.suite.close)
        self.size = self.suite.size + len(self.suite.skipped)
        for task in self.suite.tasks:
            for pose, name in zip(task.poses, task.ids, strict=True):
                yield CaseItem.from_parent(self, name=name, task=task, pose=pose)
        for skipped in self.suite.skipped:
            item = CaseItem.from_parent(self, name=skipped.id, task=None, pose="")
            item.add_marker(pytest.mark.skip(reason=skipped.why))
            yield item


class CaseItem(pytest.Item):
    def __init__(self, *, task: Task | None, pose: str, parent: ConfigFile, **kwargs: Any) -> None:
        super().__init__(parent=parent, **kwargs)
        self._suite, self._task, self._pose = parent.suite, task, pose
        self.user_properties += [(_TESTED, parent.suite.backend.whose_gradients), (_SIZE, parent.size)]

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

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary())


class _Summary:
    """Says whose gradients each config file tested, and fails the run if none of a file's items passed."""

    def __init__(self) -> None:
        self._reports: dict[str, dict[str, pytest.TestReport]] = defaultdict(dict)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        decides = report.when == "call" or not report.passed
        if decides and any(entry[0] == _SIZE for entry in getattr(report, "user_properties", ())):
            self._reports[report.nodeid.partition("::")[0]][report.nodeid] = report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and any(map(self._nothing_passed, self._reports)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(optionalhook=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for file in self._reports:
            terminalreporter.write_line(f"{file}: {self._property(file, _TESTED)}")
            if self._nothing_passed(file):
                terminalreporter.write_line(f"{file}: Nothing passed, which fails the run.", red=True)

    def _property(self, file: str, name: str) -> object:
        return dict(next(iter(self._reports[file].values())).user_properties)[name]

    def _nothing_passed(self, file: str) -> bool:
        """Only of a whole file: someone who picks out one expected failure has not run the suite."""
        reports = self._reports[file].values()
        return len(reports) == self._property(file, _SIZE) and not any(report.passed for report in reports)
