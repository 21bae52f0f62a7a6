"""Right and wrong gradients for the judge's benchmark, written once for NumPy, PyTorch and JAX."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Formula = Callable[..., Any]


@dataclass(frozen=True)
class Problem:
    """`fn(xp, x)` and its claimed `vjp(xp, g, x)`, where `xp` is an array library."""

    name: str
    fn: Formula
    vjp: Formula
    x: np.ndarray
    hard: bool = False
    right: bool = True


def _softmax(xp, x):
    e = xp.exp(x - xp.amax(x, -1)[..., None])
    return e / e.sum(-1)[..., None]


def _softmax_vjp(xp, g, x):
    y = _softmax(xp, x)
    return y * (g - (g * y).sum(-1)[..., None])


def _standardise(xp, x):
    centred = x - x.mean(-1)[..., None]
    return centred / xp.sqrt((centred * centred).mean(-1)[..., None])


def _standardise_vjp(xp, g, x):
    y, centred = _standardise(xp, x), x - x.mean(-1)[..., None]
    deviation = xp.sqrt((centred * centred).mean(-1)[..., None])
    return (g - g.mean(-1)[..., None] - y * (g * y).mean(-1)[..., None]) / deviation


def _relu(xp, x):
    return x * (x > 0)


def _max(xp, x):
    return xp.amax(x, -1)


def _winners(xp, x):
    return xp.ones_like(x) * (x == _max(xp, x)[..., None])


def _max_vjp(xp, g, x):
    return g[..., None] * _winners(xp, x) / _winners(xp, x).sum(-1)[..., None]


def _gram_vjp(xp, g, x):
    return x @ (g + g.T)


TANH = (lambda xp, x: xp.tanh(x), lambda xp, g, x: g * (1 - xp.tanh(x) ** 2))
SIN = (lambda xp, x: xp.sin(x), lambda xp, g, x: g * xp.cos(x))
EXP = (lambda xp, x: xp.exp(x), lambda xp, g, x: g * xp.exp(x))
LOG = (lambda xp, x: xp.log(x), lambda xp, g, x: g / x)
SQUARE = (lambda xp, x: x * x, lambda xp, g, x: 2 * g * x)
RELU = (_relu, lambda xp, g, x: g * (x > 0))
SHIFTED_ABS = (lambda xp, x: abs(x - 1), lambda xp, g, x: g * xp.sign(x - 1))

ORDINARY = {
    "tanh": TANH,
    "sin": SIN,
    "exp": EXP,
    "cube": (lambda xp, x: x**3, lambda xp, g, x: 3 * g * x * x),
    "softplus": (lambda xp, x: xp.log1p(xp.exp(x)), lambda xp, g, x: g / (1 + xp.exp(-x))),
    "relu": RELU,
    "softmax": (_softmax, _softmax_vjp),
    "standardise": (_standardise, _standardise_vjp),
    "row-max": (_max, _max_vjp),
    "gram": (lambda xp, x: x.T @ x, _gram_vjp),
    "sum-of-squares": (lambda xp, x: (x * x).sum(), lambda xp, g, x: 2 * g * x),
}
SHAPES = ((3, 4), (10, 10), (40, 25))
DTYPES = (np.float32, np.float64)


def _hard(rng: np.random.Generator) -> dict[str, tuple[Formula, Formula, np.ndarray]]:
    def draw(low: float = -2, high: float = 2) -> np.ndarray:
        return rng.uniform(low, high, (3, 4))

    signs = np.sign(draw())
    ties = np.array([[1, 1, 0.5, -1], [0.3, 2, 2, 2], [0.1, 0.2, 0.7, 0.4]])
    return {
        "at-a-kink": (*RELU, draw() * (np.arange(4) % 2)),
        "near-a-kink": (*RELU, signs * 1e-7 * draw(1, 2)),
        "near-a-shifted-kink": (*SHIFTED_ABS, 1 + signs * 1e-5 * draw(1, 2)),
        "ties": (_max, _max_vjp, ties),
        "log-near-zero": (*LOG, 1e-7 * draw(1, 2)),
        "log-over-decades": (*LOG, 10 ** draw(-7, 3)),
        "root-near-zero": (
            lambda xp, x: xp.sqrt(x),
            lambda xp, g, x: g / (2 * xp.sqrt(x)),
            1e-9 * draw(1, 2),
        ),
        "asin-near-one": (
            lambda xp, x: xp.arcsin(x),
            lambda xp, g, x: g / xp.sqrt((1 - x) * (1 + x)),
            1 - 1e-5 * draw(1, 2),
        ),
        "huge-inputs": (*SQUARE, 1e12 * draw()),
        "sine-of-huge-inputs": (*SIN, 1e5 * draw()),
        "tiny-inputs": (*EXP, 1e-12 * draw()),
        "huge-offset": (lambda xp, x: 1e7 + xp.sin(x), SIN[1], draw()),
        "fast-oscillation": (
            lambda xp, x: xp.sin(4096 * x),
            lambda xp, g, x: 4096 * g * xp.cos(4096 * x),
            draw(),
        ),
        "small-gradient": (lambda xp, x: 1e-9 * xp.sin(x), lambda xp, g, x: 1e-9 * g * xp.cos(x), draw()),
        "small-tail": (*EXP, draw(-22, -18)),
        "partly-saturated": (*TANH, draw() * np.array([1, 1, 8, 20])),
        "large-logits": (_softmax, _softmax_vjp, 100 + draw()),
        "zero-slope": (*SQUARE, draw() * (np.arange(4) % 2)),
        "beside-a-jump": (lambda xp, x: x + xp.floor(x), lambda xp, g, x: g, 2 + signs * 1e-5 * draw(1, 2)),
    }


def _scaled(factor: float) -> Callable[[Formula], Formula]:
    return lambda vjp: lambda xp, g, x: factor * vjp(xp, g, x)


def _one_element_off(problem: Problem) -> Formula:
    """One element is 1 % off: the middle one of those with a gradient."""

    def vjp(xp, g, x):
        gradient = problem.vjp(xp, g, x)
        factors = np.ones(problem.x.size, problem.x.dtype)
        live = np.flatnonzero(problem.vjp(np, _probe(problem), problem.x))
        factors[live[len(live) // 2]] = 1.01
        return gradient * xp.asarray(factors.reshape(problem.x.shape))

    return vjp


def _probe(problem: Problem) -> np.ndarray:
    return np.asarray(np.random.default_rng(0).standard_normal(np.shape(problem.fn(np, problem.x))))


def _faults(problem: Problem) -> dict[str, Formula]:
    vjp = problem.vjp
    return {
        "slightly-off": _scaled(1 + (1e-8 if problem.x.dtype == np.float64 else 1e-4))(vjp),
        "one-element": _one_element_off(problem),
        "unsigned-cotangent": lambda xp, g, x: vjp(xp, abs(g), x),
        "sign": _scaled(-1)(vjp),
        "squared-cotangent": lambda xp, g, x: vjp(xp, g * g, x),
    }


def problems(seed: int = 0) -> Iterator[Problem]:
    """Each right gradient, followed by its wrong twins."""
    rng = np.random.default_rng(seed)
    turn = 0
    for dtype in DTYPES:
        for shape in SHAPES:
            for name, (fn, vjp) in ORDINARY.items():
                label = f"{name}/{np.dtype(dtype).name}/{np.prod(shape)}"
                yield (problem := Problem(label, fn, vjp, rng.standard_normal(shape).astype(dtype)))
                faults = list(_faults(problem).items())
                for fault, wrong in (faults[turn % len(faults)], faults[(turn + 1) % len(faults)]):
                    yield replace(problem, name=f"{label}/{fault}", vjp=wrong, right=False)
                turn += 1
        for name, (fn, vjp, x) in _hard(rng).items():
            label = f"{name}/{np.dtype(dtype).name}"
            yield (problem := Problem(label, fn, vjp, x.astype(dtype), hard=True))
            yield replace(problem, name=f"{label}/5-percent-off", vjp=_scaled(1.05)(vjp), right=False)
            if name == "ties":
                twice = lambda xp, g, x: g[..., None] * _winners(xp, x)  # noqa: E731
                yield replace(problem, name=f"{label}/counted-twice", vjp=twice, right=False)
            if name == "at-a-kink":
                steep = lambda xp, g, x: g * (x > 0) + 2 * g * (x == 0)  # noqa: E731
                yield replace(problem, name=f"{label}/no-subgradient", vjp=steep, right=False)
    x = rng.standard_normal((3, 4))
    third = float(np.float32(1 / 3))
    yield Problem("float32-constant", lambda xp, x: x / 3, lambda xp, g, x: g * third, x, True, False)
