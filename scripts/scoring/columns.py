"""What the scoreboard runs, and the results of one column."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from gradcheck.backends import BUILTINS
from gradcheck.errors import InputError
from gradcheck.report.summary import does_not_run
from gradcheck.suite import Config, Record, Run
from gradcheck.suite.causes.symptoms import kind_of
from scoring.faults import Fault, is_fault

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
        return (
            f"{self.backend}-{self.mode}"
            if {"native", "lowered"} <= set(BUILTINS[self.backend].modes)
            else self.backend
        )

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

    @property
    def flags(self) -> str:
        mode = f" --mode {self.mode}" if self.mode != BUILTINS[self.backend].modes[0] else ""
        python = f" --python ${self.variable}" if self.variable else ""
        return f"--backend {self.backend}{mode}{python}"


_SLOW_TRAINING = ("Training/cnn-*", "Training/transformer-*")
_LISTED = (
    Column("torch", "native"),
    Column("torch-compile", "native", most=1, exclude=("Training/*",)),
    Column("jax", "native", exclude=_SLOW_TRAINING),
    Column("onnx-ad", "native", 27),
    Column("onnxsim", "native", 27),
    Column("onnx2torch", "native", 24),
    Column("onnx2pytorch", "native", 24),
    Column("tinygrad", "native", 24, exclude=_SLOW_TRAINING),
    Column("tvm", "native", 24),
    Column("ort-training", "native"),
    Column("mxnet", "native", 24),
    Column("singa", "native", 24),
    Column("onnxruntime", "lowered"),
    Column("onnxruntime-noopt", "lowered"),
    Column("reference", "lowered"),
    Column("openvino", "lowered", 24),
    Column("tract", "lowered", 24),
    Column("opencv", "lowered", 24),
    Column("iree", "lowered", 24, most=1, exclude=("Training/*",)),
    Column("tinygrad", "lowered", 24, most=1, exclude=_SLOW_TRAINING),
    Column("tvm", "lowered", 24, most=1, exclude=_SLOW_TRAINING),
)
# A new backend gets a plain column in its default mode. List it above to limit its opset or its cases.
_OTHERS = (
    Column(name, builtin.modes[0])
    for name, builtin in BUILTINS.items()
    if name != "precise" and all(column.backend != name for column in _LISTED)
)
COLUMNS = tuple(sorted((*_LISTED, *_OTHERS), key=lambda column: column.mode != "native"))

OUTCOMES = {
    "pass": "pass",
    "wrong-gradient": "wrong gradient",
    "wrong-output": "wrong output",
    "crash": "crash or hang",
    "does-not-run": "does not run",
    "inconclusive": "inconclusive",
}


def outcome_of(record: Record) -> str:
    """One of `OUTCOMES`."""
    if does_not_run(record):
        return "does-not-run"
    return kind_of(record.result) if is_fault(record) else record.result.status


@dataclass(frozen=True)
class Score:
    column: Column
    run: Run
    faults: list[Fault]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(outcome_of, self.run.records))
