"""onnx2torch, whose modules PyTorch's autograd differentiates."""

from collections.abc import Sequence
from importlib.metadata import version

import onnx

from gradcheck.backends.adapters.converted import converted_excerpt, converted_vjp, import_converter
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValues


class Onnx2Torch:
    version = version("onnx2torch")

    def __init__(self) -> None:
        self._package = import_converter("onnx2torch")

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        return converted_vjp(
            lambda proto: self._package.convert(proto).eval(), model, inputs, cotangents, wrt
        )

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        return converted_excerpt(call, "onnx2torch", "onnx2torch.convert(model).eval()")
