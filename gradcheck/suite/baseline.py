"""Today's results as the fewest expectations that say exactly what they are."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from gradcheck.result import Result
from gradcheck.suite.causes.grouping import causes_of
from gradcheck.suite.causes.symptoms import headline
from gradcheck.suite.causes.titles import shortened
from gradcheck.suite.config import Expectation
from gradcheck.suite.patterns import IdIndex, literal
from gradcheck.suite.records import Record, absent_operators

_GARBAGE = ("wrong-value", "nan")
"""Uninitialised memory reads as either, by turns, so an expectation pins neither."""

ABSENT = "The backend runs no case of these operators"
"""The `why` of the one expectation that lists them all."""


class Baseline:
    """A run's records, and a second try at those that did not pass."""

    def __init__(self, records: Iterable[Record], retries: Mapping[str, Result]) -> None:
        self._records = {record.id: record for record in records}
        self._index = IdIndex(self._records)
        self._seen = {name: [r.result, retries.get(name, r.result)] for name, r in self._records.items()}
        causes = causes_of(list(self._records.values()))
        self._titles = {name: cause.title for cause in causes for name in cause.ids}

    def matched(self, pattern: str) -> set[str]:
        return set(self._index.find(pattern))

    def named_by(self, expectation: Expectation) -> set[str]:
        return set().union(*map(self.matched, expectation.patterns))

    def bears_out(self, expectation: Expectation) -> bool:
        """Whether it is true of all the ids that it names."""
        ids = self.named_by(expectation)
        return self.satisfying(expectation, ids) == ids

    def satisfying(self, expectation: Expectation, ids: Iterable[str]) -> set[str]:
        """The ids of which the expectation is true: in both tries if it is strict, else in either."""
        enough = all if expectation.strict else any
        return {name for name in ids if enough(map(expectation.holds, self._seen[name]))}

    def shared_verdict(self, ids: Collection[str]) -> tuple[str, str | None] | None:
        """The status and reason, if these ids all went wrong in one way."""
        results = [result for name in ids for result in self._seen[name]]
        verdicts = set(map(_verdict, results))
        return verdicts.pop() if len(verdicts) == 1 and not any(results) else None

    def expectations(
        self, stated: Iterable[Expectation] = (), among: Collection[str] | None = None
    ) -> list[Expectation]:
        """For every result that is no pass, no known defect, and not yet among the `stated` ones.

        `among` limits them to some ids.
        """
        covering = defaultdict(list)
        for expectation in stated:
            for name in self.named_by(expectation):
                covering[name].append(expectation)
        groups: dict[tuple[str, str | None, bool], dict[str, Result]] = defaultdict(dict)
        for name, results in self._seen.items():
            if among is not None and name not in among:
                continue
            steady = len(set(map(_verdict, results))) == 1
            if self._records[name].known or results[0].disputed:
                continue
            for result in results:
                if not result and not any(expectation.holds(result) for expectation in covering[name]):
                    title = self._titles.get(name) if _verdict(result) == _verdict(results[0]) else None
                    groups[result.status, title, steady].setdefault(name, result)
        found = []
        for (status, title, steady), members in groups.items():
            absent = self._of_absent_operators(members) if status == "unsupported" and steady else set()
            if absent:
                found.append(Expectation(tuple(self.cover(absent)), status, why=ABSENT))
            # What has no cause, as a refusal has not, is listed by operator.
            parts = defaultdict(list)
            for pattern in self.cover(members.keys() - absent, absent):
                parts[title or pattern.partition("/")[0]].append(pattern)
            for patterns in parts.values():
                results = [members[name] for name in sorted(set().union(*map(self.matched, patterns)))]
                reasons = {_verdict(result)[1] for result in results}
                reason = reasons.pop() if len(reasons) == 1 else None
                why = _one_line(f"{'' if steady else 'Comes and goes. '}{title or _commonest(results)}")
                found.append(Expectation(tuple(patterns), status, reason, steady, why))
        return sorted(found, key=lambda expectation: expectation.patterns[0].casefold())

    def _of_absent_operators(self, ids: Iterable[str]) -> set[str]:
        """A lone operator is not counted, so that its expectation keeps the backend's own words."""
        absent = set(absent_operators(self._records.values()))
        found = {name for name in ids if self._records[name].op in absent}
        return found if len({self._records[name].op for name in found}) > 1 else set()

    def cover(self, ids: Collection[str], harmless: Collection[str] = ()) -> list[str]:
        """Patterns for these ids of the run, each as general as it can be. They may match `harmless` ones."""
        wanted, missing = {*ids, *harmless}, set(ids)
        refused: set[str] = set()
        patterns = []
        for name in sorted(ids):
            if name not in missing:
                continue
            gains = {}
            for pattern in _generalisations(name):
                if pattern in refused or not (found := self.matched(pattern)) <= wanted:
                    refused.add(pattern)
                elif not pattern.startswith("*") or len({i.partition("/")[0] for i in found}) > 1:
                    gains[pattern] = found & missing
            best = max(gains, key=lambda pattern: len(gains[pattern]))
            patterns.append(best)
            missing -= gains[best]
        return patterns


def _generalisations(name: str) -> list[str]:
    """Of two that cover the same ids, the earlier is chosen: it claims less about ids that were not run."""
    op, case, dtype, *pose = map(literal, name.split("/", 3))
    stems = (f"{op}/{case}/*", f"{op}/*/{dtype}", f"{op}/*", "*") if pose else ()
    posed = [f"{stem}/{pose[0]}" for stem in stems]
    within_case = [literal(name), f"{op}/{case}/{dtype}*", f"{op}/{case}/*"]
    return [*within_case, f"{op}/*/{dtype}*", f"{op}/*", *posed, f"*/{dtype}*"]


def _verdict(result: Result) -> tuple[str, str | None]:
    return result.status, None if result.reason in _GARBAGE else result.reason


def _commonest(results: Iterable[Result]) -> str:
    lines = Counter(shortened(headline(result)) or str(result) for result in results)
    return lines.most_common(1)[0][0]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
