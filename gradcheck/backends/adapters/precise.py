"""The ideal backend: the oracle's evaluator, with each node's outputs rounded to their types."""

from collections.abc import Sequence

import onnx

import gradcheck
from gradcheck.backends.adapters.common import Prepared
from gradcheck.backends.values import RuntimeValue
from gradcheck.oracle import Evaluator
from gradcheck.protos import output_names, required_inputs


class Precise:
    version = gradcheck.__version__

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        evaluator = Evaluator(model, rounded=True)
        inputs, outputs = required_inputs(model), output_names(model)

        def run(values: Sequence[RuntimeValue]) -> list[RuntimeValue]:
            results = evaluator.run(dict(zip(inputs, values, strict=True)))
            return [results[name] for name in outputs]

        return Prepared(run)
