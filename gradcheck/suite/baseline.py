"""Today's results as the fewest expectations that say exactly what they are."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gradcheck.result import Result
from gradcheck.suite.config import Expectation
from gradcheck.suite.patterns import IdIndex, literal
from gradcheck.suite.records import Record

MAX_WHY = 100
"""Characters of a message that go into `why`, so that it fits a line."""

_GARBAGE = ("wrong-value", "nan")
"""Uninitialised memory reads as either, by turns, so an expectation pins neither."""


class Baseline:
    """A run's records, and a second try at those that did not pass."""

    def __init__(self, records: Iterable[Record], retries: Mapping[str, Result]) -> None:
        self._records = {record.id: record for record in records}
        self._index = IdIndex(self._records)
        self._seen = {name: [r.result, retries.get(name, r.result)] for name, r in self._records.items()}

    def matched(self, pattern: str) -> set[str]:
        return set(self._index.find(pattern))

    def satisfying(self, expectation: Expectation, ids: Iterable[str]) -> set[str]:
        """The ids of which the expectation is true: in both tries if it is strict, else in either."""
        enough = all if expectation.strict else any
        return {name for name in ids if enough(map(expectation.holds, self._seen[name]))}

    def shared_verdict(self, ids: Collection[str]) -> tuple[str, str | None] | None:
        """The status and reason, if these ids all went wrong in one way."""
        results = [result for name in ids for result in self._seen[name]]
        verdicts = set(map(_verdict, results))
        return verdicts.pop() if len(verdicts) == 1 and not any(results) else None

    def expectations(self, stated: Iterable[Expectation] = ()) -> list[Expectation]:
        """For every result that is no pass, no known defect, and not yet among the `stated` ones."""
        covering = defaultdict(list)
        for expectation in stated:
            for name in set().union(*map(self.matched, expectation.patterns)):
                covering[name].append(expectation)
        groups: dict[tuple[str, str | None, bool], dict[str, Result]] = defaultdict(dict)
        for name, results in self._seen.items():
            steady = len(set(map(_verdict, results))) == 1
            for result in () if self._records[name].known else results:
                if not result and not any(expectation.holds(result) for expectation in covering[name]):
                    groups[*_verdict(result), steady].setdefault(name, result)
        found = []
        for (status, reason, steady), members in groups.items():
            by_op = defaultdict(list)
            for pattern in self.cover(members):
                by_op[pattern.partition("/")[0]].append(pattern)
            for patterns in by_op.values():
                example = members[min(self.matched(patterns[0]))]
                found.append(Expectation(tuple(patterns), status, reason, steady, _why(example, steady)))
        return sorted(found, key=lambda expectation: expectation.patterns[0].casefold())

    def cover(self, ids: Collection[str]) -> list[str]:
        """Patterns that match these ids of the run and no others, each as general as it can be."""
        wanted, missing = set(ids), set(ids)
        refused: set[str] = set()
        patterns = []
        for name in sorted(wanted):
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


def _why(result: Result, steady: bool) -> str:
    text = "".join(c if c.isprintable() else " " for c in result.message.strip().partition("\n")[0])
    text = " ".join(f"{'' if steady else 'Comes and goes. '}{text or result}".split())
    short = textwrap.shorten(text, MAX_WHY, placeholder=" ...", break_on_hyphens=False)
    return short if len(short) > MAX_WHY // 2 or short == text else f"{text[: MAX_WHY - 4]} ..."
