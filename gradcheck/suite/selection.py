"""From a config to the ids that it selects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import onnx
from packaging.version import Version

from gradcheck.catalog import (
    BEYOND,
    DERIVED,
    FLOAT_TYPES,
    POSE_KINDS,
    SIZED,
    AnyCase,
    Case,
    bundled_cases,
    bundled_operators,
    case_id,
    derived_cases,
    installed_opset,
    pose_kind,
    read_cases,
    sized_cases,
    standard_operators,
    training_cases,
)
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

    case: AnyCase
    dtype: str
    poses: tuple[str, ...]

    @property
    def ids(self) -> list[str]:
        return [case_id(self.case, self.dtype, pose) for pose in self.poses]


def all_bundled_cases() -> list[AnyCase]:
    """Everything that a default run draws on. Another kind of case joins the suite here."""
    return [*(case for kind in _KINDS_OF_CASE for case in kind()), *training_cases()]


class Selection:
    """The cases that a config draws on. Its names and patterns are checked against all of them.

    If it names its operators, the others' cases are read only where such a check needs them.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._named = _named_operators(config)
        self.cases, self._left_out = _load(config, self._named)
        self.index = IdIndex(_all_ids(self.cases))
        self._ops = {self._operator(word) for word in config.ops}
        self._check_patterns()
        self._included = self._matching(config.include) if config.include else None
        self._excluded = self._matching(config.exclude)
        spelled = {part for pattern in config.include for part in pattern.split("/")}
        chosen = config.dtypes or (*DEFAULT_DTYPES, *spelled)
        self._dtypes = [dtype for dtype in FLOAT_TYPES if dtype in chosen]
        if not any(self._tasks(case, self._dtypes, _all_poses(case)) for case in self.cases):
            raise InputError(f"no case is selected by {self._filters()}")

    @property
    def imports(self) -> list[str]:
        return list(dict.fromkeys(module for case in self.cases for module in case.imports))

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

        def skipping(case: AnyCase, poses: Sequence[str], why: str) -> list[Skipped]:
            return [Skipped(name, why) for task in self._tasks(case, dtypes, poses) for name in task.ids]

        tasks: list[Task] = []
        skipped, is_native = list(filter(self._selects, self._left_out)), mode != "lowered"
        for case in filter(self._is_chosen, self.cases):
            poses, beyond = case.poses(is_native), _beyond_poses(case) if is_native else ()
            if why := self._obstacle(case, mode):
                skipped += skipping(case, (*case.poses(), *beyond), why)
                continue
            tasks += self._tasks(case, dtypes, (*poses, *beyond))
            if not poses:
                skipped += skipping(case, case.poses(), BEYOND_SPEC)
        if not (tasks or skipped or is_native):
            for case in self.cases:
                skipped += skipping(case, _beyond_poses(case), NOT_LOWERED)
        index, count = self.config.shard or (1, 1)
        return _shard(tasks, index, count), skipped[index - 1 :: count]

    def _is_chosen(self, case: AnyCase) -> bool:
        return not self._ops or case.op in self._ops

    def _tasks(self, case: AnyCase, dtypes: Sequence[str], poses: Sequence[str]) -> list[Task]:
        if not self._is_chosen(case):
            return []
        if self.config.quick and isinstance(case, Case) and case.tags & {SIZED, DERIVED}:
            return []
        tasks, kinds = [], self.config.poses or POSE_KINDS
        poses = [pose for pose in poses if pose_kind(pose) in kinds]
        for dtype in dtypes:
            wanted = tuple(pose for pose in poses if self._wants(case_id(case, dtype, pose)))
            if wanted and dtype in case.dtypes:
                tasks.append(Task(case, dtype, wanted))
        return [_quickest(tasks)] if self.config.quick and tasks else tasks

    def _wants(self, name: str) -> bool:
        return (self._included is None or name in self._included) and name not in self._excluded

    def _obstacle(self, case: AnyCase, mode: str) -> str | None:
        limit = self.config.max_opset
        if case.opset > installed_opset():
            return f"needs an opset above {installed_opset()}, the newest in the installed onnx"
        if isinstance(case, Case) and case.min_onnx and Version(onnx.__version__) < Version(case.min_onnx):
            return f"needs onnx {case.min_onnx} or later"
        if limit is not None and case.opset > limit:
            return f"needs an opset above max_opset = {limit}"
        if limit is not None and mode == "lowered" and limit < LOWERED_OPSET:
            return f"lowered gradient graphs need opset {LOWERED_OPSET}, above max_opset = {limit}"
        if mode == "forward" and not isinstance(case, Case):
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
        present = sorted({case.op for case in self.cases})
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
        if config.quick:
            words.append("quick, which leaves out the sized and derived cases")
        return " with ".join(words)


def _beyond_poses(case: AnyCase) -> tuple[str, ...]:
    return case.beyond_poses() if isinstance(case, Case) else ()


def _all_poses(case: AnyCase) -> tuple[str, ...]:
    """Those of any mode."""
    return (*case.poses(), *_beyond_poses(case))


def _quickest(tasks: Sequence[Task]) -> Task:
    """One id of a case. A new pose never displaces the id that a pinned config relies on."""
    task = min(tasks, key=lambda task: pose_kind(task.poses[0]) == BEYOND)
    return Task(task.case, task.dtype, (min(task.poses, key=task.case.edition),))


def _shard(tasks: list[Task], index: int, count: int) -> list[Task]:
    """Whole cases are dealt in turn, so that no shard is left with only a dtype that the backend lacks."""
    cases = [list(group) for _, group in groupby(tasks, lambda task: (task.case.op, task.case.name))]
    hands = cases if len(cases) >= count else [[task] for task in tasks]
    return [task for hand in hands[index - 1 :: count] for task in hand]


def _named_operators(config: Config) -> list[str]:
    """The bundled operators to which `ops` or `include` limits a run. Empty if it may need others."""
    if config.cases or config.source == "onnx":
        return []
    words = {word.lower() for word in config.ops or [pattern.partition("/")[0] for pattern in config.include]}
    named = [op for op in bundled_operators() if op.lower() in words]
    return named if {op.lower() for op in named} == words else []


def _load(config: Config, operators: Sequence[str] = ()) -> tuple[list[AnyCase], list[Skipped]]:
    cases: list[AnyCase] = []
    left_out = []
    if config.source == "onnx":
        from gradcheck.catalog.node_tests import node_test_cases

        node_tests, reasons = node_test_cases()
        cases += node_tests
        left_out = [Skipped(name, why) for name, why in reasons.items()]
    elif operators:
        cases += [case for op in operators for kind in _KINDS_OF_CASE for case in kind(op)]
    elif config.source or not config.cases:
        cases += all_bundled_cases()
    if config.cases:
        own = read_cases(config.cases)
        replaced = {(case.op, case.name) for case in own}
        cases = [*(case for case in cases if (case.op, case.name) not in replaced), *own]
    return sorted(cases, key=lambda case: case.op.casefold()), left_out


@cache
def _index_of(source: str) -> IdIndex:
    return IdIndex(_all_ids(_load(Config(source=source))[0]))


def _all_ids(cases: Sequence[AnyCase]) -> Iterator[str]:
    for case in cases:
        poses = _all_poses(case)
        yield from (case_id(case, dtype, pose) for dtype in case.dtypes for pose in poses)
