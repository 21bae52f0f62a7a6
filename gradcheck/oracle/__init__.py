"""Evaluation of ONNX models, accurate to float64 throughout.

The kernels follow the operators' specification and share nothing with the gradient rules.
"""

from gradcheck.oracle import ops as ops
from gradcheck.oracle.evaluator import Evaluator, near_kink
from gradcheck.oracle.jitter import Jitter
from gradcheck.oracle.registry import forward
from gradcheck.oracle.values import LimitError, Value

__all__ = ["Evaluator", "Jitter", "LimitError", "Value", "forward", "near_kink"]
