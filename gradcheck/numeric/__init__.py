"""Finite differences with error bounds, and how claims compare with them. It sets no status."""

from gradcheck.numeric.central import bends
from gradcheck.numeric.differences import FLOAT64_TARGET
from gradcheck.numeric.discrepancy import MOST_LISTED, TIE, Discrepancy, worst_element
from gradcheck.numeric.findings import State
from gradcheck.numeric.function import (
    JITTER_DRAWS,
    LEAST_JITTER,
    STENCIL,
    Array,
    Batch,
    Evaluate,
    Excuse,
    Function,
    batch_size,
    signed_uniform,
    typical,
)
from gradcheck.numeric.gradient import WITHIN_ROUNDING, Comparison, NumericGradient
from gradcheck.numeric.groups import VariableGroup, in_groups
from gradcheck.numeric.outputs import compare_output, output_allowance
from gradcheck.numeric.patterns import describe_shape
from gradcheck.numeric.precision import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    KINK_RADIUS,
    Precision,
    coarsest,
    is_float_dtype,
    precision_of,
)
from gradcheck.numeric.probes import LOCAL_STEP, Part, nudged, step_scales
from gradcheck.numeric.projection import draw_cotangents, root_sum_square
from gradcheck.numeric.reach import drowned_outputs, feeds
from gradcheck.numeric.screen import Effort
from gradcheck.numeric.tolerance import Accepted

__all__ = [
    "BFLOAT16",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "FLOAT64_TARGET",
    "JITTER_DRAWS",
    "KINK_RADIUS",
    "LEAST_JITTER",
    "LOCAL_STEP",
    "MOST_LISTED",
    "STENCIL",
    "TIE",
    "WITHIN_ROUNDING",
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
    "Part",
    "Precision",
    "State",
    "VariableGroup",
    "batch_size",
    "bends",
    "coarsest",
    "compare_output",
    "describe_shape",
    "draw_cotangents",
    "drowned_outputs",
    "feeds",
    "in_groups",
    "is_float_dtype",
    "nudged",
    "output_allowance",
    "precision_of",
    "root_sum_square",
    "signed_uniform",
    "step_scales",
    "tolerance",
    "typical",
    "worst_element",
]
