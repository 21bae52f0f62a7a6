"""Evaluation of ONNX models, accurate to float64 throughout.

The kernels follow the operators' specification and share nothing with the gradient rules.
"""

from gradcheck.oracle import ops as ops
from gradcheck.oracle.compiler import has_kernel
from gradcheck.oracle.evaluator import KINK_DRAWS, Evaluator, near_kink
from gradcheck.oracle.jitter import Jitter
from gradcheck.oracle.program import Frame, Observer, Step
from gradcheck.oracle.registry import KERNELS, apply_trait, forward, operators_that
from gradcheck.oracle.trace import Call, Dispute, OtherReading, Trace
from gradcheck.oracle.values import (
    ELEMENT_LIMIT,
    MAX_ELEMENTS,
    Array,
    LimitError,
    RuntimeValue,
    TooMuchError,
    each,
    from_proto,
    shared,
    tensors_of,
)

__all__ = [
    "ELEMENT_LIMIT",
    "KERNELS",
    "KINK_DRAWS",
    "MAX_ELEMENTS",
    "Array",
    "Call",
    "Dispute",
    "Evaluator",
    "Frame",
    "Jitter",
    "LimitError",
    "Observer",
    "OtherReading",
    "RuntimeValue",
    "Step",
    "TooMuchError",
    "Trace",
    "apply_trait",
    "each",
    "forward",
    "from_proto",
    "has_kernel",
    "near_kink",
    "operators_that",
    "shared",
    "tensors_of",
]
