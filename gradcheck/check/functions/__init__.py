"""Checking a Python function, on NumPy's, PyTorch's or JAX's arrays."""

from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.drop_in import DropInCall, Examine
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.subject import CheckOptions, FunctionSubject

__all__ = [
    "CheckOptions",
    "DropInCall",
    "Examine",
    "FlatFunction",
    "FunctionSubject",
    "flat_function",
    "jax_library",
]
