"""Reverse-mode differentiation of ONNX models, into standard operators."""

from gradcheck.autodiff import optimizers  # noqa: F401 - registers their lowerings
from gradcheck.autodiff.cuts import warn_of_cuts
from gradcheck.autodiff.editable import EditableModel, Names
from gradcheck.autodiff.export import Argument, gradient_function, set_attributes, single_node_model
from gradcheck.autodiff.gradients import (
    active_values,
    default_of,
    default_wrt,
    differentiate,
    gradient_graph,
    reusing_graphs,
)
from gradcheck.autodiff.jacobians import hessian, jacobian, jvp
from gradcheck.autodiff.lowering import STRAIGHT_THROUGH_KEY, lower, passes_straight_through
from gradcheck.autodiff.support import OperatorSupport, operator_support

__all__ = [
    "STRAIGHT_THROUGH_KEY",
    "Argument",
    "EditableModel",
    "Names",
    "OperatorSupport",
    "active_values",
    "default_of",
    "default_wrt",
    "differentiate",
    "gradient_function",
    "gradient_graph",
    "hessian",
    "jacobian",
    "jvp",
    "lower",
    "operator_support",
    "passes_straight_through",
    "reusing_graphs",
    "set_attributes",
    "single_node_model",
    "warn_of_cuts",
]
