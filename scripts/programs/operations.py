"""The operations of a program, for any library that reads like NumPy. Reductions are over rows."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Operations = dict[str, Callable[..., Any]]

# The iteration of `fixed_point` quarters its error, so this many steps exhaust any float type.
MOST_STEPS = 32


def operations_of(xp: Any) -> Operations:
    def softmax(x: Any) -> Any:
        powers = xp.exp(x - xp.amax(x, axis=1, keepdims=True))
        return powers / xp.sum(powers, axis=1, keepdims=True)

    def fixed_point(a: Any, tolerance: float) -> Any:
        """The y with y = a + sin(y) / 4, by an iteration that stops when it hardly moves."""
        y = a
        for _ in range(MOST_STEPS):
            y, previous = a + xp.sin(y) / 4, y
            if xp.amax(xp.abs(y - previous)) < tolerance:
                break
        return y

    named = ("sin", "tanh", "exp", "log", "sqrt", "abs", "maximum", "where")
    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "matmul")},
        **{name: getattr(xp, name) for name in named},
        "div": operator.truediv,
        "transpose": lambda x: x.T,
        "cast": lambda x, to: x.astype(to),
        "autocast_matmul": lambda a, b, via: (a.astype(via) @ b.astype(via)).astype(a.dtype),
        "sum": lambda x: xp.sum(x, axis=1, keepdims=True),
        "max": lambda x: xp.amax(x, axis=1, keepdims=True),
        "relu": lambda x: xp.where(x > 0, x, 0 * x),
        "clip": lambda x, low, high: xp.minimum(xp.maximum(x, low), high),
        "sort": lambda x: xp.sort(x, axis=1),
        "median": lambda x: xp.sort(x, axis=1)[:, middle(x.shape), None],
        "softmax": softmax,
        "solve": xp.linalg.solve,
        "fixed_point": fixed_point,
    }


def middle(shape: tuple[int, ...]) -> int:
    """The rank of a row's median: the lower of two, as in PyTorch."""
    return (shape[1] - 1) // 2


def _unsorted(g: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.take_along_axis(g, np.argsort(np.argsort(x, axis=1, kind="stable"), axis=1), axis=1)


def _through(via: np.dtype, x: np.ndarray) -> np.ndarray:
    return x.astype(via).astype(x.dtype)


# For NumPy: the operands' gradients, before broadcasting is undone, from the cotangent and the result.
VJPS: Operations = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "neg": lambda g, y, x: (-g,),
    "matmul": lambda g, y, a, b: (g @ b.T, a.T @ g),
    "sin": lambda g, y, x: (g * np.cos(x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "exp": lambda g, y, x: (g * y,),
    "log": lambda g, y, x: (g / x,),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "abs": lambda g, y, x: (g * np.sign(x),),
    "maximum": lambda g, y, a, b: (g * (a >= b), g * (a < b)),
    "where": lambda g, y, mask, a, b: (g, np.where(mask, g, 0), np.where(mask, 0, g)),
    "transpose": lambda g, y, x: (g.T,),
    "cast": lambda g, y, x, to: (g,),
    "autocast_matmul": lambda g, y, a, b, via: (
        _through(via, _through(via, g) @ _through(via, b).T),
        _through(via, _through(via, a).T @ _through(via, g)),
    ),
    "sum": lambda g, y, x: (g * np.ones_like(x),),
    "max": lambda g, y, x: (g * (x == y) / (x == y).sum(axis=1, keepdims=True).astype(x.dtype),),
    "relu": lambda g, y, x: (g * (x > 0),),
    "clip": lambda g, y, x, low, high: (g * (x == y), g * (x < low), g * (x > high)),
    "sort": lambda g, y, x: (_unsorted(g, x),),
    "median": lambda g, y, x: (_unsorted(g * (np.arange(x.shape[1]) == middle(x.shape)), x),),
    "softmax": lambda g, y, x: (y * (g - (g * y).sum(axis=1, keepdims=True)),),
    "solve": lambda g, y, a, b: (-np.linalg.solve(a.T, g) @ y.T, np.linalg.solve(a.T, g)),
    "fixed_point": lambda g, y, a, tolerance: (g / (1 - np.cos(y) / 4),),
}
