"""Random directions through some of a gradient's elements, and what one that agrees says of each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Findings, State
from gradcheck.numeric.function import Array, signed_uniform, typical
from gradcheck.numeric.probes import Direction, Part, step_scales
from gradcheck.numeric.projection import root_sum_square
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Scale

# Within a block each variable is weighted by its inverse gradient norm, up to this factor.
MOST_WEIGHT = 30.0
# No element counts for more in a direction than this many times the median.
_HEAVIEST = 4


@dataclass(frozen=True)
class Span:
    """Some elements of one variable; all of them if `indices` is `None`."""

    name: str
    size: int
    indices: Array | None = None

    @property
    def at(self) -> Array:
        return np.arange(self.size) if self.indices is None else self.indices

    @property
    def where(self) -> Array | slice:
        """The same as an index, which copies nothing for a whole variable."""
        return slice(None) if self.indices is None else self.indices

    def take(self, chosen: Array) -> "Span":
        indices = chosen if self.indices is None and chosen.dtype != bool else self.at[chosen]
        return Span(self.name, len(indices), indices)


Block = Sequence[Span]


class Sampler:
    """Draws directions for the variables whose `scales` the findings hold."""

    def __init__(self, differences: Differences, findings: Findings, seed: int) -> None:
        self.differences, self.function, self.findings = differences, differences.function, findings
        self.rng = np.random.default_rng([seed, 0, 1])

    def _norm(self, span: Span) -> float:
        return self.findings.scales[span.name].overall * self.function.scales[span.name] * span.size**0.5

    def _direction(self, block: Block) -> tuple[Direction, Scale]:
        """A random direction through a block, with the gradient's scale along it."""
        norms = [self._norm(span) for span in block]
        middle = sorted(norms)[len(norms) // 2]
        weights = [
            min(max(middle / norm, 1 / MOST_WEIGHT), MOST_WEIGHT) if norm and middle else 1 for norm in norms
        ]
        parts = []
        for span, weight in zip(block, weights, strict=True):
            at = span.where
            steps = step_scales(self.function, span.name, at)
            claimed = self.findings.gradients[span.name][at] * steps
            if heaviest := _HEAVIEST * typical(claimed):
                heavy = np.flatnonzero((claimed > heaviest) | (claimed < -heaviest))
                shrink = np.abs(claimed[heavy]) / heaviest
                steps[heavy] /= shrink
                claimed[heavy] /= shrink
            random = signed_uniform(self.rng, span.size)
            # Lean towards the claim, so that its slope is never near zero by chance, which would hide a
            # wrong factor.
            if 0 < (norm := root_sum_square(claimed)) < np.inf:
                claimed *= np.copysign(1.0, claimed @ random) / norm
                random += claimed
            random *= steps
            random *= weight
            parts.append(Part(span.name, at, random))
        sized = [(self.findings.scales[p.name], float(root_sum_square(p.weights))) for p in parts]
        along = [(scale.usual * length, scale.overall * length, length) for scale, length in sized]
        return parts, Scale(*map(max, zip(*along, strict=True)))

    def _error_of(self, slopes: Slopes, claimed: Array) -> Array:
        """How far claims may be off. By chance, the rounding of other elements hides about an eps."""
        return (
            slopes.excess(claimed)
            + slopes.bound
            + tolerance.storage(slopes.scale, self.differences.precision)
        )

    def _shares(self, direction: Direction) -> list[Array]:
        """What each element adds to the claimed slope."""
        return [np.abs(self.findings.gradients[part.name][part.indices] * part.weights) for part in direction]

    def _cover(self, direction: Direction, state: int, unseen: float, error: float) -> None:
        """Give a block's state to those of its elements whose flipped sign would move it by over `unseen`.

        Nor may the block's own `error` be what a fault of the resolution in that element would leave.
        """
        least = max(unseen / 2, error / (tolerance.PASSING_SHARE * self.differences.precision.resolution))
        shares = self._shares(direction)
        # A measurement of the whole says that its zeros are zero only if there is nothing else in it.
        zero = State.SKIPPED if any(map(np.any, shares)) else min(state, State.ZERO)
        for part, share in zip(direction, shares, strict=True):
            states = np.where(share > least, np.int8(state), np.int8(min(state, State.FAINT)))
            if (accepted := self.differences.accepted).atol:
                claims = np.abs(self.findings.gradients[part.name][part.indices])
                states[claims <= accepted.atol] = min(state, State.FAINT)
            states[share == 0] = zero
            self.findings.states[part.name][part.indices] = states
