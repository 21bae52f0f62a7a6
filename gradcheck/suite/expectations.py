"""Whether a result is the expected one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from gradcheck.catalog import read_toml
from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.suite.config import Config, Expectation, read_expectation
from gradcheck.suite.patterns import IdIndex
from gradcheck.suite.records import BackendInfo
from gradcheck.validation import located

KNOWN_DEFECTS = Path(__file__).with_name("known")
SECOND_RUNS_ADDED = 2
"""The first edition that runs a prepared model more than once."""
CONDITIONS_ADDED = 3
"""The first that asks under conditions, and for an engine's own second derivative."""


@dataclass(frozen=True)
class Ruling:
    expected: bool
    note: str = ""
    known: bool = False
    cause: str = ""


def concerns(expectation: Expectation, backend: BackendInfo) -> bool:
    """Whether the backend's version is among the expectation's `versions`."""
    if not expectation.versions:
        return True
    if not _is_version(backend.version):
        raise InputError(
            f"an [[expect]] has versions = {expectation.versions!r}, but the version of {backend.name} is "
            f'{backend.version!r}. Have it state one, such as version = "1.2.0".'
        )
    return SpecifierSet(expectation.versions).contains(backend.version, prereleases=True)


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def known_defects(backend: BackendInfo) -> list[Expectation]:
    """The confirmed defects of this version of a built-in backend."""
    if not _is_version(backend.version) or backend.mode != "lowered":
        return []
    defects = []
    for path in sorted(KNOWN_DEFECTS.glob("*.toml")):
        document = read_toml(path)
        with located(path):
            for number, table in enumerate(document.get("expect", []), 1):
                backends = table.pop("backends", document["backends"])
                defect = read_expectation(table, number)
                if concerns(defect, backend) and backend.name in backends:
                    defects.append(defect)
    return defects


class Expectations:
    """A config's expectations and the backend's known defects, looked up by id."""

    def __init__(self, config: Config, backend: BackendInfo, index: IdIndex) -> None:
        self._config = config
        stated = [entry for entry in config.expect if entry.is_for(backend.mode) and concerns(entry, backend)]
        self._stated = _by_id(stated, index)
        self._known = _by_id([] if config.command else known_defects(backend), index)

    def lists(self, case_id: str) -> bool:
        entries = (*self._stated.get(case_id, ()), *self._known.get(case_id, ()))
        return any(entry.status in ("fail", "error") for entry in entries)

    def rule(self, case_id: str, added: int, result: Result) -> Ruling:
        ruling = self._rule(case_id, result)
        added = max(added, SECOND_RUNS_ADDED) if result.second_run else added
        added = max(added, CONDITIONS_ADDED) if result.condition or result.nested else added
        if not ruling.expected and added > self._config.suite:
            return Ruling(True, f"added in edition {added}, after suite = {self._config.suite}")
        return ruling

    def _rule(self, case_id: str, result: Result) -> Ruling:
        if result.disputed:
            return Ruling(True, "the standard can be read in two ways here, so no engine is scored")
        stated = self._stated.get(case_id, [])
        for expectation in stated:
            if expectation.strict and not expectation.holds(result):
                advice = " If it is fixed, take it out of [[expect]]." if result else ""
                why = f": {expectation.why.rstrip('.')}" if expectation.why else ""
                return Ruling(False, f"Expected {expectation}{why}.{advice}")
        for expectation in stated:
            if expectation.holds(result):
                return Ruling(
                    True,
                    "" if result else expectation.why or "listed under [[expect]]",
                    cause=expectation.why,
                )
        # A user cannot edit these entries, so one that no longer applies on their processor fails nothing.
        for defect in self._known.get(case_id, []):
            if defect.holds(result):
                return Ruling(True, defect.why, known=True, cause=defect.why)
        nothing_to_judge = result.status == "inconclusive" and result.unjudged and not result.judged
        if nothing_to_judge and self._config.source == "onnx" and "/onnx-" in case_id:
            return Ruling(True, "the node test's inputs leave no element that can be judged")
        if result.status == "unsupported" and self._config.unsupported == "fail":
            return Ruling(False, 'With unsupported = "fail", only cases under [[expect]] may be unsupported.')
        return Ruling(result.status in ("pass", "unsupported"))


def _by_id(expectations: Iterable[Expectation], index: IdIndex) -> dict[str, list[Expectation]]:
    found = defaultdict(list)
    for expectation in expectations:
        for case_id in {case_id for pattern in expectation.patterns for case_id in index.find(pattern)}:
            found[case_id].append(expectation)
    return found
