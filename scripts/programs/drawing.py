"""Random programs. Each is of one kind: a hazard for the judge, between a few smooth steps."""

from collections.abc import Callable

import numpy as np

from programs.program import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Program, eps

# Few shapes, since JAX compiles each. The judge cuts an input of over 512 elements into blocks.
SHAPES, LARGE = ((3, 3), (2, 5)), (104, 5)


class Drawing:
    """A program in the making. Every step takes and gives a matrix of one shape, with values of about 1."""

    def __init__(self, rng: np.random.Generator, dtype: np.dtype, shape: tuple[int, int]) -> None:
        self.rng, self.dtype, self.shape, self.program = rng, dtype, shape, Program()
        self.add = self.program.add

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def normal(self) -> np.ndarray:
        return self.rng.normal(size=self.shape)

    def input(self, values: np.ndarray | None = None) -> str:
        return self.program.input(self.normal() if values is None else values, self.dtype)

    def weights(self) -> np.ndarray:
        columns = self.shape[1]
        return self.rng.normal(size=(columns, columns)) / np.sqrt(columns)

    def mask(self) -> str:
        """True somewhere in each row."""
        mask = self.rng.random(self.shape) < 0.5
        mask[np.arange(len(mask)), self.rng.integers(self.shape[1], size=len(mask))] = True
        return self.program.constant(mask, np.dtype(bool))

    def loss_of_digits(self) -> float:
        """A factor that costs up to half of the type's digits."""
        return eps(self.dtype) ** -self.rng.uniform(0.15, 0.5)

    def smooth(self, x: str, least: int = 0, most: int = 2) -> str:
        """Some smooth steps, which may read any earlier one or a new input."""
        add, earlier = self.add, [x]

        def other() -> str:
            if len(self.program.inputs) < 3 and self.rng.random() < 0.4:
                return self.program.input(self.normal(), self.program.dtype(x))
            return self.pick(*earlier)

        def above_one(x: str) -> str:
            return add("add", add("mul", x, x), 1)

        for _ in range(self.rng.integers(least, most + 1)):
            step = self.pick(
                lambda x: add("sin", x),
                lambda x: add("tanh", x),
                lambda x: add("exp", add("sin", x)),
                lambda x: add("log", above_one(x)),
                lambda x: add("sqrt", above_one(x)),
                lambda x: add("softmax", x),
                lambda x: add("matmul", x, self.weights()),
                lambda x: add("sub", x, add("mul", add("sum", x), 1 / self.shape[1])),
                lambda x: add("add", x, other()),
                lambda x: add("mul", x, other()),
                lambda x: add("div", other(), above_one(x)),
            )
            earlier.append(step(earlier[-1]))
        return earlier[-1]


def smooth(d: Drawing) -> list[str]:
    y = d.smooth(d.input(), 1, 4)
    return d.pick(lambda: [y], lambda: [d.add("sum", d.add("sin", y))], lambda: [y, d.smooth(y, 1, 1)])()


def casts(d: Drawing) -> list[str]:
    """A stretch in another type, narrower or wider, which may run beside the plain path."""
    x = d.smooth(d.input(), 0, 1)
    other = d.pick(*(dtype for dtype in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16) if dtype != d.dtype))
    inner = d.smooth(d.add("cast", x, to=other), 1, 2)
    if d.rng.random() < 1 / 3:
        return [inner]
    back = d.add("cast", inner, to=d.dtype)
    return [d.pick(lambda: back, lambda: d.add("add", x, d.add("mul", back, 0.1)))()]


def autocast(d: Drawing) -> list[str]:
    """Residual blocks whose products are taken in 16 bits."""
    x, via = d.smooth(d.input(), 0, 1), d.pick(FLOAT16, BFLOAT16)
    for _ in range(d.pick(1, 2)):
        weights = d.input(d.weights()) if d.pick(True, False) else d.weights()
        branch = d.smooth(d.add("autocast_matmul", x, weights, via=via), 0, 1)
        x = d.add("add", x, d.add("mul", branch, d.pick(1, 0.1, 0.01)))
    return [x]


def unrelated_pair(d: Drawing) -> list[str]:
    """A 16-bit input and output, which must not loosen the check of the others."""
    wide = d.smooth(d.input(), 1, 2)
    return [wide, d.smooth(d.program.input(d.normal(), d.pick(FLOAT16, BFLOAT16)), 1, 1)]


def ties(d: Drawing) -> list[str]:
    """Inputs on a grid, so that many are equal, zero or at a bound."""

    def on_grid() -> str:
        return d.input(np.where(d.rng.random(d.shape) < 0.6, np.round(2 * d.normal()) / 2, d.normal()))

    x = on_grid()
    return [d.smooth(_kink(d, d.pick(lambda: x, lambda: d.add("tanh", x))(), on_grid))]


def kinks(d: Drawing) -> list[str]:
    """The same operations at ordinary values, where only they themselves and rounding make ties."""
    y = _kink(d, d.smooth(d.input(), 0, 1), d.input)
    return [d.smooth(_kink(d, y, d.input) if d.pick(True, False) else y, 0, 1)]


def _kink(d: Drawing, x: str, another: Callable[[], str]) -> str:
    return d.pick(
        lambda: d.add(d.pick("relu", "abs", "sort"), x),
        lambda: d.add(d.pick("relu", "abs", "sort"), x),
        lambda: d.add("clip", x, -0.5, 1),
        lambda: d.add("maximum", x, another()),
        lambda: d.add("mul", d.add(d.pick("max", "median"), x), d.normal()),
        lambda: d.add("sub", x, d.add(d.pick("max", "median"), x)),
    )()


def masks(d: Drawing) -> list[str]:
    x, mask = d.smooth(d.input(), 0, 1), d.mask()
    low = d.pick(-np.inf, -np.inf, -1e4 if d.dtype == FLOAT16 else -1e9)
    masked = d.pick(
        lambda: d.add("where", mask, x, 0),
        lambda: d.add("where", mask, x, d.smooth(x, 1, 1)),
        lambda: d.add("softmax", d.add("where", mask, x, low)),
        lambda: d.add("softmax", d.add("add", x, np.where(d.program.constants[mask], 0, low))),
    )()
    return [d.smooth(masked)]


def solve(d: Drawing) -> list[str]:
    matrix = d.add("add", d.add("tanh", d.smooth(d.input(), 0, 1)), 4 * np.eye(d.shape[0]))
    return [d.add(d.pick("sin", "neg"), d.add("solve", matrix, d.input(d.normal()[:, :1])))]


def near_singular(d: Drawing) -> list[str]:
    left, _, right = np.linalg.svd(d.normal())
    matrix = left * np.geomspace(1, 1 / d.loss_of_digits(), d.shape[0]) @ right
    return [d.add("solve", d.input(matrix), d.input(d.normal()[:, :1]))]


def fixed_point(d: Drawing) -> list[str]:
    tolerance = d.pick(1e-5, 1e-6, 1e-8, 1e-10, 1e-12) if d.dtype == FLOAT64 else d.pick(1e-4, 1e-5)
    return [d.smooth(d.add("fixed_point", d.smooth(d.input(), 0, 1), tolerance=tolerance), 0, 1)]


def offsets(d: Drawing) -> list[str]:
    """A large number in the input, in the output, or added and taken away between them."""
    offset = float(np.round(d.loss_of_digits()))
    return [
        d.pick(
            lambda: d.add("add", d.smooth(d.input(), 1, 2), offset),
            lambda: d.smooth(d.add("sub", d.input(d.normal() + offset), offset), 1, 2),
            lambda: d.smooth(d.add("sub", d.add("add", d.smooth(d.input(), 0, 1), offset), offset), 1, 1),
            lambda: d.add(d.pick("softmax", "sin"), d.input(d.normal() + offset)),
        )()
    ]


def cancellation(d: Drawing) -> list[str]:
    add, factor = d.add, d.loss_of_digits()

    def quotient() -> str:
        x = d.smooth(d.input(), 0, 1)
        return add("mul", add("sub", add("sin", add("add", x, 1 / factor)), add("sin", x)), factor)

    def variance() -> str:
        x = d.input(d.normal() + np.sqrt(factor))
        mean = add("mul", add("sum", x), 1 / d.shape[1])
        return add("sub", add("mul", add("sum", add("mul", x, x)), 1 / d.shape[1]), add("mul", mean, mean))

    def root() -> str:
        x = d.input((1 + np.abs(d.normal())) * np.sqrt(factor) / 2)
        return add("sub", add("sqrt", add("add", add("mul", x, x), 1)), x)

    def saturated() -> str:
        return add("tanh", d.input(d.normal() * np.log(factor) / 2))

    return [d.pick(quotient, variance, root, saturated)()]


def scales(d: Drawing) -> list[str]:
    """Inputs and outputs from 1e-30 to 1e30, or over float16's range, with a gradient that the type holds."""
    decades = 3 if d.dtype == FLOAT16 else 30
    before = d.rng.uniform(-decades, decades)
    spread = np.inf if d.dtype == FLOAT64 else decades
    after = d.rng.uniform(max(-decades, before - spread), min(decades, before + spread))

    def rescaled() -> str:
        x = d.add("mul", d.input(d.normal() * 10**before), 10**-before)
        return d.add("mul", d.smooth(x, 1, 2), 10**after)

    def homogeneous() -> str:
        x = d.input(d.normal() * 10**before)
        return d.add(d.pick("relu", "abs", "max", "sort", "sum"), d.add("matmul", x, d.weights()))

    def each_its_own() -> str:
        return d.add(d.pick("log", "sqrt"), d.input(10 ** d.rng.uniform(-decades, decades, d.shape)))

    def small() -> str:
        return d.add(d.pick("sin", "tanh", "exp"), d.input(d.normal() * 10 ** -abs(before)))

    return [d.pick(rescaled, rescaled, homogeneous, each_its_own, small)()]


_WIDE = (FLOAT64, FLOAT32)
_ANY = (*_WIDE, *_WIDE, FLOAT16, BFLOAT16)
# Each kind with the types that it is drawn in. PyTorch, JAX and NumPy solve in no 16-bit type.
KINDS = {
    kind.__name__: (kind, dtypes)
    for kind, dtypes in [
        (smooth, _ANY),
        (casts, _ANY),
        (autocast, (FLOAT32,)),
        (unrelated_pair, _WIDE),
        (ties, _ANY),
        (kinks, _ANY),
        (masks, _ANY),
        (solve, _WIDE),
        (near_singular, _WIDE),
        (fixed_point, _WIDE),
        (offsets, _ANY),
        (cancellation, _ANY),
        (scales, _ANY),
    ]
}
_LARGE_SHARE = 0.03


def draw(rng: np.random.Generator) -> tuple[str, Program]:
    """A program, and the name of its kind."""
    name = list(KINDS)[rng.integers(len(KINDS))]
    kind, dtypes = KINDS[name]
    shape = LARGE if rng.random() < _LARGE_SHARE else SHAPES[rng.integers(len(SHAPES))]
    if kind in (solve, near_singular):
        shape = SHAPES[0]
    drawing = Drawing(rng, dtypes[rng.integers(len(dtypes))], shape)
    drawing.program.outputs = kind(drawing)
    return name, drawing.program
