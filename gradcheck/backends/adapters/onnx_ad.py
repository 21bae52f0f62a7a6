"""onnx-ad, which turns a model into one that computes its gradients or its tangents."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ad

from gradcheck.backends.adapters.common import Latest, quietly, with_variables
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.graphs import EVALUATE_IMPORTS, EVALUATE_SCRIPT, prepare_on_precise
from gradcheck.backends.values import RuntimeValues
from gradcheck.protos import is_float, output_names, required_inputs

_SCRIPT = """\
xs, ys = {xs}, {ys}
graph = onnx_ad.{transform}(model, xs, ys, layout="onnx")
# It appends its inputs and outputs, with a last axis that counts the seeds.
seeds = [{seeds}[name][..., np.newaxis] for name in {seeded}]
slots = [x.name for x in graph.graph.input][-len(seeds) :]
outputs = evaluate(graph, inputs | dict(zip(slots, seeds)))
found = [outputs[y.name] for y in graph.graph.output[len(model.graph.output) :]]
{results} = {{name: y[..., 0] if y.shape[-1:] == (1,) else y for name, y in zip({derived}, found)}}
"""


class OnnxAd:
    version = onnx_ad.__version__

    def __init__(self) -> None:
        self._latest = Latest()

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        return _derived(onnx_ad.reverse, model, inputs, wrt, list(cotangents))(cotangents)

    def jvp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, tangents: RuntimeValues
    ) -> tuple[RuntimeValues, RuntimeValues]:
        of = [info.name for info in model.graph.output if is_float(info.type.tensor_type.elem_type)]
        run = self._latest.get(
            model, inputs, tangents, lambda: _derived(onnx_ad.forward, model, inputs, list(tangents), of)
        )
        return run(tangents)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, feeds = with_variables(call.model, call.inputs, call.wrt)
        floats = [y.name for y in model.graph.output if is_float(y.type.tensor_type.elem_type)]
        ys = floats if call.kind == "jvp" else [y for y in output_names(model) if y in call.seeds]
        words = {"transform": "reverse", "seeds": "cotangents", "seeded": "ys", "derived": "xs"}
        if call.kind == "jvp":
            words = {"transform": "forward", "seeds": "tangents", "seeded": "xs", "derived": "ys"}
        words["results"] = "output_tangents" if call.kind == "jvp" else "gradients"
        calls = _SCRIPT.format(xs=ascii([x for x in feeds if x in call.wrt]), ys=ascii(ys), **words)
        return Excerpt(f"import onnx_ad\n{EVALUATE_IMPORTS}\n{EVALUATE_SCRIPT}{calls}", model, feeds)


def _derived(
    transform: Callable[..., onnx.ModelProto],
    model: onnx.ModelProto,
    inputs: RuntimeValues,
    wrt: Sequence[str],
    of: Sequence[str],
) -> Callable[[RuntimeValues], tuple[RuntimeValues, RuntimeValues]]:
    """The function from the cotangents or the tangents to the outputs and the derivatives."""
    model, feeds = with_variables(model, inputs, wrt)
    outputs = output_names(model)
    # It appends its inputs and outputs in the graph's order.
    xs, ys = [x for x in feeds if x in wrt], [y for y in outputs if y in of]
    try:
        with quietly():
            graph = transform(model, xs, ys, layout="onnx")
    except (onnx_ad.UnsupportedOperator, onnx_ad.UnrollTooLarge) as error:
        raise NotImplementedError(str(error)) from error
    seeded, derived = (ys, xs) if transform is onnx_ad.reverse else (xs, ys)
    run_graph = prepare_on_precise(graph, model)

    def run(seeds: RuntimeValues) -> tuple[RuntimeValues, RuntimeValues]:
        # Seeds and derivatives have a last axis that counts the seeds.
        slots = zip(required_inputs(graph)[-len(seeded) :], seeded, strict=True)
        results = run_graph(feeds | {slot: seeds[x][..., np.newaxis] for slot, x in slots})
        found = [results[name] for name in output_names(graph)[len(outputs) :]]
        return (
            {y: results[y] for y in outputs},
            {
                x: gradient[..., 0] if gradient.shape[-1:] == (1,) else gradient
                for x, gradient in zip(derived, found, strict=True)
            },
        )

    return run
