"""Comparing large gradients along random directions, narrowing to the element on failure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import FLOAT64_TARGET, Differences
from gradcheck.numeric.elements import compare_elements
from gradcheck.numeric.findings import Finding, Findings, State
from gradcheck.numeric.function import typical
from gradcheck.numeric.precision import FLOAT32
from gradcheck.numeric.probes import Directions, Elements, Probes
from gradcheck.numeric.sampler import MOST_WEIGHT, Block, Sampler, Span
from gradcheck.numeric.second_look import GROSS, first_look, second_look, with_cancellation, without_ladder
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Scale
from gradcheck.progress import counted

# A block hides a lone fault in the rounding of its other elements, so a variable is cut into as many as
# this budget of touched elements pays for.
_MOST_BLOCKS, _BLOCK_BUDGET = 16, 2**19
# 16-bit types round so much more that they get this many times the blocks, on a budget of its square.
_NARROW_TYPES = 8
# When even one block per variable is too dear, variables of like gradient size share this many.
_SHARED_BLOCKS = 8
# Blocks with a kink or a jump are split and sampled for this many touched elements, counting one
# evaluation per probe, but for at least and at most so many probes.
_ROUGH_BUDGET, _LEAST_PROBES, _MOST_PROBES = 2**20, 16, 256
# Blocks that pass only on a second look are searched for a lone fault, this often and up to this cost.
_SEARCHES, _SEARCH_COST = 2, 2**22
# Under this many elements to an evaluation, a search can afford the ladder.
_CHEAP = 2**14
# A split makes this many pieces, and a piece this small is compared element by element.
_PIECES, _SMALL = 4, 8
# A block up to this size fails only by one of its elements.
_AFFORDABLE = 64


class Blocks(Sampler):
    """Compares the gradients of some large variables with a bounded number of evaluations."""

    def __init__(self, differences: Differences, findings: Findings, seed: int) -> None:
        super().__init__(differences, findings, seed)
        self._typical = 0.0
        """The typical size of a gradient. One far below it may be all rounding, and misleads a search."""
        self.searches = _SEARCHES if self.function.cost <= _SEARCH_COST or findings.is_suspected else 0
        self.budget = int(np.clip(_ROUGH_BUDGET // self.function.cost, _LEAST_PROBES, _MOST_PROBES))

    def compare(self, names: Sequence[str]) -> None:
        """Add these variables to the findings."""
        for name in names:
            self.findings.scales[name] = Scale.of(self.findings.gradients[name])
        self._typical = typical(np.array([self.findings.scales[name].overall for name in names]))
        spans = [span for name in names if (span := self._movable(name)).size]
        blocks = self._deal(spans) if spans else []
        while blocks:
            # Cheap blocks are measured together, and costly ones in turn, so that a fault ends the work.
            batches = [[block] for block in blocks] if self.function.is_costly else [blocks]
            rough = [
                block
                for batch in counted("measuring block", batches)
                if self._goes_on(batch[0])
                for block in self._compare(batch)
            ]
            share = max(1, self.budget // max(1, len(rough)))
            blocks = [
                piece for block in rough if self._goes_on(block) for piece in self._refine(block, share)
            ]

    def _sorted(self, spans: Sequence[Span], count: int) -> list[Block]:
        """Elements of like size go together, so that large ones do not drown the small. Zeros stand apart."""
        blocks: list[Block] = []
        for span in spans:
            claims = self.findings.gradients[span.name][span.where]
            pieces = [np.flatnonzero(claims == 0)]
            if (others := np.flatnonzero(claims)).size:
                cuts = np.arange(1, count) * others.size // count
                order = np.argpartition(np.abs(claims[others]), [0, *cuts])
                pieces += [others[np.sort(piece)] for piece in np.split(order, cuts)]
            # The largest come first, since a fault in a small element looks like mere imprecision.
            blocks += [[span.take(at)] for at in reversed(pieces) if at.size]
        return blocks

    def _goes_on(self, block: Block) -> bool:
        return not self.findings.is_over(block[0].name)

    def _movable(self, name: str) -> Span:
        """The elements that a direction can move. Claims that are not finite are compared here."""
        span = Span(name, self.function.flat[name].size)
        finite = self.findings.in_question(name, self.function.flat[name])
        claimed = np.isfinite(self.findings.gradients[name])
        if finite.all() and claimed.all():
            return span
        if self._goes_on([span]):
            self._sample(span.take(finite & ~claimed), self.budget)
        return span.take(finite & claimed)

    def _deal(self, spans: list[Span]) -> list[Block]:
        more = _NARROW_TYPES if self.differences.precision.eps > FLOAT32.eps else 1
        count = min(more * _MOST_BLOCKS, more**2 * _BLOCK_BUDGET // (self.function.cost * len(spans)))
        if count > 1:
            return self._sorted(spans, count)
        return self._shared(spans)

    def _shared(self, spans: Sequence[Span]) -> list[Block]:
        """Variables share a block only if weighting keeps each from being drowned. Zeros stand apart."""
        claims = self.findings.gradients
        zeros = [
            span.take(at) for span in spans if (at := np.flatnonzero(claims[span.name][span.where] == 0)).size
        ]
        spans = sorted(filter(self._norm, spans), key=self._norm)
        blocks: list[list[Span]] = []
        for group in np.array_split(np.arange(len(spans)), _SHARED_BLOCKS):
            for index in group:
                if index == group[0] or self._norm(spans[index]) > MOST_WEIGHT * self._norm(blocks[-1][0]):
                    blocks.append([])
                blocks[-1].append(spans[index])
        # Large gradients are measured best, so a fault shows soonest in them.
        return [*blocks[::-1], zeros] if zeros else [*blocks[::-1]]

    def _compare(self, blocks: Sequence[Block]) -> Iterator[Block]:
        """Compare blocks as wholes, and yield those that hold a kink or a point without a slope."""
        precision = self.differences.precision
        directions, scales = zip(*map(self._direction, blocks), strict=True)
        probes = Directions(self.function, directions)
        claimed, references = (
            probes.slopes_of(self.findings.gradients),
            np.array([scale.reference for scale in scales]),
        )
        if self.function.is_costly:  # A match confirms even a slope that is not settled.
            slopes, rest = self.differences.glance(probes)
            rest = rest[first_look(slopes, claimed, references, precision)[rest] == State.SKIPPED]
            if rest.size:
                slopes.fill(rest, self.differences.climb(probes.select(rest))[0])
        else:
            slopes = self.differences.measure(probes)
        states = first_look(slopes, claimed, references, precision)
        allowed = tolerance.first_look(slopes, precision)
        for row, block in enumerate(blocks):
            if not self._goes_on(block):
                return
            rows = np.array([row])
            if np.isnan(slopes.value[row]) or slopes.width[row] > 0:
                yield block
            elif states[row] == State.SKIPPED:
                if not self._look_again(block, probes.select(rows), slopes.select(rows), scales[row]):
                    yield block
            else:
                # Only a search, and an element's own digits, tell a small flipped sign from rounding.
                if not self.searches or precision > FLOAT32:
                    part = probes.select(rows), without_ladder(slopes.select(rows), scales[row]), scales[row]
                    allowed[row] = with_cancellation(self.differences, *part)[0]
                self._cover(
                    directions[row],
                    states[row],
                    allowed[row] + slopes.distance(claimed)[row],
                    self._error_of(slopes, claimed)[row],
                )
                if self.findings.lean(slopes.select(rows), claimed[rows], references[row], precision):
                    self._search(block)

    def _search(self, block: Block) -> None:
        """An error that is accepted in a whole block may be one element's, in which it is not."""
        if self.searches:
            self.searches -= 1
            if (element := self._narrow(block)).is_fault:
                self.findings.note(element)

    def _look_again(self, block: Block, probe: Probes, slopes: Slopes, scale: Scale) -> bool:
        """Give a suspect block its second look, and say whether that settled it."""
        scale, precision = _without_noise(scale, slopes), self.differences.precision
        # A gross error is nearly always some element's, which is far cheaper to confirm than a whole block's.
        excess = slopes.excess(probe.slopes_of(self.findings.gradients))[0]
        is_gross = self.function.is_costly and excess > GROSS * tolerance.first_look(slopes, precision)[0]
        if is_gross and (element := self._element(self._largest(self._worst_span(block)))).is_fault:
            self.findings.note(element)
            return True
        self.findings.lean(slopes, probe.slopes_of(self.findings.gradients), scale.reference, precision)
        (whole,) = second_look(self.differences, probe, slopes, self.findings.gradients, scale)
        if whole.state == State.NO_SLOPE:
            return False
        # What rounding could explain in a block may still be one element's fault, so a few are searched.
        plain = max(tolerance.first_look(slopes, self.differences.precision)[0], FLOAT64_TARGET * scale.usual)
        suspect = scale.overall and abs(whole.claimed - whole.expected) > plain
        # One doubt is enough to name. Only a possible fault is worth more searches than that.
        named = whole.kind == "vague" and self.findings.doubt is not None
        if (whole.kind != "agrees" and not named) or (self.searches and suspect):
            self.searches = max(0, self.searches - 1)
            element = self._narrow(block)
            if element.kind == "agrees" and element.width > 0:
                return False
            if (
                element.kind == "agrees"
                and whole.is_fault
                and len(block) == 1
                and block[0].size <= _AFFORDABLE
            ):
                self._sample(block[0], _AFFORDABLE)  # Its elements know their own conditioning best.
                return True
            # An element that is off counts as it would in a small gradient, though its block may agree.
            is_off = element.kind != "agrees" and not element.cause
            if element.is_fault or (
                is_off if whole.kind == "agrees" else element.cause or element.kind == whole.kind
            ):
                self.findings.note(element)
                return True
        if whole.kind == "agrees" and scale.overall:
            error = self._error_of(slopes, np.array([whole.claimed]))[0]
            self._cover(
                whole.direction, whole.state, whole.allowed + abs(whole.claimed - whole.expected), error
            )
        else:
            self.findings.note(whole)
        return True

    def _narrow(self, block: Block) -> Finding:
        """Follow the largest error down to one element."""
        block = [self._worst_span(block)]
        is_dear = self.function.is_costly or self.function.is_opaque
        if is_dear and (element := self._element(self._largest(block[0]))).is_fault:
            return element
        while block[0].size > 1:
            block = max(_split(block), key=self._error)
        return self._element(block[0])

    def _worst_span(self, block: Block) -> Span:
        while len(block) > 1:
            block = max(_split(block), key=self._error)
        return block[0]

    def _largest(self, span: Span) -> Span:
        """Most faults touch every element, and then the largest one saves the search."""
        return span.take(np.array([np.abs(self.findings.gradients[span.name][span.at]).argmax()]))

    def _element(self, span: Span) -> Finding:
        probe, scale = Elements(self.function, span.name, span.at), self.findings.scales[span.name]
        slopes = self.differences.measure(probe)
        if scale.overall < self.differences.precision.resolution * self._typical:
            scale = _without_noise(scale, slopes)
        return second_look(self.differences, probe, slopes, self.findings.gradients, scale)[0]

    def _error(self, block: Block) -> float:
        direction, scale = self._direction(block)
        probe = Directions(self.function, [direction])
        slopes, unsettled = self.differences.glance(probe)
        # An estimate is enough to choose a piece, unless the ladder is cheap.
        if np.isnan(slopes.value[0]) or (unsettled.size and self.function.cost < _CHEAP):
            slopes = self.differences.measure(probe)
        excess = slopes.distance(probe.slopes_of(self.findings.gradients)) - slopes.bound
        size = max(
            scale.overall,
            slopes.scale[0],
            self.differences.precision.resolution * self._typical * scale.identity,
        )
        return float(np.nan_to_num(excess[0] / (size or scale.identity)))

    def _refine(self, block: Block, share: int) -> list[Block]:
        """Split a block that holds a kink or a jump, or sample it once splitting cannot help."""
        span = block[0]
        if len(block) > 1:
            return _split(block)
        values = self.function.flat[span.name][span.at]
        order = np.argsort(values, kind="stable")
        equal = np.diff(values[order]) == 0
        # Kinks sit at repeated values, such as zeros and ties, far more often than anywhere else.
        repeated = np.append(equal, False) | np.insert(equal, 0, False)
        if repeated.any() and not repeated.all():
            return [[span.take(order[repeated])], [span.take(order[~repeated])]]
        if span.size <= _SMALL or repeated.all() or self.budget <= 0:
            self._sample(span, max(share, _SMALL) if self.budget > 0 else 1)
            return []
        self.budget -= _PIECES
        return _split([span.take(order)])

    def _sample(self, span: Span, count: int) -> None:
        """Compare some elements of a span one by one: those with the extreme claims, and random others."""
        if not span.size:
            return
        order = np.argsort(self.findings.gradients[span.name][span.at])
        chosen = np.concatenate([order[[0, -1]], self.rng.permutation(span.size)[:count]])
        probes = Elements(self.function, span.name, span.take(np.unique(chosen)).at)
        self.budget -= len(probes)
        compare_elements(self.differences, probes, self.differences.measure(probes), self.findings)


def _without_noise(scale: Scale, slopes: Slopes) -> Scale:
    """Where the gradient is zero, claims of rounding noise are no measure of its scale."""
    return scale if Scale.measured(slopes).overall else replace(scale, usual=0.0, overall=0.0)


def _split(block: Block) -> list[Block]:
    if len(block) > 1:
        groups = np.array_split(np.arange(len(block)), min(_PIECES, len(block)))
        return [[block[index] for index in group] for group in groups]
    (span,) = block
    return [[Span(span.name, len(at), at)] for at in np.array_split(span.at, min(_PIECES, span.size))]
