"""ONNX Runtime on the CPU."""

import ctypes
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from gradcheck.backends.adapters.common import refusals
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.backends.weights import (
    HUGE_ELEMENTS,
    PROTOBUF_BYTES,
    split_weights,
    weight_bytes,
    weight_count,
)
from gradcheck.protos import required_inputs

# Below this many weights and input elements, starting a thread pool costs more than it saves.
_TINY_ELEMENTS = 2**16
# Its log level at which only fatal errors are printed. The others reach us as exceptions anyway.
FATAL = 4
# Element types that numpy has by itself are numbered below bfloat16.
_FIRST_EXOTIC_TYPE = TensorProto.BFLOAT16
MISSING = (
    "NOT_IMPLEMENTED",
    "is not a registered function/op",
    "No Op registered for",
    "official support for",
)

_SCRIPT = """\
import onnxruntime as ort

options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
"""
_RUN_SCRIPT = """\


def run(inputs):
    return session.run(None, inputs)
"""
_EXOTIC_RUN_SCRIPT = """\


def to_ort(x):
    if x.dtype.type.__module__ == "numpy":
        return ort.OrtValue.ortvalue_from_numpy(x)
    elem_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(f"u{x.itemsize}"), elem_type)


def from_ort(y):
    array = np.empty(y.shape(), onnx.helper.tensor_dtype_to_np_dtype(y.element_type()))
    ctypes.memmove(array.ctypes.data, y.data_ptr(), array.nbytes)
    return array


def run(inputs):
    feeds = {name: to_ort(x) for name, x in inputs.items()}
    return [from_ort(y) for y in session.run_with_ort_values(None, feeds)]
"""


class OnnxRuntime:
    version = ort.__version__
    pure = True
    optimize = True

    def prepare(self, model: onnx.ModelProto) -> "OrtSession":
        try:
            return OrtSession(model, optimize=self.optimize)
        except NotImplementedError as error:
            # The optimiser names every node that it makes.
            if not self.optimize or re.search("node with name ''|official support for", str(error)):
                raise
            OrtSession(model, optimize=False)  # raises if the gap is in the model as it was given
            raise RuntimeError(f"the optimiser made a graph that the runtime cannot run: {error}") from error

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        source = _SCRIPT.format(level="ORT_ENABLE_ALL" if self.optimize else "ORT_DISABLE_ALL")
        values = (*call.model.graph.input, *call.model.graph.output)
        if any(value.type.tensor_type.elem_type >= _FIRST_EXOTIC_TYPE for value in values):
            return Excerpt(f"import ctypes\n{source}{_EXOTIC_RUN_SCRIPT}", call.model, call.inputs)
        return Excerpt(source + _RUN_SCRIPT, call.model, call.inputs)


class Unoptimized(OnnxRuntime):
    optimize = False


class OrtSession:
    def __init__(self, model: onnx.ModelProto, *, optimize: bool) -> None:
        self._inputs = required_inputs(model)
        self._exotic_outputs = any(
            v.type.tensor_type.elem_type >= _FIRST_EXOTIC_TYPE for v in model.graph.output
        )
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = FATAL
        options = ort.SessionOptions()
        options.log_severity_level = FATAL
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        weights = weight_count(model)
        if weights + _input_count(model) < _TINY_ELEMENTS:
            options.intra_op_num_threads = 1
        else:  # idle threads would spin against the oracle and the other workers
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if weights >= HUGE_ELEMENTS and hasattr(options, "add_external_initializers_from_files_in_memory"):
            model, self._weights = _externalize(model, options)
        elif weights >= HUGE_ELEMENTS and weight_bytes(model) >= PROTOBUF_BYTES:
            raise NotImplementedError("this release cannot load a model of more than 2 GB from memory")
        with refusals(*MISSING):
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )

    def run(self, inputs: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        with refusals(*MISSING):
            feeds = {
                name: _to_ort(value) if self._exotic_outputs or _is_exotic(value) else value
                for name, value in zip(self._inputs, inputs, strict=True)
            }
            if self._exotic_outputs:
                return list(map(_from_ort, self._session.run_with_ort_values(None, feeds, self._run_options)))
            return self._session.run(None, feeds, self._run_options)


def _input_count(model: onnx.ModelProto) -> int:
    shapes = (value.type.tensor_type.shape.dim for value in model.graph.input)
    return sum(math.prod(dim.dim_value or 1 for dim in shape) for shape in shapes)


def _externalize(model: onnx.ModelProto, options: Any) -> tuple[onnx.ModelProto, list[bytes]]:
    """Hand the weights over beside the model. The buffers must outlive the session's creation."""
    light, weights = split_weights(model)
    files, buffers = [f"weight{index}" for index in weights], [tensor.raw_data for tensor in weights.values()]
    for index, file, buffer in zip(weights, files, buffers, strict=True):
        tensor = light.graph.initializer[index]
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=file)
        tensor.external_data.add(key="length", value=str(len(buffer)))
    if files:
        options.add_external_initializers_from_files_in_memory(files, buffers, [len(b) for b in buffers])
    return light, buffers


def _is_exotic(value: RuntimeValue) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def _require_whole_bytes(dtype: np.dtype[Any]) -> None:
    if re.match(r"(float|u?int)[1-7](_|$)", dtype.name):
        raise NotImplementedError(f"its Python API cannot exchange {dtype}, which it packs into fewer bits")


def _to_ort(value: RuntimeValue) -> Any:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError("its Python API cannot take a sequence or an optional beside bfloat16")
    if not _is_exotic(value):
        return ort.OrtValue.ortvalue_from_numpy(value)
    elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    _require_whole_bytes(value.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(value.view(f"u{value.itemsize}"), elem_type)


def _from_ort(value: Any) -> RuntimeValue:
    if not value.is_tensor():
        raise NotImplementedError("its Python API cannot return a sequence or an optional beside bfloat16")
    if value.element_type() < _FIRST_EXOTIC_TYPE:
        return value.numpy().copy()
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    _require_whole_bytes(array.dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
