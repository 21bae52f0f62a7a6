"""The judge: holds claimed gradients against finite differences."""

from collections.abc import Mapping

import numpy as np

from gradcheck.numeric import wording
from gradcheck.numeric.blocks import Blocks
from gradcheck.numeric.elements import judge_elements
from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.gauge import Gauge
from gradcheck.numeric.patterns import describe_shape
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Elements
from gradcheck.numeric.scrutiny import Finding, Scale, generous_allowance
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tally import Tally
from gradcheck.numeric.ties import judge_ties
from gradcheck.result import Result

# Up to this many elements in all are judged one by one, if that touches no more than the budget. Among
# larger variables, one that takes no more probes than its blocks would is judged so too.
_SMALL, _TINY, _BUDGET = 512, 16, 2**21
# Elements measured to describe a fault in a large variable, if the budget pays for them.
_DESCRIBED = wording.MOST_KEPT


class Judge:
    """The verdict on any number of claims about one vector-Jacobian product.

    `precision` is that of the claims. What is measured for one claim is kept for the next.
    """

    def __init__(
        self, function: Function, cotangents: Mapping[str, Array], precision: Precision, seed: int = 0
    ) -> None:
        with np.errstate(all="ignore"):
            self._gauge = Gauge(function, cotangents, precision)
        self._function, self._seed = function, seed
        self._measured: dict[str, tuple[Elements, Slopes]] = {}

    def verdict(self, gradients: Mapping[str, Array], *, tainted: bool = False) -> Result:
        """Judge the gradients of some of the function's variables.

        `tainted` says that a value inside the function is not finite, so that NaN is no fault.
        """
        for name, gradient in gradients.items():
            if gradient.shape != (shape := self._function.point[name].shape):
                message = f"gradient of {name}: expected shape {list(shape)}, got {list(gradient.shape)}"
                pattern = describe_shape(shape, gradient.shape)
                return Result("fail", "shape", f"{message}\n{pattern}" if pattern else message)
        with np.errstate(all="ignore"):
            flat = {name: np.asarray(g, dtype=np.float64).reshape(-1) for name, g in gradients.items()}
            tally = Tally({name: gradient for name, gradient in flat.items() if gradient.size})
            tally.tainted = tainted
            self._judge(tally)
            if tally.fault:
                return wording.failure(self._gauge, tally, tally.fault, *self._surroundings(tally.fault))
            return wording.without_fault(self._gauge, tally)

    def expected(self, name: str) -> tuple[Array, Array, Array]:
        """A variable's gradient (NaN where it has none), its allowed error, and where it has kinks."""
        with np.errstate(all="ignore"):
            probes, slopes = self._elements(name)
            if len(probes):
                # These values get no second look, and plain differences are off where curvature jumps.
                slopes = self._gauge.climb(probes)[0]
            allowed = generous_allowance(self._gauge, probes, slopes) if len(probes) else slopes.bound
            tables = np.full((3, self._function.flat[name].size), np.nan)
            tables[:, probes.indices] = slopes.value, allowed, slopes.width
        value, allowed, width = tables.reshape(3, *self._function.point[name].shape)
        return np.asarray(value), np.asarray(allowed), np.asarray(width > 0)

    def _judge(self, tally: Tally) -> None:
        large = []
        for name, gradient in tally.gradients.items():
            if not self._is_small(name):
                large.append(name)
                continue
            probes, slopes = self._elements(name)
            tally.unjudged += gradient.size - len(probes)
            tally.scales[name] = Scale.measured(slopes)
            judge_elements(self._gauge, probes, slopes, tally)
        if large and not tally.fault:
            Blocks(self._gauge, tally, self._seed).judge(large)
        if tally.gradients and not tally.fault:
            judge_ties(self._gauge, tally)

    def _is_small(self, name: str) -> bool:
        flat, cost = self._function.flat, self._function.cost
        total = sum(map(len, flat.values()))
        if total <= _SMALL:
            return total * cost <= _BUDGET or total <= _TINY
        return len(flat[name]) <= _TINY and len(flat) * _TINY * cost <= _BUDGET

    def _elements(self, name: str) -> tuple[Elements, Slopes]:
        if name not in self._measured:
            probes = Elements(self._function, name, np.flatnonzero(np.isfinite(self._function.flat[name])))
            self._measured[name] = probes, self._gauge.measure(probes)
        return self._measured[name]

    def _surroundings(self, fault: Finding) -> tuple[Elements, Slopes]:
        """The slopes of the variable at fault, or of as many of its elements as are affordable."""
        name = fault.direction[0].name
        if name in self._measured:
            return self._measured[name]
        finite = np.flatnonzero(np.isfinite(self._function.flat[name]))
        count = min(_DESCRIBED, len(finite), 4 * _BUDGET // self._function.cost)
        chosen = np.random.default_rng(self._seed).choice(finite, count, replace=False)
        probes = Elements(self._function, name, np.sort(chosen))
        slopes, unsettled = self._gauge.glance(probes)
        slopes.value[unsettled] = np.nan
        return probes, slopes
