"""What the scoreboard runs, and the results of one column."""

import os
import re
import shlex
import tomllib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gradcheck.backends import BUILTINS
from gradcheck.errors import InputError
from gradcheck.suite import Config, Record, Run
from gradcheck.suite.patterns import literal, matches

FAULTS = Path(__file__).with_name("faults.toml")
HEADINGS = {
    "native": "The engine's own gradients",
    "lowered": "gradcheck's gradient graphs, run on the engine",
}
TIMEOUT = 120
"""Seconds. The slowest case takes ten of CPU time, and a busy machine must not make it a hang."""


@dataclass(frozen=True)
class Column:
    backend: str
    mode: str
    max_opset: int | None = None
    """For engines that read a newer model without a word, as if it were of an opset that they know."""
    most: int | None = None
    """How many of each operator's cases to run, where a whole gradient graph is slow to compile."""
    exclude: tuple[str, ...] = ()
    """Cases that take the engine minutes to compile."""

    @property
    def label(self) -> str:
        return f"{self.backend}-{self.mode}" if len(BUILTINS[self.backend].modes) > 1 else self.backend

    @property
    def variable(self) -> str | None:
        """The environment variable that names the engine's interpreter, if it needs its own."""
        name = f"GRADCHECK_{self.backend.upper().replace('-', '_')}_PYTHON"
        return name if BUILTINS[self.backend].own_interpreter else None

    @property
    def python(self) -> str | None:
        if self.variable and not os.environ.get(self.variable):
            raise InputError(f"set {self.variable} to an interpreter that has {self.backend}")
        return self.variable and os.environ[self.variable]

    def config(self) -> Config:
        return Config(
            self.backend,
            self.mode,
            max_opset=self.max_opset,
            exclude=self.exclude,
            quick=True,
            timeout=TIMEOUT,
            python=self.python,
        )

    def rerun(self, name: str) -> str:
        mode = f" --mode {self.mode}" if self.mode != BUILTINS[self.backend].modes[0] else ""
        python = f" --python ${self.variable}" if self.variable else ""
        return f"gradcheck run --backend {self.backend}{mode}{python} --include {shlex.quote(literal(name))}"


COLUMNS = (
    Column("onnx-ad", "native", 27),
    Column("tinygrad", "native", 24, exclude=("Training/cnn-*", "Training/transformer-*")),
    Column("tvm", "native", 24),
    Column("ort-training", "native"),
    Column("mxnet", "native", 24),
    Column("singa", "native", 24),
    Column("onnxruntime", "lowered"),
    Column("reference", "lowered"),
    Column("openvino", "lowered", 24),
    Column("tract", "lowered", 24),
    Column("opencv", "lowered", 24),
    Column("tinygrad", "lowered", 24, most=3),
    Column("tvm", "lowered", 24, most=3),
)


def failed(record: Record) -> bool:
    return record.result.status in ("fail", "error")


@dataclass(frozen=True)
class Fault:
    """One cause of failures, as a line of docs/faults.md."""

    what: str
    cases: tuple[str, ...] = ("*",)
    message: str = ""
    """A regular expression that the failure's message must contain."""
    also: str = ""
    """What was done besides the cross-check: `source` or `direct`."""

    def explains(self, record: Record) -> bool:
        stem = "/".join(record.id.split("/")[:2])
        found = re.search(self.message, f"{record.result.reason}: {record.result.message}", re.DOTALL)
        return bool(found) and any(matches(pattern, stem) for pattern in self.cases)


def listed_faults(backend: str) -> list[Fault]:
    """A backend's table serves both its modes."""
    tables = tomllib.loads(FAULTS.read_text(encoding="utf-8")).get(backend, [])
    return [Fault(**table | {"cases": tuple(table.get("cases", "*").split())}) for table in tables]


@dataclass(frozen=True)
class Score:
    column: Column
    run: Run
    checks: dict[str, str]
    """The outcome of the cross-check, by id."""

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(record.result.status for record in self.run.records)

    @cached_property
    def faults(self) -> dict[Fault | None, list[Record]]:
        """The failures by the first listed fault that explains them, or by the known defect that does."""
        listed = listed_faults(self.column.backend)
        found: dict[Fault | None, list[Record]] = {fault: [] for fault in listed}
        for record in filter(failed, self.run.records):
            if record.known:
                fault = Fault(record.note[:1].upper() + record.note[1:])
            else:
                fault = next((fault for fault in listed if fault.explains(record)), None)
            found.setdefault(fault, []).append(record)
        return {fault: records for fault, records in found.items() if records}

    @property
    def unexamined(self) -> list[Record]:
        return self.faults.get(None, [])
