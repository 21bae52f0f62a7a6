"""OpenCV's dnn module, with its own engine."""

from collections.abc import Sequence

import cv2
import numpy as np
import onnx

from gradcheck.backends.adapters.common import Prepared, refusals, require_numpy_tensors
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import output_names, required_inputs

_SCRIPT = """\
import cv2

net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8), cv2.dnn.ENGINE_OPENCV)


def run(inputs):
    for name, x in inputs.items():
        net.setInput(cv2.Mat(x, wrap_channels=False), name)
    return net.forward([y.name for y in model.graph.output])
"""


class OpenCv:
    version = cv2.__version__

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        require_numpy_tensors(model)
        names, outputs = required_inputs(model), output_names(model)
        with refusals():
            # By name, since some builds can also hand a model to ONNX Runtime.
            net = cv2.dnn.readNetFromONNX(
                np.frombuffer(model.SerializeToString(), np.uint8), cv2.dnn.ENGINE_OPENCV
            )

        def run(inputs: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
            with refusals():
                for name, value in zip(names, inputs, strict=True):
                    # A bare array of rank 3 would be read as an image with channels.
                    net.setInput(cv2.Mat(value, wrap_channels=False), name)
                return net.forward(outputs)

        return Prepared(run)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        return Excerpt(_SCRIPT, call.model, call.inputs)
