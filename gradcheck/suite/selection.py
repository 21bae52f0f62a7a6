"""From a config to the ids that it selects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import onnx
from packaging.version import Version

from gradcheck.catalog import (
    FLOAT_TYPES,
    Case,
    Entry,
    bundled_cases,
    case_id,
    derived_cases,
    installed_opset,
    read_cases,
    sized_cases,
)
from gradcheck.catalog.case import BEYOND, DERIVED, POSE_KINDS, SIZED, pose_kind
from gradcheck.catalog.reader import bundled_operators
from gradcheck.catalog.schemas import standard_operators
from gradcheck.catalog.training import training_cases
from gradcheck.errors import InputError
from gradcheck.suite.config import DEFAULT_DTYPES, Config
from gradcheck.suite.patterns import IdIndex, matches
from gradcheck.suite.records import Skipped
from gradcheck.validation import choose

LOWERED_OPSET = 18
"""The rules are written for this opset and later, so an older case's gradient graph is at this one."""

BEYOND_SPEC = f"ONNX does not ask an engine for this gradient, so only the pose {BEYOND} does"
NOT_LOWERED = f"the pose {BEYOND} is for native and forward mode"

_KINDS_OF_CASE = (bundled_cases, sized_cases, derived_cases)


@dataclass(frozen=True)
class Task:
    """Poses of one case at one dtype. They run together, because they share the oracle's work."""

    entry: Entry
    dtype: str
    poses: tuple[str, ...]

    @property
    def ids(self) -> list[str]:
        return [case_id(self.entry, self.dtype, pose) for pose in self.poses]


def bundled_entries() -> list[Entry]:
    """Everything that a default run draws on. Another kind of case joins the suite here."""
    return [*(case for kind in _KINDS_OF_CASE for case in kind()), *training_cases()]


class Selection:
    """The cases that a config draws on. Its names and patterns are checked against all of them.

    If it names its operators, the others' cases are read only where such a check needs them.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._named = _named_operators(config)
        self.entries, self._left_out = _load(config, self._named)
        self.index = IdIndex(_all_ids(self.entries))
        self._ops = {self._operator(word) for word in config.ops}
        self._check_patterns()
        self._included = self._matching(config.include) if config.include else None
        self._excluded = self._matching(config.exclude)
        spelled = {part for pattern in config.include for part in pattern.split("/")}
        chosen = config.dtypes or (*DEFAULT_DTYPES, *spelled)
        self._dtypes = [dtype for dtype in FLOAT_TYPES if dtype in chosen]
        if not any(self._tasks(entry, self._dtypes, _all_poses(entry)) for entry in self.entries):
            raise InputError(f"no case is selected by {self._filters()}")

    @property
    def imports(self) -> list[str]:
        return list(dict.fromkeys(module for entry in self.entries for module in entry.imports))

    @property
    def _whole_index(self) -> IdIndex:
        return _index_of("bundled") if self._named else self.index

    def knows(self, pattern: str) -> bool:
        """Whether the pattern matches any id. A config file serves every source, so it may name any's."""
        if self.index.find(pattern) or self._whole_index.find(pattern):
            return True
        other = "onnx" if "/onnx-" in pattern else "bundled"
        return self.config.path is not None and bool(_index_of(other).find(pattern))

    def plan(self, mode: str, offered: Sequence[str] | None = None) -> tuple[list[Task], list[Skipped]]:
        """What to run in this mode and shard, and what is selected but cannot be run.

        Unless the config names dtypes, only those are run that the backend has `offered`.
        """
        dtypes = self._dtypes
        if offered and not self.config.dtypes:
            dtypes = [dtype for dtype in dtypes if dtype in offered] or list(offered)

        def skipping(entry: Entry, poses: Sequence[str], why: str) -> list[Skipped]:
            return [Skipped(name, why) for task in self._tasks(entry, dtypes, poses) for name in task.ids]

        tasks: list[Task] = []
        skipped, is_native = list(filter(self._selects, self._left_out)), mode != "lowered"
        for entry in filter(self._is_chosen, self.entries):
            poses, beyond = entry.poses(is_native), _beyond_poses(entry) if is_native else ()
            if why := self._obstacle(entry, mode):
                skipped += skipping(entry, (*entry.poses(), *beyond), why)
                continue
            tasks += self._tasks(entry, dtypes, (*poses, *beyond))
            if not poses:
                skipped += skipping(entry, entry.poses(), BEYOND_SPEC)
        if not (tasks or skipped or is_native):
            for entry in self.entries:
                skipped += skipping(entry, _beyond_poses(entry), NOT_LOWERED)
        index, count = self.config.shard or (1, 1)
        return _shard(tasks, index, count), skipped[index - 1 :: count]

    def _is_chosen(self, entry: Entry) -> bool:
        return not self._ops or entry.op in self._ops

    def _tasks(self, entry: Entry, dtypes: Sequence[str], poses: Sequence[str]) -> list[Task]:
        if not self._is_chosen(entry):
            return []
        if self.config.quick and isinstance(entry, Case) and entry.tags & {SIZED, DERIVED}:
            return []
        tasks, kinds = [], self.config.poses or POSE_KINDS
        poses = [pose for pose in poses if pose_kind(pose) in kinds]
        for dtype in dtypes:
            wanted = tuple(pose for pose in poses if self._wants(case_id(entry, dtype, pose)))
            if wanted and dtype in entry.dtypes:
                tasks.append(Task(entry, dtype, wanted))
        return [_quickest(tasks)] if self.config.quick and tasks else tasks

    def _wants(self, name: str) -> bool:
        return (self._included is None or name in self._included) and name not in self._excluded

    def _obstacle(self, entry: Entry, mode: str) -> str | None:
        limit = self.config.max_opset
        if entry.opset > installed_opset():
            return f"needs an opset above {installed_opset()}, the newest in the installed onnx"
        if isinstance(entry, Case) and entry.min_onnx and Version(onnx.__version__) < Version(entry.min_onnx):
            return f"needs onnx {entry.min_onnx} or later"
        if limit is not None and entry.opset > limit:
            return f"needs an opset above max_opset = {limit}"
        if limit is not None and mode == "lowered" and limit < LOWERED_OPSET:
            return f"lowered gradient graphs need opset {LOWERED_OPSET}, above max_opset = {limit}"
        if mode == "forward" and not isinstance(entry, Case):
            return "a training step needs reverse mode"
        return None

    def _selects(self, left_out: Skipped) -> bool:
        """Whether the config would choose this case in some dtype, if it had ids."""
        if self._ops and left_out.id.partition("/")[0] not in self._ops:
            return False
        include, exclude = self.config.include or ("*",), self.config.exclude
        return any(
            any(matches(p, name) for p in include) and not any(matches(p, name) for p in exclude)
            for name in (f"{left_out.id}/{dtype}" for dtype in self._dtypes)
        )

    def _operator(self, word: str) -> str:
        present = sorted({entry.op for entry in self.entries})
        op = choose(word, [*present, *standard_operators()] if len(present) > 16 else present, "operator")
        if op not in present:
            reasons = sorted({item.why for item in self._left_out if item.id.startswith(f"{op}/")})
            raise InputError(f"there are no cases for {op}" + "".join(f"; {why}" for why in reasons))
        return op

    def _matching(self, patterns: Iterable[str]) -> set[str]:
        return {name for pattern in patterns for name in self.index.find(pattern)}

    def _check_patterns(self) -> None:
        config = self.config
        stated = [("include", config.include), ("exclude", config.exclude)]
        stated += [("[[expect]]", expectation.patterns) for expectation in config.expect]
        for key, pattern in ((key, pattern) for key, patterns in stated for pattern in patterns):
            if not self.knows(pattern):
                where = f"{config.path}: " if config.path and key == "[[expect]]" else ""
                raise InputError(
                    f"{where}the {key} pattern {pattern!r} matches no case.{self._whole_index.hint(pattern)}"
                )

    def _filters(self) -> str:
        config = self.config
        filters = {
            "op": config.ops,
            "include": config.include,
            "exclude": config.exclude,
            "dtype": self._dtypes,
            "pose": config.poses,
        }
        words = [f"{key} {', '.join(values)}" for key, values in filters.items() if values]
        return " with ".join(words + ["quick, which leaves out the sized and derived cases"] * config.quick)


def _beyond_poses(entry: Entry) -> tuple[str, ...]:
    return entry.beyond_poses() if isinstance(entry, Case) else ()


def _all_poses(entry: Entry) -> tuple[str, ...]:
    """Those of any mode."""
    return (*entry.poses(), *_beyond_poses(entry))


def _quickest(tasks: Sequence[Task]) -> Task:
    """One id of a case. A new pose never displaces the id that a pinned config relies on."""
    task = min(tasks, key=lambda task: pose_kind(task.poses[0]) == BEYOND)
    return Task(task.entry, task.dtype, (min(task.poses, key=task.entry.edition),))


def _shard(tasks: list[Task], index: int, count: int) -> list[Task]:
    """Whole cases are dealt in turn, so that no shard is left with only a dtype that the backend lacks."""
    cases = [list(group) for _, group in groupby(tasks, lambda task: (task.entry.op, task.entry.name))]
    hands = cases if len(cases) >= count else [[task] for task in tasks]
    return [task for hand in hands[index - 1 :: count] for task in hand]


def _named_operators(config: Config) -> list[str]:
    """The bundled operators to which `ops` or `include` limits a run. Empty if it may need others."""
    if config.cases or config.source == "onnx":
        return []
    words = {word.lower() for word in config.ops or [pattern.partition("/")[0] for pattern in config.include]}
    named = [op for op in bundled_operators() if op.lower() in words]
    return named if {op.lower() for op in named} == words else []


def _load(config: Config, operators: Sequence[str] = ()) -> tuple[list[Entry], list[Skipped]]:
    entries: list[Entry] = []
    left_out = []
    if config.source == "onnx":
        from gradcheck.catalog.node_tests import node_test_cases

        cases, reasons = node_test_cases()
        entries += cases
        left_out = [Skipped(name, why) for name, why in reasons.items()]
    elif operators:
        entries += [case for op in operators for kind in _KINDS_OF_CASE for case in kind(op)]
    elif config.source or not config.cases:
        entries += bundled_entries()
    if config.cases:
        own = read_cases(config.cases)
        replaced = {(case.op, case.name) for case in own}
        entries = [*(entry for entry in entries if (entry.op, entry.name) not in replaced), *own]
    return sorted(entries, key=lambda entry: entry.op.casefold()), left_out


@cache
def _index_of(source: str) -> IdIndex:
    return IdIndex(_all_ids(_load(Config(source=source))[0]))


def _all_ids(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        poses = _all_poses(entry)
        yield from (case_id(entry, dtype, pose) for dtype in entry.dtypes for pose in poses)
