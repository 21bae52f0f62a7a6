"""Reverse-mode differentiation of ONNX models, into standard operators."""

from gradcheck.autodiff import optimizers  # noqa: F401 - registers their lowerings
from gradcheck.autodiff.export import gradient_function
from gradcheck.autodiff.gradients import active_values, default_of, default_wrt, differentiate, gradient_graph
from gradcheck.autodiff.jacobians import hessian, jacobian, jvp
from gradcheck.autodiff.lowering import lower
from gradcheck.autodiff.support import OperatorSupport, operator_support

__all__ = [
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
]
