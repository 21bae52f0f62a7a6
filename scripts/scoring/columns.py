"""What the scoreboard runs, and the results of one column."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gradcheck.backends import BUILTINS, Command
from gradcheck.errors import InputError
from gradcheck.report.summary import does_not_run
from gradcheck.suite import Config, Record, Run
from gradcheck.suite.causes.symptoms import kind_of

ROOT = Path(__file__).parents[2]
HEADINGS = {
    "native": "The engine's own gradients",
    "forward": "The engine's own tangents",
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
    extra: tuple[str, ...] = ()
    """Patterns over ids outside the quick suite. They are searched for faults, and not scored."""
    command: tuple[str, ...] = ()
    """For an engine that is not built in: its program, in the root of the repository."""

    @property
    def label(self) -> str:
        return f"{self.backend}-{self.mode}"

    @property
    def variable(self) -> str | None:
        """The environment variable that names the engine's interpreter, if it needs its own."""
        name = f"GRADCHECK_{self.backend.upper().replace('-', '_')}_PYTHON"
        return name if not self.command and BUILTINS[self.backend].own_interpreter else None

    @property
    def is_at_hand(self) -> bool:
        return not self.variable or bool(os.environ.get(self.variable))

    @property
    def python(self) -> str | None:
        if not self.is_at_hand:
            raise InputError(f"set {self.variable} to an interpreter that has {self.backend}")
        return self.variable and os.environ[self.variable]

    def config(self) -> Config:
        return Config(
            backend=self.backend,
            mode=self.mode,
            max_opset=self.max_opset,
            exclude=self.exclude,
            quick=True,
            timeout=TIMEOUT,
            python=self.python,
            command=Command(self.command, str(ROOT)) if self.command else None,
        )

    @property
    def flags(self) -> str:
        if self.command:
            return f'--command "{shlex.join(self.command)}" --mode {self.mode}'
        mode = f" --mode {self.mode}" if len(BUILTINS[self.backend].modes) > 1 else ""
        python = f" --python ${self.variable}" if self.variable else ""
        return f"--backend {self.backend}{mode}{python}"


_SLOW_TRAINING = ("Training/cnn-*", "Training/transformer-*")
_CORNERS = (
    *(f"{op}/derived-twice/float32" for op in ("Add", "Exp", "MatMul", "ReduceSum", "Softmax")),
    "*/derived-lone-offset/float32",
    *(f"{op}/*/float32/beyond" for op in ("Clip", "LogCumSumExp", "Pad", "ReduceLogSumExp")),
    "GridSample/linear-*/float32/beyond",
    "LSTM/[!d]*/float32/beyond",
    "Acosh/edges/float16",
    "A*h/large/float32",
    "Conv/bias/float64",
    "Gather/sized-mean-of-many-rows/float16",
    "Pow/narrow-exponent/float64",
    "Shrink/no-dead-zone/float64",
)
_EAGER_FAULTS = ("Det/singular/float32", "Gelu/tanh-huge/float32")
_LISTED = (
    Column("torch", "native", extra=_CORNERS),
    Column("torch", "forward", extra=_CORNERS),
    Column(
        "torch-compile",
        "native",
        most=1,
        exclude=("Training/*",),
        extra=(*_EAGER_FAULTS, "AveragePool/ceil-mode-counted-pads/float32"),
    ),
    Column("jax", "native", exclude=_SLOW_TRAINING, extra=_CORNERS),
    Column("jax", "forward", exclude=_SLOW_TRAINING, extra=("LogCumSumExp/masked/float32",)),
    Column("mlx", "native", extra=_CORNERS),
    Column("mlx", "forward", extra=_CORNERS),
    Column("tfjs", "native", command=("node", "examples/tfjs/engine.mjs")),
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


def is_fault(record: Record) -> bool:
    """A wrong answer or a crash. An exception only says that the case does not run."""
    return record.result.status in ("fail", "error") and kind_of(record.result) != "exception"


def outcome_of(record: Record) -> str:
    """One of `OUTCOMES`."""
    if does_not_run(record):
        return "does-not-run"
    return kind_of(record.result) if is_fault(record) else record.result.status


@dataclass(frozen=True)
class Score:
    column: Column
    run: Run

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(outcome_of, self.run.records))
