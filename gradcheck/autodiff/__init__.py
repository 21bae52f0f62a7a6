"""Reverse-mode differentiation of ONNX models, into standard operators."""

from gradcheck.autodiff.gradients import (
    GradientGraph,
    active_values,
    default_of,
    default_wrt,
    differentiate,
    gradient_graph,
)
from gradcheck.autodiff.lowering import lower

__all__ = [
    "GradientGraph",
    "active_values",
    "default_of",
    "default_wrt",
    "differentiate",
    "gradient_graph",
    "lower",
]
