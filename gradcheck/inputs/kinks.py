"""Drawing inputs again while they lie within rounding of a kink."""

from collections.abc import Iterator
from contextlib import suppress

from onnx import ModelProto, helper

from gradcheck.errors import UnsupportedError
from gradcheck.inputs.given import Values
from gradcheck.numeric.precision import KINK_RADIUS, coarsest
from gradcheck.oracle import Evaluator, near_kink, tensors_of
from gradcheck.protos import all_nodes


def clear_of_kinks(model: ModelProto, inputs: Values, redraws: Iterator[Values]) -> Values:
    """The first draw that is clear in the coarsest type that is fed or cast to, or else the last."""
    casts = (it for node in all_nodes(model.graph) if node.op_type == "Cast" for it in node.attribute)
    dtypes = [helper.tensor_dtype_to_np_dtype(it.i) for it in casts if it.name == "to"]
    margin = KINK_RADIUS * coarsest(dtypes + [x.dtype for x in tensors_of(inputs.values())]).eps
    with suppress(UnsupportedError):  # The check itself reports the operator that has no forward.
        evaluator = Evaluator(model)
        while near_kink(evaluator, inputs, margin) and (redraw := next(redraws, None)):
            inputs = redraw
    return inputs
