"""Plant faults in PyTorch's table, and count those that come back as one cause that names the trigger.

    python scripts/planted_causes.py [NAME ...]

Each runs on all float32 cases of its operators, but for those that PyTorch itself gets wrong.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch

from gradcheck import OperatorTable
from gradcheck.backends import open_backend
from gradcheck.backends.adapters.torch import EAGER
from gradcheck.suite import BackendInfo, Config, Record, Run
from gradcheck.suite.causes.grouping import causes_of
from gradcheck.suite.causes.search import with_triggers
from gradcheck.suite.checks import CaseRunner
from gradcheck.suite.selection import Selection

NEEDED = 0.9
"""The share that has to come back right."""


@dataclass(frozen=True)
class Planted:
    operators: Sequence[str]
    words: str
    """What the title has to say."""
    when: Callable[..., Any] = lambda *_, **__: False
    """Of a node's inputs and attributes: whether its gradient is too large by half."""
    vjp: Callable[..., Any] = field(default=EAGER.framework.vjp)


def _has_ties(*tensors: Any) -> bool:
    values = torch.cat([x.detach().flatten() for x in tensors])
    return len(values.unique()) < len(values)


def _drops_a_repeated_output(f: Any, inputs: Any, cotangents: Any) -> Any:
    """As an engine does that keeps its cotangents in a dict by array."""
    outputs = f(*inputs)
    last = {id(y): place for place, y in enumerate(outputs)}
    kept = [
        seed * (last[id(y)] == place) for place, (y, seed) in enumerate(zip(outputs, cotangents, strict=True))
    ]
    return EAGER.framework.vjp(f, inputs, kept)


def _clips_its_cotangents(f: Any, inputs: Any, cotangents: Any) -> Any:
    return EAGER.framework.vjp(f, inputs, [seed.clamp(-1000, 1000) for seed in cotangents])


FAULTS = {
    "group-norm-rank": Planted(["GroupNormalization"], "rank 4 or more", lambda x, *_, **__: x.ndim > 3),
    "pad-axes": Planted(
        ["Pad"],
        "axes other than 0, 1",
        lambda x, pads, value=None, axes=None, **_: (
            axes and [a % x.ndim for a in axes] != [*range(len(axes))]
        ),
    ),
    "gemm-without-c": Planted(["Gemm"], "no input C", lambda *inputs, **_: len(inputs) < 3),
    "returned-twice": Planted(
        ["Relu", "ReduceSum", "MatMul"], "one value as two outputs", vjp=_drops_a_repeated_output
    ),
    "scatter-ties": Planted(
        ["ScatterElements", "ScatterND"],
        "tied inputs",
        lambda x, at, updates, *, reduction, **_: reduction in ("max", "min") and _has_ties(x, updates),
    ),
    "conv-dilations": Planted(["Conv"], "dilations above 1", lambda *_, dilations, **__: max(dilations) > 1),
    "conv-groups": Planted(["Conv", "ConvTranspose"], "group above 1", lambda *_, group, **__: group > 1),
    "conv-1d": Planted(["Conv"], "rank 3", lambda x, *_, **__: x.ndim == 3),
    "conv-bias": Planted(["ConvTranspose"], "the input B", lambda *inputs, **_: len(inputs) > 2),
    "unequal-strides": Planted(
        ["MaxPool", "AveragePool"], "unequal strides", lambda x, *, strides, **_: len(set(strides)) > 1
    ),
    "pool-ceil": Planted(["MaxPool"], "ceil_mode = 1", lambda x, *, ceil_mode, **_: ceil_mode),
    "pool-pads": Planted(
        ["LpPool"], "pads", lambda x, *, pads, auto_pad, **_: any(pads) or "SAME" in auto_pad
    ),
    "kept-dims": Planted(["ReduceMean", "ReduceSum"], "keepdims = 1", lambda *_, keepdims, **__: keepdims),
    "dropped-dims": Planted(
        ["ReduceL2", "ReduceProd"], "keepdims = 0", lambda *_, keepdims, **__: not keepdims
    ),
    "negative-axis": Planted(["Concat", "Gather", "Split"], "negative axis", lambda *_, axis, **__: axis < 0),
    "negative-indices": Planted(["GatherElements"], "negative indices", lambda x, at, **_: (at < 0).any()),
    "repeated-indices": Planted(["Gather"], "repeated indices", lambda x, at, **_: _has_ties(at)),
    "negative-steps": Planted(
        ["Slice"], "negative steps", lambda x, *more: len(more) > 3 and min(more[3] or [1]) < 0
    ),
    "broadcasting": Planted(["Mul", "Div"], "broadcasting", lambda a, b: a.shape != b.shape),
    "same-input": Planted(["Mul"], "one tensor as two inputs", lambda a, b: a is b),
    "three-inputs": Planted(["Sum", "Max"], "3 or more inputs", lambda *inputs: len(inputs) > 2),
    "scalar": Planted(["Exp", "Tanh"], "a scalar", lambda x: x.ndim == 0),
    "vector": Planted(["MatMul"], "rank 1", lambda a, b: b.ndim == 1),
    "max-ties": Planted(["ReduceMax"], "tied inputs", lambda x, *_, **__: x.numel() < 1000 and _has_ties(x)),
    "zero": Planted(["ReduceProd"], "an input of 0", lambda x, *_, **__: (x == 0).any()),
    "large": Planted(["Softplus", "Elu"], "large inputs", lambda x, **_: (x.abs() > 20).any()),
    "long-axis": Planted(["Softmax"], "longer than 64", lambda x, *, axis: x.shape[axis] > 64),
    "reverse": Planted(["CumSum"], "reverse = 1", lambda *_, reverse, **__: reverse),
    "lstm-direction": Planted(["LSTM"], "direction = ", lambda *_, direction, **__: direction != "forward"),
    "loss-sum": Planted(
        ["SoftmaxCrossEntropyLoss"], "reduction = mean", lambda *_, reduction, **__: reduction == "mean"
    ),
    "no-bias": Planted(["LayerNormalization"], "no input B", lambda *inputs, **_: len(inputs) < 3),
    "huge-cotangent": Planted(["Sin", "Add"], "a huge cotangent", vjp=_clips_its_cotangents),
}


def table_with(fault: Planted) -> OperatorTable:
    def faulty(op: str) -> Callable[..., Any]:
        @wraps(EAGER.rows[op])
        def row(*inputs: Any, **attributes: Any) -> Any:
            results = EAGER.rows[op](*inputs, **attributes)
            results = results if isinstance(results, tuple | list) else [results]
            if not fault.when(
                *inputs, **{key: value for key, value in attributes.items() if key != "varies"}
            ):
                return results
            return [y + (y - y.detach()).nan_to_num() / 2 if y.is_floating_point() else y for y in results]

        return row

    rows = EAGER.rows | {"Identity": lambda x: x} | {op: faulty(op) for op in fault.operators}
    framework = EAGER.framework
    return OperatorTable(
        rows, array=framework.array, to_numpy=framework.to_numpy, vjp=fault.vjp, refuses=Exception
    )


def titles(fault: Planted, **selection: Any) -> list[str]:
    config = Config(ops=tuple(fault.operators), dtypes=("float32",), **selection)
    tasks = Selection(config).plan("native")[0]
    right, engine = open_backend(EAGER), open_backend(table_with(fault))
    runners, records = (CaseRunner(right, 0), CaseRunner(engine, 0)), []
    for task in tasks:
        for pose, name in zip(task.poses, task.ids, strict=True):
            result = runners[1].examine(task, pose).result
            if result or (result.status != "unsupported" and runners[0].examine(task, pose).result):
                records.append(Record(name, task.case.op, task.dtype, result, expected=bool(result)))
    run = with_triggers(Run(BackendInfo.of(engine), tuple(records)), tasks, lambda: engine, config, math.inf)
    return [cause.title for cause in causes_of(run.records)]


def main() -> int:
    chosen = {name: FAULTS[name] for name in sys.argv[1:]} or FAULTS
    right = 0
    for name, fault in chosen.items():
        found = titles(fault)
        right += (is_right := len(found) == 1 and fault.words in found[0])
        print(f"{'ok ' if is_right else 'BAD'} {name}: {' | '.join(found)}", flush=True)
    print(f"{right} of {len(chosen)} came back as one cause that names the trigger.")
    return int(right < NEEDED * len(chosen))


if __name__ == "__main__":
    sys.exit(main())
