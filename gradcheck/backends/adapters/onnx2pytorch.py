"""onnx2pytorch, whose modules PyTorch's autograd differentiates."""

from collections.abc import Sequence
from importlib.metadata import version

import onnx

from gradcheck.backends.adapters.converted import converted_excerpt, converted_vjp, import_converter
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValues


class Onnx2PyTorch:
    version = version("onnx2pytorch")

    def __init__(self) -> None:
        self._package = import_converter("onnx2pytorch")

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        return converted_vjp(
            lambda proto: self._package.ConvertModel(proto, experimental=True).eval(),
            model,
            inputs,
            cotangents,
            wrt,
        )

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        module = "onnx2pytorch.ConvertModel(model, experimental=True).eval()"
        return converted_excerpt(call, "onnx2pytorch", module)
