"""The cases as files in the layout of ONNX's backend tests, for runners in any language."""

import json
import multiprocessing
import signal
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck import __version__
from gradcheck.backends.values import RuntimeValue
from gradcheck.catalog import EDITION, Case
from gradcheck.check import GraphTest
from gradcheck.errors import InputError, MissingRuleError, UnsupportedError
from gradcheck.graph import value_types
from gradcheck.oracle import tensors_of
from gradcheck.protos import copy_of, discard
from gradcheck.suite import export_folder, tolerances
from gradcheck.suite.checks import CaseCheck, Check, check_for
from gradcheck.suite.config import Config
from gradcheck.suite.records import Skipped
from gradcheck.suite.runner import process_count
from gradcheck.suite.selection import Selection, Task
from gradcheck.validation import choose

KINK = "a gradient at a kink or a jump has no single right value"
RANDOM = "it draws random numbers, which differ between backends"
OPEN = "its result depends on an order that the standard leaves open"
NOT_FINITE = "an output or a gradient is not finite in its dtype"
NO_TOLERANCE = "any rtol and atol that pass every right answer would hide a fault"
TRAINING = "a training step is more than a forward model"

# Where onnxruntime's onnx_test_runner reads the tolerances.
_RUNNER_CONFIG = "relative_per_sample_tolerance: {!r}\nper_sample_tolerance: {!r}\n"


@dataclass(frozen=True)
class Export:
    tests: dict[str, str]
    """The id that each test's folder holds."""
    left_out: tuple[Skipped, ...]


@dataclass(frozen=True)
class _Test:
    id: str
    order: int
    files: dict[str, bytes]


class _LeftOutError(Exception):
    """Its message says why."""


def export(
    config: Config, folder: Path, jobs: int | None = 1, on_progress: Callable[[int, int], None] | None = None
) -> Export:
    """Write the selected cases into `folder`, all or nothing, in place of any earlier export there."""
    mode = choose(config.mode or "lowered", ("lowered", "native", "vjp"), "mode")
    tasks, left_out = Selection(config).plan(mode)
    stems = export_folder.file_names([name for task in tasks for name in task.ids])
    tests = {}
    with export_folder.staged(folder) as stage, closing(_build_all(tasks, config.seed, mode, jobs)) as built:
        for done, items in enumerate(built, 1):
            for item in items:
                if isinstance(item, Skipped):
                    left_out.append(item)
                    continue
                name = f"test_{stems[item.id]}{'_order2' if item.order == 2 else ''}"
                tests[name] = item.id
                (stage / name / export_folder.DATA_SET).mkdir(parents=True)
                for path, content in item.files.items():
                    (stage / name / path).write_bytes(content)
            if on_progress:
                on_progress(done, len(tasks))
        if not tests:
            reasons = "; ".join(dict.fromkeys(item.why for item in left_out)) or "the shard is empty"
            raise InputError(f"none of the selected cases can be exported: {reasons}")
        manifest = {
            "format": export_folder.FORMAT,
            "gradcheck": __version__,
            "suite": EDITION,
            "mode": mode,
            "seed": config.seed,
            "tests": tests,
            "left_out": [asdict(item) for item in left_out],
        }
        (stage / export_folder.MANIFEST).write_bytes(_json(manifest))
    return Export(tests, tuple(left_out))


def _build_all(
    tasks: Sequence[Task], seed: int, mode: str, jobs: int | None
) -> Generator[list[_Test | Skipped], None, None]:
    build = partial(_build, seed=seed, mode=mode)
    if (count := process_count(jobs, len(tasks))) <= 1:
        yield from map(build, tasks)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield from pool.map(build, tasks)
    finally:
        pool.shutdown(cancel_futures=True)


def _build(task: Task, seed: int, mode: str) -> list[_Test | Skipped]:
    if isinstance(task.case, Case) and "kink" in task.case.tags:
        return [Skipped(name, KINK) for name in task.ids]
    check = check_for(task.case, task.dtype, seed)
    built: list[_Test | Skipped] = []
    for pose, name in zip(task.poses, task.ids, strict=True):
        for order in range(1, 1 + (task.case.order_in(pose) if isinstance(task.case, Case) else 1)):
            try:
                facts = {"format": export_folder.FORMAT, "id": name, "mode": mode, "order": order}
                built.append(_Test(name, order, _files(check, pose, order, mode, facts)))
            except (_LeftOutError, UnsupportedError, MissingRuleError) as error:
                built.append(Skipped(name, f"{'at second order, ' if order == 2 else ''}{error}"))
                break
    return built


def _graph_test(check: Check, pose: str, order: int, mode: str) -> GraphTest:
    if isinstance(check, CaseCheck):
        problem = check.posed(pose, order, mode)[0]
        if problem.open_steps:
            raise _LeftOutError(OPEN if problem.open_steps[0].kernel.unordered else RANDOM)
        if not all(np.isfinite(y).all() for y in problem.function.outputs.values()):
            raise _LeftOutError(NOT_FINITE)
        if check.answers(problem).kinked:
            raise _LeftOutError(KINK)
    elif mode == "vjp":
        raise _LeftOutError(TRAINING)
    return check.graph_test(pose, order, mode)


def _files(check: Check, pose: str, order: int, mode: str, facts: dict[str, object]) -> dict[str, bytes]:
    test = _graph_test(check, pose, order, mode)
    precision, gradients = test.precision, dict(test.graph.gradients)
    # One atol must serve every output. Where the forward ones would spoil it, the gradients go alone.
    for names in (list(test.expected), list(gradients.values())):
        expected, allowed = (
            tensors_of([table[name] for name in names]) for table in (test.expected, test.allowed)
        )
        if not all((np.abs(value) <= precision.largest).all() for value in expected):
            raise _LeftOutError(NOT_FINITE)
        pairs = [(e.astype(np.float64), a) for e, a in zip(expected, allowed, strict=True)]
        if fitted := tolerances.fit(pairs, precision):
            break
    else:
        raise _LeftOutError(NO_TOLERANCE)

    model = copy_of(test.graph.model)
    graph = model.graph
    if mode != "vjp":
        discard(graph.output, lambda value: value.name not in names)
    # Runners pair input_N.pb with the graph's Nth input, so those with initializers go last.
    graph.input.sort(key=lambda value: value.name not in test.inputs)
    sides = {
        "input": (graph.input[: len(test.inputs)], test.inputs),
        "output": (list(graph.output), test.expected),
    }
    facts = facts | {"rtol": fitted[0], "atol": fitted[1]}
    if isinstance(check, CaseCheck) and mode == "vjp":
        problem = check.posed(pose, order, mode)[0]
        types = value_types(model)
        sides["output"] = list(graph.output), {y: value for y, value in test.expected.items() if y in names}
        sides["cotangent"] = list(graph.output), problem.cotangents
        sides["gradient"] = [helper.make_value_info(x, types[x]) for x in gradients], test.answers.gradients
        facts["wrt"] = list(gradients)
    else:
        facts["gradients"] = gradients
    if isinstance(check, CaseCheck) and (optional := check.case.optional(pose)):
        facts["optional"] = list(optional)
    files = {
        "model.onnx": model.SerializeToString(),
        "data.json": _json(facts),
        "config.txt": _RUNNER_CONFIG.format(*fitted).encode(),
    }
    for side, (infos, values) in sides.items():
        for index, info in ((index, info) for index, info in enumerate(infos) if info.name in values):
            proto = _proto(values[info.name], info.type, info.name)
            files[f"{export_folder.DATA_SET}/{side}_{index}.pb"] = proto.SerializeToString()
    return files


def _proto(
    value: RuntimeValue, declared: onnx.TypeProto, name: str
) -> onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto:
    """A value in the type that the model declares for it."""
    if declared.HasField("sequence_type"):
        items = [_proto(item, declared.sequence_type.elem_type, "") for item in value]
        return helper.make_sequence(name, onnx.SequenceProto.TENSOR, items)
    if declared.HasField("optional_type"):
        inner = declared.optional_type.elem_type
        kind = onnx.OptionalProto.SEQUENCE if inner.HasField("sequence_type") else onnx.OptionalProto.TENSOR
        if value is None:
            return helper.make_optional(name, onnx.OptionalProto.UNDEFINED, None)
        return helper.make_optional(name, kind, _proto(value, inner, ""))
    if not declared.tensor_type.elem_type:
        raise _LeftOutError("the model does not declare the type of an output")
    dtype = helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    return numpy_helper.from_array(np.asarray(value).astype(dtype), name)


def _json(document: object) -> bytes:
    return (json.dumps(document, indent=1, allow_nan=False) + "\n").encode()
