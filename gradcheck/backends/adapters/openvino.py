"""OpenVINO on the CPU."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import openvino as ov

from gradcheck.backends.adapters.common import Prepared, refusals, require_tensors
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import required_inputs

# Left alone, it computes float32 models in bfloat16 or float16 on processors that have them.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
_MISSING = ("No conversion rule",)

_SCRIPT = """\
import openvino as ov

core = ov.Core()
settings = {settings}
compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
request = compiled.create_infer_request()


def run(inputs):
    for index, port in enumerate(compiled.inputs):
        x = inputs[min(port.get_names() & inputs.keys(), default=list(inputs)[index])]
        request.set_input_tensor(index, {tensor})
    request.start_async()
    request.wait()
    return [{array} for y in request.output_tensors]
"""


class OpenVino:
    version = ov.__version__.partition("-")[0]

    def __init__(self) -> None:
        self._core = ov.Core()

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        require_tensors(model)
        names = required_inputs(model)
        with refusals(*_MISSING):
            compiled = self._core.compile_model(
                self._core.read_model(model.SerializeToString()), "CPU", _SETTINGS
            )
            request = compiled.create_infer_request()

        def run(inputs: Sequence[RuntimeValue]) -> list[RuntimeValue]:
            feeds = dict(zip(names, inputs, strict=True))
            with refusals(*_MISSING):
                for index, port in enumerate(compiled.inputs):
                    # A port also answers to the names of the no-ops that were removed after it.
                    known = port.get_names() & feeds.keys()
                    request.set_input_tensor(index, _to_tensor(feeds[known.pop() if known else names[index]]))
                request.start_async()  # infer() would convert the results by its own rules
                request.wait()
                return [_from_tensor(tensor) for tensor in request.output_tensors]

        return Prepared(run)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        tensor, array = "ov.Tensor(x)", "y.data"
        values = (*call.model.graph.input, *call.model.graph.output)
        if any(value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for value in values):
            bits = "ov.Tensor(x.view(np.float16), ov.Shape(x.shape), ov.Type.bf16)"
            tensor = f"{bits} if x.dtype == ml_dtypes.bfloat16 else {tensor}"
            array = f"y.data.view(ml_dtypes.bfloat16) if y.element_type == ov.Type.bf16 else {array}"
        return Excerpt(
            _SCRIPT.format(settings=_SETTINGS, tensor=tensor, array=array), call.model, call.inputs
        )


def _to_tensor(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        tensor = ov.Tensor(ov.Type.bf16, ov.Shape(array.shape))
        tensor.data.view(np.uint16)[...] = array.view(np.uint16)
        return tensor
    if array.dtype.type.__module__ != "numpy":
        raise NotImplementedError(f"its Python API cannot take {array.dtype}")
    return ov.Tensor(array)


def _from_tensor(tensor: Any) -> np.ndarray:
    # It presents bfloat16 as the bits of a float16 array.
    return tensor.data.view(ml_dtypes.bfloat16) if tensor.element_type == ov.Type.bf16 else tensor.data
