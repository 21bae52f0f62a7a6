"""Evaluation of ONNX models, accurate to float64 throughout.

The kernels follow the operators' specification and share nothing with the gradient rules.
"""

from gradcheck.oracle import ops as ops
from gradcheck.oracle.evaluator import Evaluator, near_kink
from gradcheck.oracle.jitter import Jitter
from gradcheck.oracle.program import Frame, Observer, Step
from gradcheck.oracle.registry import forward, operators_that
from gradcheck.oracle.trace import Call, Dispute, OtherReading, Trace
from gradcheck.oracle.values import LimitError, RuntimeValue, tensors_of

__all__ = [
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
    "Trace",
    "forward",
    "near_kink",
    "operators_that",
    "tensors_of",
]
