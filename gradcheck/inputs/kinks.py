"""Drawing inputs again while they lie within rounding of a kink."""

from collections.abc import Iterator
from contextlib import suppress

from onnx import ModelProto, helper

from gradcheck.errors import UnsupportedError
from gradcheck.inputs.given import RuntimeValues
from gradcheck.numeric import KINK_RADIUS, coarsest
from gradcheck.oracle import Evaluator, near_kink, tensors_of
from gradcheck.protos import all_nodes


def kink_margin(model: ModelProto, inputs: RuntimeValues) -> float:
    """The relative distance to keep: the rounding of the coarsest type that is fed or cast to."""
    casts = (
        attribute for node in all_nodes(model.graph) if node.op_type == "Cast" for attribute in node.attribute
    )
    dtypes = [helper.tensor_dtype_to_np_dtype(cast.i) for cast in casts if cast.name == "to"]
    return KINK_RADIUS * coarsest(dtypes + [x.dtype for x in tensors_of(inputs.values())]).eps


def clear_of_kinks(
    model: ModelProto, inputs: RuntimeValues, redraws: Iterator[RuntimeValues]
) -> RuntimeValues:
    """The first draw that is clear, or else the last."""
    margin = kink_margin(model, inputs)
    with suppress(UnsupportedError):  # The check itself reports the operator that has no forward.
        evaluator = Evaluator(model)
        while near_kink(evaluator, inputs, margin) and (redraw := next(redraws, None)):
            inputs = redraw
    return inputs
