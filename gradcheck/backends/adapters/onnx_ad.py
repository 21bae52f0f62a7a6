"""onnx-ad, which turns a model into one that computes its gradients.

It runs nothing itself. Its graphs are run on `precise`, so that no runtime's gap or fault is counted
against it, after ONNX's checker has confirmed that a runtime would have to accept them.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ad

from gradcheck.backends.adapters.common import quietly, with_variables
from gradcheck.backends.values import Values
from gradcheck.oracle import Evaluator
from gradcheck.protos import output_names, required_inputs


class OnnxAd:
    version = onnx_ad.__version__

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        model, feeds = with_variables(model, inputs, wrt)
        outputs = output_names(model)
        # It appends its inputs and outputs in the graph's order.
        xs, ys = [x for x in feeds if x in wrt], [y for y in outputs if y in cotangents]
        try:
            with quietly():
                adjoint = onnx_ad.reverse(model, xs, ys, layout="onnx")
        except (onnx_ad.UnsupportedOperator, onnx_ad.UnrollTooLarge) as error:
            raise NotImplementedError(str(error)) from error
        onnx.checker.check_model(adjoint, full_check=_infers(model))
        # Cotangents and gradients have a last axis that counts the seeds.
        seeds = required_inputs(adjoint)[-len(ys) :]
        feeds |= {seed: cotangents[y][..., np.newaxis] for seed, y in zip(seeds, ys, strict=True)}
        results = Evaluator(adjoint, rounded=True).run(feeds)
        gradients = [results[name] for name in output_names(adjoint)[len(outputs) :]]
        return (
            {y: results[y] for y in outputs},
            {x: g[..., 0] if g.shape[-1:] == (1,) else g for x, g in zip(xs, gradients, strict=True)},
        )


def _infers(model: onnx.ModelProto) -> bool:
    """ONNX's shape inference rejects a few valid models. That must not count against their gradients."""
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True
