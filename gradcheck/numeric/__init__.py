"""Finite differences with error bounds, and the judge that holds a gradient against them."""

from gradcheck.numeric.function import Array, Batch, Evaluate, Function, batch_size
from gradcheck.numeric.judge import Judge
from gradcheck.numeric.outputs import compare_outputs, output_allowance
from gradcheck.numeric.precision import Precision, coarsest, is_float, precision_of
from gradcheck.numeric.projection import draw_cotangents

__all__ = [
    "Array",
    "Batch",
    "Evaluate",
    "Function",
    "Judge",
    "Precision",
    "batch_size",
    "coarsest",
    "compare_outputs",
    "draw_cotangents",
    "is_float",
    "output_allowance",
    "precision_of",
]
