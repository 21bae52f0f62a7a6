"""The gradient graph builder of onnxruntime-training, whose graphs the same package then runs."""

from collections.abc import Sequence

import onnx
import onnxruntime as ort
from onnxruntime.capi._pybind_state import GradientGraphBuilder, get_optimized_model

from gradcheck.backends.adapters.common import Values, refusals, require_tensors, with_variables
from gradcheck.backends.adapters.onnxruntime import FATAL, MISSING, OnnxRuntime
from gradcheck.backends.protos import all_nodes, input_names, namer, output_names

_MISSING = (*MISSING, "gradient builder has not been registered", "Cannot compute the partial derivative")


class OrtTraining:
    version = ort.__version__

    def __init__(self) -> None:
        ort.set_default_logger_severity(FATAL)

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        require_tensors(model)
        model, feeds = with_variables(model, inputs, wrt)
        fresh = namer(model.graph)
        for index, node in enumerate(all_nodes(model.graph)):  # it derives its own names from these
            node.name = fresh(f"node{index}")
        # It names a gradient `<name>_grad` whether or not that is free, as it is not in a second derivative.
        if taken := [name for name in (*wrt, *cotangents) if fresh(f"{name}_grad") != f"{name}_grad"]:
            raise NotImplementedError(f"it needs the name '{taken[0]}_grad', which the model uses")
        options = ort.SessionOptions()
        options.log_severity_level = FATAL
        with refusals(*_MISSING):
            optimized = get_optimized_model(model.SerializeToString(), set(wrt), options)
            # With no value named as the loss, each output's cotangent is left for us to declare.
            builder = GradientGraphBuilder(optimized, set(cotangents), set(wrt), "", options)
            builder.build()
            built = onnx.load_from_string(builder.get_model())
        declared = input_names(built)
        built.graph.input.extend(
            onnx.helper.make_value_info(f"{y.name}_grad", y.type)
            for y in model.graph.output
            if y.name in cotangents and f"{y.name}_grad" not in declared
        )
        feeds |= {f"{name}_grad": value for name, value in cotangents.items()}
        results = OnnxRuntime().prepare(built).run([feeds[name] for name in input_names(built)])
        named = dict(zip(output_names(built), results, strict=True))
        return named, {name: named.get(f"{name}_grad") for name in wrt}
