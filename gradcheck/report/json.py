"""The JSON report, from which every other report can be made again."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct, structs

from gradcheck import __version__
from gradcheck.errors import InputError
from gradcheck.graph import read_text
from gradcheck.report.summary import does_not_run
from gradcheck.result import Condition, Mismatch, Reason, Result, SecondRun, Status
from gradcheck.suite import BackendInfo, Record, Run, Skipped, together
from gradcheck.suite.causes import Kind, Requirement, Trigger
from gradcheck.suite.causes.grouping import Cause, causes_of
from gradcheck.validation import choose, convert, located

ONE_MODE, SEVERAL_MODES = 1, 2
"""The values of `format`."""

_NUMBERS = ("expected", "allowed", "actual")
_TENSORS = ("expected_values", "allowed_values", "actual_values")
_LISTS = ("causes", "results", "skipped")
_Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_CHOICES = {"status": Status, "reason": Reason, "second_run": SecondRun, "condition": Condition}


class _Report(Struct):
    """A report of one mode. A key that is not declared here or below is ignored, as a newer release's is."""

    backend: BackendInfo
    results: list[dict[str, Any]]
    """Each holds the fields of a `Record` and of its `Result`, side by side."""
    skipped: tuple[Skipped, ...] = ()
    seed: int = 0
    suite: int = 1
    shard: tuple[int, int] | None = None
    unfinished: int = 0
    seconds: _Seconds = 0.0
    missing_shards: tuple[str, ...] = ()
    reduce_seconds: _Seconds = 0.0


class _SeveralModes(Struct):
    backend: dict[str, Any]
    modes: dict[str, dict[str, Any]]
    results: list[dict[str, Any]]
    skipped: list[dict[str, Any]] = []


class _Requirement(Struct):
    words: str
    value: str
    kind: str = ""
    subject: str = ""
    bound: int = 0
    minor: bool = False

    def requirement(self) -> Requirement:
        """One of a kind that this release does not know keeps its words, in which `{}` is its value."""
        if kind := Kind.__members__.get(self.kind.upper().replace("-", "_")):
            return Requirement(kind, self.subject, self.value, self.bound)
        return Requirement(Kind.MINOR_WORDS if self.minor else Kind.WORDS, self.words, self.value)


class _Trigger(Struct):
    operators: tuple[str, ...]
    conditions: list[_Requirement]
    reason: str
    emitted: bool = False
    untested: list[_Requirement] = []

    def trigger(self) -> Trigger:
        conditions = tuple(stored.requirement() for stored in self.conditions)
        untested = tuple(stored.requirement() for stored in self.untested)
        return Trigger(self.operators, conditions, self.reason, self.emitted, untested)


class _Entry(Struct):
    """The keys of a result that are stored otherwise than `Record` declares them."""

    expected: bool
    trigger: _Trigger | None = None


def are_modes_of_one_run(runs: Sequence[Run]) -> bool:
    """Whether one report can hold them."""
    settings = {(run.backend.name, run.backend.version, run.edition, run.seed, run.shard) for run in runs}
    return len(settings) == 1 and len({run.backend.mode for run in runs}) == len(runs)


def render(*runs: Run) -> str:
    """Strict JSON with one result to a line, so that two reports can be compared as text."""
    first = runs[0]
    head: dict[str, Any] = {
        "format": ONE_MODE,
        "backend": asdict(first.backend),
        "gradcheck": __version__,
        "suite": first.edition,
        "seed": first.seed,
        "shard": first.shard,
    }
    if len(runs) == 1:
        head |= _totals(first)
    else:
        del head["backend"]["mode"]
        head |= {"format": SEVERAL_MODES, "modes": {run.backend.mode: _totals(run) for run in runs}}
    lists: dict[str, list[dict[str, Any]]] = {key: [] for key in _LISTS}
    for run in runs:
        mode = {"mode": run.backend.mode} if len(runs) > 1 else {}
        lists["causes"] += [mode | _cause_entry(cause) for cause in causes_of(run.records)]
        lists["results"] += [mode | _entry(record) for record in run.records]
        lists["skipped"] += [mode | asdict(skipped) for skipped in run.skipped]
    parts = [f' "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, items in lists.items():
        lines = ",".join(f"\n  {json.dumps(item, allow_nan=False)}" for item in items)
        parts.append(f' "{key}": [{lines}\n ]')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def load_modes(path: Path | str) -> list[Run]:
    """Read a report: a run for each mode. Only the keys that the format requires have to be there."""
    text = read_text(Path(path))
    with located(f"{path} is not a gradcheck report"):
        try:
            document = json.loads(text, object_hook=_without_nulls)
        except ValueError as error:
            raise InputError(str(error)) from None
        parts = _by_mode(convert(document, dict[str, Any], "its top level"))
        return together([_run(convert(part, _Report)) for part in parts])


def load(path: Path | str) -> Run:
    """Read a report of one mode."""
    first, *others = load_modes(path)
    if others:
        raise InputError(f"{path} holds several modes, where one is needed")
    return first


def _totals(run: Run) -> dict[str, Any]:
    return {
        "unfinished": run.unfinished,
        "seconds": run.seconds,
        "does_not_run": sum(map(does_not_run, run.records)),
        **({"missing_shards": run.missing_shards} if run.missing_shards else {}),
        **({"reduce_seconds": run.reduce_seconds} if run.reduce_seconds else {}),
    }


def _cause_entry(cause: Cause) -> dict[str, Any]:
    head = {"kind": cause.kind, "title": cause.title, "ids": cause.ids}
    return head | {"example": cause.example.id, "expected": cause.expected}


def _entry(record: Record) -> dict[str, Any]:
    result = record.result
    optional = {
        "judged": result.judged,
        "unjudged": result.unjudged,
        "known": record.known,
        "note": record.note,
        "unjudged_tensors": result.unjudged_tensors,
        "node": result.node,
        "tensor": result.tensor,
        "in_output": result.in_output,
        "order": result.order > 1 and result.order,
        "blame": result.blame and asdict(result.blame),
        "second_run": result.second_run,
        "condition": result.condition,
        "nested": result.nested,
        "disputed": result.disputed,
        "refusal": result.refusal,
        "why": record.why,
        "stated_cause": record.stated_cause,
        "trigger": record.trigger and _trigger_entry(record.trigger),
        "rerun": record.rerun,
        "graph": record.graph,
        "mismatch": result.mismatch and _mismatch_entry(result.mismatch),
    }
    return {
        "id": record.id,
        "op": record.op,
        "dtype": record.dtype,
        "status": result.status,
        "reason": result.reason,
        "message": record.message,
        "expected": record.expected,
        **{key: value for key, value in optional.items() if value},
    }


def _trigger_entry(trigger: Trigger) -> dict[str, Any]:
    conditions = {
        key: list(map(_requirement_entry, getattr(trigger, key))) for key in ("conditions", "untested")
    }
    return asdict(trigger) | conditions


def _requirement_entry(requirement: Requirement) -> dict[str, Any]:
    kind = requirement.kind.name.lower().replace("_", "-")
    words = requirement.subject if requirement.kind in (Kind.WORDS, Kind.MINOR_WORDS) else str(requirement)
    return asdict(requirement) | {"kind": kind, "words": words, "minor": requirement.minor}


def _mismatch_entry(mismatch: Mismatch) -> dict[str, Any]:
    return {
        "name": mismatch.name,
        "index": [int(i) for i in mismatch.index],
        "shape": [int(size) for size in mismatch.shape],
        "pattern": mismatch.pattern,
        **{key: _number(getattr(mismatch, key)) for key in _NUMBERS},
        **{key: [_number(value) for value in getattr(mismatch, key)] for key in _TENSORS},
    }


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they are written as text."""
    return float(value) if math.isfinite(value) else str(float(value))


def _without_nulls(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}


def _by_mode(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Each mode's part of a report, as a report of one mode."""
    if "format" not in document:
        raise InputError("the key format is missing")
    version = convert(document["format"], int, "format")
    if version == ONE_MODE:
        return [document]
    if version != SEVERAL_MODES:
        raise InputError(
            f"it has format {version}, and this gradcheck reads formats {ONE_MODE} and {SEVERAL_MODES}"
        )
    report = convert(document, _SeveralModes)
    if not report.modes:
        raise InputError("modes is empty")
    parts: dict[str, dict[str, Any]] = {
        mode: document | totals | {"backend": report.backend | {"mode": mode}, "results": [], "skipped": []}
        for mode, totals in report.modes.items()
    }
    for key, entries in (("results", report.results), ("skipped", report.skipped)):
        for entry in entries:
            parts[choose(entry.get("mode"), parts, "mode")][key].append(entry)
    return list(parts.values())


def _run(report: _Report) -> Run:
    records = []
    for number, entry in enumerate(report.results, 1):
        with located(f"result {entry.get('id', number)!r}"):
            records.append(_record(entry))
    fields = structs.asdict(report)
    del fields["results"]
    return Run(records=tuple(records), edition=fields.pop("suite"), **fields)


def _record(entry: dict[str, Any]) -> Record:
    for key, choices in _CHOICES.items():
        if word := entry.pop(key, None):
            entry[key] = choose(word, get_args(choices), key)
    stored = convert(entry, _Entry)
    result = convert(entry, Result, strict=False)  # It reads "nan" and "inf" as numbers.
    trigger = stored.trigger.trigger() if stored.trigger else None
    record = convert(entry | {"result": result, "trigger": trigger, "seconds": 0}, Record)
    if not record.rerun:
        return record
    message = result.message.removesuffix(f"Rerun: {record.rerun}").removesuffix("\n")
    return replace(record, result=replace(result, message=message))
