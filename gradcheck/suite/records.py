"""The outcome of a run as plain data. All but the ids' times survives a trip through the JSON report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from gradcheck.backends import UNKNOWN_VERSION, Engine
from gradcheck.result import Result
from gradcheck.suite.causes.requirements import Trigger


@dataclass(frozen=True)
class Record:
    """The verdict on one id, and whether it was the expected one."""

    id: str
    op: str
    dtype: str
    result: Result
    expected: bool = True
    known: bool = False
    """Whether it is one of the backend's confirmed defects that ship with gradcheck."""
    note: str = ""
    """Why a result that is no pass was expected, or what was expected in its place."""
    graph: str = ""
    """The forward model as ONNX text, for `fail`, `error` and `inconclusive`."""
    rerun: str = ""
    """The command that runs just this id, unless it passed as expected."""
    why: str = ""
    """What the case is there to catch, for `fail`, `error` and `inconclusive`."""
    trigger: Trigger | None = None
    """Of a failure that has been reduced."""
    stated_cause: str = ""
    """The `why` of the expectation or the known defect that a failure meets."""
    seconds: float = field(default=0.0, compare=False)

    @property
    def message(self) -> str:
        """The result's message, and then how to rerun it."""
        return "\n".join(filter(None, (self.result.message, self.rerun and f"Rerun: {self.rerun}")))


@dataclass(frozen=True)
class Skipped:
    """Something selected that cannot be run, which counts neither for nor against the backend."""

    id: str
    why: str


@dataclass(frozen=True)
class BackendInfo:
    name: str
    version: str
    mode: str

    @classmethod
    def of(cls, engine: Engine) -> "BackendInfo":
        return cls(engine.name, engine.version, engine.mode)

    @property
    def title(self) -> str:
        return self.name if self.version == UNKNOWN_VERSION else f"{self.name} {self.version}"

    @property
    def whose_gradients(self) -> str:
        """A sentence for every summary, because the modes answer different questions."""
        if self.mode == "forward":
            return f"Tested the Jacobian-vector products that {self.title} computes itself (forward mode)."
        if self.mode == "native":
            return f"Tested the gradients that {self.title} computes itself (native mode)."
        return f"Tested gradcheck's gradient graphs, run on {self.title} (lowered mode)."


@dataclass(frozen=True)
class Run:
    """The results of one mode."""

    backend: BackendInfo
    records: tuple[Record, ...]
    skipped: tuple[Skipped, ...] = ()
    seed: int = 0
    edition: int = 1
    """Of the catalogue that was run."""
    shard: tuple[int, int] | None = None
    unfinished: int = 0
    """How many selected ids have no record because the run was interrupted."""
    seconds: float = 0.0
    missing_shards: tuple[str, ...] = ()
    """For a run merged from shards: those, as `I/N`, that were not among them."""
    reduce_seconds: float = 0.0
    """The time, beyond `seconds`, that went into reducing failures."""
    passed_in_another_mode: bool = False
    """Whether it ran together with a mode in which something passed."""

    @property
    def has_pass(self) -> bool:
        return any(record.result for record in self.records)

    @property
    def unexpected(self) -> tuple[Record, ...]:
        return tuple(record for record in self.records if not record.expected)

    @property
    def ok(self) -> bool:
        """Whether it finished, everything was as expected, and something passed."""
        finished = not self.unfinished and not self.missing_shards
        return finished and not self.unexpected and (self.has_pass or self.passed_in_another_mode)


def together(runs: Sequence[Run]) -> list[Run]:
    """The modes of one command. A selection may leave one of them nothing to pass, which fails nothing."""
    return [
        replace(run, passed_in_another_mode=any(other.has_pass for other in runs if other is not run))
        for run in runs
    ]


def absent_operators(records: Iterable[Record]) -> list[str]:
    """Those of which every id is `unsupported`, in alphabetical order."""
    statuses = defaultdict(set)
    for record in records:
        statuses[record.op].add(record.result.status)
    return sorted((op for op in statuses if statuses[op] == {"unsupported"}), key=str.casefold)
