"""The JSON report, from which every other report can be made again."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from gradcheck import __version__
from gradcheck.catalog.reading import choose, expect, located, read_text
from gradcheck.errors import InputError
from gradcheck.report.summary import does_not_run
from gradcheck.result import Blame, Mismatch, Reason, Result, SecondRun, Status
from gradcheck.result import Condition as Asking
from gradcheck.suite import BackendInfo, Record, Run, Skipped
from gradcheck.suite.causes.conditions import Condition, Kind, Trigger
from gradcheck.suite.causes.grouping import Cause, causes_of
from gradcheck.suite.records import together

ONE_MODE, SEVERAL_MODES = 1, 2
"""The values of `format`."""

_NUMBERS = ("expected", "allowed", "actual")
_TENSORS = ("expected_values", "allowed_values", "actual_values")
_LISTS = ("causes", "results", "skipped")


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
            return together(
                [_run(part) for part in _by_mode(expect(json.loads(text), dict, "its top level"))]
            )
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"the key {error} is missing") from None
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise InputError(str(error)) from None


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


def _by_mode(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Each mode's part of a report, as a report of one mode."""
    version = expect(document["format"], int, "format")
    if version == ONE_MODE:
        return [document]
    if version != SEVERAL_MODES:
        raise InputError(
            f"it has format {version}, and this gradcheck reads formats {ONE_MODE} and {SEVERAL_MODES}"
        )
    backend = expect(document["backend"], dict, "backend")
    parts: dict[str, dict[str, Any]] = {}
    for mode, totals in expect(document["modes"], dict, "modes").items():
        own = {"backend": backend | {"mode": mode}, "results": [], "skipped": []}
        parts[mode] = document | expect(totals, dict, f"modes.{mode}") | own
    if not parts:
        raise InputError("modes is empty")
    for key, items in (("results", document["results"]), ("skipped", document.get("skipped", []))):
        for item in expect(items, list, key):
            parts[choose(expect(item, dict, f"an item of {key}")["mode"], list(parts), "mode")][key].append(
                item
            )
    return list(parts.values())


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
        key: list(map(_condition_entry, getattr(trigger, key))) for key in ("conditions", "untested")
    }
    return asdict(trigger) | conditions


def _condition_entry(condition: Condition) -> dict[str, Any]:
    kind = condition.kind.name.lower().replace("_", "-")
    words = condition.subject if condition.kind in (Kind.WORDS, Kind.MINOR_WORDS) else str(condition)
    return asdict(condition) | {"kind": kind, "words": words, "minor": condition.minor}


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


def _run(document: dict[str, Any]) -> Run:
    backend = expect(document["backend"], dict, "backend")
    shard = document.get("shard")
    return Run(
        backend=BackendInfo(*(expect(backend[key], str, key) for key in ("name", "version", "mode"))),
        records=tuple(map(_record, expect(document["results"], list, "results"))),
        skipped=tuple(
            Skipped(expect(item["id"], str, "id"), expect(item["why"], str, "why"))
            for item in document.get("skipped", [])
        ),
        seed=expect(document.get("seed", 0), int, "seed"),
        edition=expect(document.get("suite", 1), int, "suite"),
        shard=(int(shard[0]), int(shard[-1])) if shard else None,
        unfinished=expect(document.get("unfinished", 0), int, "unfinished"),
        seconds=_seconds(document.get("seconds", 0)),
        missing_shards=tuple(expect(item, str, "a shard") for item in document.get("missing_shards", ())),
        reduce_seconds=_seconds(document.get("reduce_seconds", 0)),
    )


def _seconds(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InputError(f"seconds must be a number from 0 up, not {value!r}")
    return float(value)


def _record(item: object) -> Record:
    entry = expect(item, dict, "a result")

    def text(key: str) -> str:
        return expect(entry.get(key) or "", str, key)

    status: Any = choose(entry["status"], get_args(Status), "status")
    reason: Any = choose(entry["reason"], get_args(Reason), "reason") if entry.get("reason") else None
    second: Any = text("second_run") and choose(text("second_run"), get_args(SecondRun), "second_run")
    condition: Any = text("condition") and choose(text("condition"), get_args(Asking), "condition")
    message, rerun = text("message"), text("rerun")
    result = Result(
        status,
        reason,
        message.removesuffix(f"Rerun: {rerun}").removesuffix("\n") if rerun else message,
        _mismatch(expect(entry["mismatch"], dict, "mismatch")) if entry.get("mismatch") else None,
        judged=expect(entry.get("judged", 0), int, "judged"),
        unjudged=expect(entry.get("unjudged", 0), int, "unjudged"),
        node=text("node") or None,
        unjudged_tensors=tuple(expect(name, str, "a tensor") for name in entry.get("unjudged_tensors", ())),
        tensor=text("tensor") or None,
        in_output=bool(entry.get("in_output")),
        order=expect(entry.get("order", 1), int, "order"),
        blame=_blame(expect(entry["blame"], dict, "blame")) if entry.get("blame") else None,
        second_run=second or None,
        condition=condition or None,
        nested=bool(entry.get("nested")),
        disputed=bool(entry.get("disputed")),
        refusal=text("refusal"),
    )
    return Record(
        id=expect(entry["id"], str, "id"),
        op=expect(entry["op"], str, "op"),
        dtype=expect(entry["dtype"], str, "dtype"),
        result=result,
        expected=expect(entry["expected"], bool, "expected"),
        known=bool(entry.get("known")),
        note=text("note"),
        graph=text("graph"),
        rerun=rerun,
        why=text("why"),
        trigger=_trigger(expect(entry["trigger"], dict, "trigger")) if entry.get("trigger") else None,
        stated_cause=text("stated_cause"),
    )


def _trigger(entry: dict[str, Any]) -> Trigger:
    return Trigger(
        tuple(expect(name, str, "an operator") for name in expect(entry["operators"], list, "operators")),
        tuple(map(_condition, expect(entry["conditions"], list, "conditions"))),
        expect(entry["reason"], str, "reason"),
        bool(entry.get("emitted")),
        tuple(map(_condition, expect(entry.get("untested", []), list, "untested"))),
    )


def _condition(item: object) -> Condition:
    """One of a kind that this release does not know keeps its words, in which `{}` stands for its value."""
    entry = expect(item, dict, "a condition")
    words, value = (expect(entry[key], str, key) for key in ("words", "value"))
    kind = Kind.__members__.get(str(entry.get("kind")).upper().replace("-", "_"))
    if kind is None:
        return Condition(Kind.MINOR_WORDS if entry.get("minor") else Kind.WORDS, words, value)
    return Condition(
        kind, expect(entry["subject"], str, "subject"), value, expect(entry["bound"], int, "bound")
    )


def _blame(entry: dict[str, Any]) -> Blame:
    operator, output = (expect(entry[key], str, key) for key in ("operator", "output"))
    return Blame(operator, output, bool(entry.get("emitted")))


def _mismatch(entry: dict[str, Any]) -> Mismatch:
    numbers: dict[str, Any] = {key: float(entry[key]) for key in _NUMBERS}
    numbers |= {key: tuple(map(float, entry.get(key, ()))) for key in _TENSORS}
    return Mismatch(
        name=expect(entry["name"], str, "name"),
        index=tuple(map(int, entry["index"])),
        shape=tuple(map(int, entry.get("shape", ()))),
        pattern=expect(entry["pattern"], str, "pattern") if entry.get("pattern") else None,
        **numbers,
    )
