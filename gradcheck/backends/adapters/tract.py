"""tract, compiled for the shapes of each run."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tract

from gradcheck.backends.adapters.common import (
    Prepared,
    model_file,
    per_shape,
    refusals,
    require_numpy_tensors,
    with_static_shapes,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import SHORTCUT, copy_of, required_inputs

_MISSING = (
    r"(?:to be|must be|are not|is not) (?:a )?(?:const|known|determined)",
    "shape input is variable",
    r"(?:axes as|expects|only if \w+ is) a const",
    "Neither sizes nor scales makes sense",  # unless they are constants
    "can not be typed",
    "Wrong number of outputs",
)

_SCRIPT = """\
import tempfile
import tract

with tempfile.TemporaryDirectory() as folder:
    onnx.save(model, f"{folder}/model.onnx")
    loaded = tract.onnx().load(f"{folder}/model.onnx")
order = [loaded.input_name(index) for index in range(loaded.input_count())]
runnable = loaded.into_model().into_runnable()


def to_numpy(y):
    try:
        datum_type, shape, _ = y._parts()
    except tract.TractError:  # its own type for sizes
        return y.convert_to(tract.DatumType.I64).to_numpy()
    if 0 in shape:
        return np.empty(shape, np.float16 if datum_type.name == "F16" else datum_type.ctype())
    return y.to_numpy()


def run(inputs):
    return [to_numpy(y) for y in runnable.run([inputs[name] for name in order])]
"""


class Tract:
    version = tract.version()

    def __init__(self) -> None:
        os.environ.setdefault("RUST_LIB_BACKTRACE", "0")  # else each error may carry pages of frames

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        require_numpy_tensors(model)
        return per_shape(_without_shortcuts(model), _build)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        return Excerpt(_SCRIPT, with_static_shapes(_without_shortcuts(call.model), call.inputs), call.inputs)


def _without_shortcuts(model: onnx.ModelProto) -> onnx.ModelProto:
    """tract cannot load two Ifs. Those that only choose a faster formula give way to their plain one."""
    result = copy_of(model)
    del result.graph.node[:]
    for node in model.graph.node:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if node.op_type == "If" and branches["then_branch"].name == SHORTCUT:
            plain = branches["else_branch"]
            result.graph.node.extend(plain.node)
            result.graph.node.add(op_type="Identity", input=[plain.output[0].name], output=node.output)
        else:
            result.graph.node.append(node)
    return result


def _build(model: onnx.ModelProto) -> Callable[[Sequence[RuntimeValue]], list[RuntimeValue]]:
    names = required_inputs(model)
    with refusals(*_MISSING), model_file(model) as path:
        loaded = tract.onnx().load(path)
        order = [names.index(loaded.input_name(index)) for index in range(loaded.input_count())]
        runnable = loaded.into_model().into_runnable()

    def run(inputs: Sequence[RuntimeValue]) -> list[RuntimeValue]:
        with refusals():
            return [_to_numpy(tensor) for tensor in runnable.run([inputs[index] for index in order])]

    return run


def _to_numpy(tensor: Any) -> np.ndarray:
    try:
        datum_type, shape, _ = tensor._parts()
    except tract.TractError as error:
        if "TDim" not in str(error):
            raise
        # Its own type for what ONNX calls int64 sizes.
        return tensor.convert_to(tract.DatumType.I64).to_numpy()
    if 0 in shape:  # to_numpy() would read through a null pointer
        return np.empty(shape, np.float16 if datum_type.name == "F16" else np.dtype(datum_type.ctype()))
    return tensor.to_numpy()
