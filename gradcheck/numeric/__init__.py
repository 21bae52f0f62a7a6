"""Finite differences with error bounds, and how claims compare with them. It sets no status."""

from gradcheck.numeric.discrepancy import Discrepancy
from gradcheck.numeric.findings import State
from gradcheck.numeric.function import Array, Batch, Evaluate, Excuse, Function, batch_size, signed_uniform
from gradcheck.numeric.gradient import Comparison, NumericGradient
from gradcheck.numeric.outputs import compare_output, output_allowance
from gradcheck.numeric.precision import Precision, coarsest, is_float_dtype, precision_of
from gradcheck.numeric.projection import draw_cotangents
from gradcheck.numeric.screen import Effort
from gradcheck.numeric.tolerance import Accepted

__all__ = [
    "Accepted",
    "Array",
    "Batch",
    "Comparison",
    "Discrepancy",
    "Effort",
    "Evaluate",
    "Excuse",
    "Function",
    "NumericGradient",
    "Precision",
    "State",
    "batch_size",
    "coarsest",
    "compare_output",
    "draw_cotangents",
    "is_float_dtype",
    "output_allowance",
    "precision_of",
    "signed_uniform",
]
