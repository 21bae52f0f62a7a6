"""Searching for inputs that a model can take: change a draw, and keep the change unless it is worse."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.errors import InputError
from gradcheck.inputs.draws import BROKEN, FLAT, NOT_FINITE, ODD, Draw, DrawRunner
from gradcheck.inputs.kinks import kink_margin
from gradcheck.inputs.missing import DOMAINS, MOST_AXES, MissingInputs
from gradcheck.oracle import RuntimeValue
from gradcheck.progress import announce

# Free sizes are made equal if distinct ones do not run: small, and then as image networks need them.
_EQUAL_SIZES = (3, 32, 224)
# Further sizes to guess: short axes, and the sides of small images. None may exceed a batch of 100 images.
_GUESSES, _MOST_GUESSED = (1, 2, 3, 4, 5, 6, 8, 16, 28, 32, 64), 2**24
# Each stage of the search may do this much work. A draw counts for no less and no more than these, so a real
# model gets 16 draws, half the cost of its check, and a tiny one 2,048.
_MOST_WORK, _DRAW_WORK = 2**28, (2**17, 2**24)
# But one that makes the model costlier counts for this share of what it adds, so 4 huge ones end a stage.
_ADDED_SHARE = 1 / 4
# Testing a draw for kinks takes several runs, so a real model gets 4 such draws.
_KINK_WORK = 4 * _DRAW_WORK[1]
# A change for the worse is followed this often, to leave a dead end. Most searches are over before the first.
_ESCAPES = 1 / 200
# Few floats get this many draws. Many get one in each domain: they are always near a kink, and seldom flat.
_FLOAT_DRAWS, _FEW_FLOATS = 24, 2048


class Search:
    def __init__(
        self, model: onnx.ModelProto, given: dict[str, RuntimeValue], missing: MissingInputs
    ) -> None:
        self.model, self.given, self.missing, self.rng = model, given, missing, missing.rng
        self.runner = DrawRunner(model, given, missing)
        with_role = {name for reader in self.runner.readers for *_, name in reader.roles}
        self.floats = [name for name in missing.floats if name not in with_role]
        self.settings = [name for name in missing.types if name not in self.floats]
        self.stale: set[str] | None = None  # What no draw changes is wrongly declared, and not our doing.
        self.draws = 0

    def inputs(self) -> dict[str, RuntimeValue]:
        names = list(self.missing.types)
        best = self._tried(Draw(self.missing.sizes(), dict.fromkeys(names, 0), {}), names)
        if best.sizes or self.settings:
            best = self._fitted(best)
        attempts = range(1, _FLOAT_DRAWS if self._is_small(best) else len(DOMAINS))
        for attempt, _ in zip(attempts, self._budget(), strict=False):
            if any(best.flaws[NOT_FINITE:]) or (self.floats and (best.flaws[BROKEN] or best.flaws[ODD])):
                domains = dict.fromkeys(names, attempt) if attempt < len(DOMAINS) else self._some(names)
                draw = self._tried(replace(best, domains=best.domains | domains), domains)
                best = min(best, draw, key=self._badness)
        if causes := [cause for cause in best.causes if cause not in (self.stale or ())]:
            advice = "pass them as inputs" + (", or set their dimensions" if best.sizes else "")
            raise InputError(f"no generated values for {', '.join(names)} fit ({causes[0]}); {advice}")
        if self.floats and self._is_small(best):
            best = self._clear_of_kinks(best)
        return self.given | best.values

    def _budget(self, most: int = _DRAW_WORK[1]) -> Iterator[float]:
        """The work that is left of one stage, before each of its attempts."""
        runner, left = self.runner, float(_MOST_WORK)
        while left > 0:
            work, added = runner.work, runner.added
            yield left
            left -= max(_DRAW_WORK[0], min(runner.work - work, most), _ADDED_SHARE * (runner.added - added))

    def _clear_of_kinks(self, best: Draw) -> Draw:
        """The first draw of the floats that is clear and no worse, or else the last that is no worse."""
        margin, chosen, draw = kink_margin(self.model, self.given | best.values), best, best
        for attempt, _ in zip(range(1 + _FLOAT_DRAWS), self._budget(_KINK_WORK), strict=False):
            if attempt:
                draw = self._tried(best, self.floats)
            if draw.flaws <= best.flaws:
                chosen = draw
                if not self.runner.is_near_kink(draw, margin):
                    break
        return chosen

    def _fitted(self, best: Draw) -> Draw:
        """With the best sizes and settings that can be found."""
        for size in _EQUAL_SIZES:
            if best.sizes and (best.flaws[BROKEN] or best.flaws[ODD]):
                draw = self._resized(best, self.missing.sizes(size))
                best = draw if not draw.flaws[BROKEN] and draw.flaws < best.flaws else best
        current = best
        for left in self._budget():
            if not any(best.flaws[:NOT_FINITE]):
                break
            resize = best.sizes and (not self.settings or self.rng.integers(2))
            # A size of 1 comes late: the oracle broadcasts it even where the standard does not.
            least = 2 if current.flaws[BROKEN] and left > _MOST_WORK / 2 else 1
            draw = (
                self._resized(current, self._other_sizes(current, least)) if resize else self._reset(current)
            )
            current = draw if self.rng.random() < _ESCAPES else min(draw, current, key=self._badness)
            best = min(best, current, key=self._badness)
        return best

    def _is_small(self, draw: Draw) -> bool:
        return self.missing.elements(draw.sizes) <= _FEW_FLOATS

    def _badness(self, draw: Draw) -> list[int]:
        return [*draw.flaws, max(self.missing.elements(draw.sizes), _FEW_FLOATS)]

    def _some(self, names: list[str]) -> dict[str, int]:
        """One, several or all of the names, each with a domain."""
        count = self.rng.choice([1, int(self.rng.integers(len(names))) + 1, len(names)])
        chosen = self.rng.permutation(names)[:count].tolist()
        return {name: int(self.rng.integers(len(DOMAINS))) for name in chosen}

    def _other_sizes(self, draw: Draw, least: int) -> dict[str, int]:
        """A size that is among the clues is the likeliest to be wrong."""
        suspects = [key for key, size in draw.sizes.items() if size in draw.clues]
        keys = list(self._some(suspects if suspects and self.rng.integers(2) else list(draw.sizes)))
        return draw.sizes | dict.fromkeys(keys, max(self._guess(draw, draw.sizes[keys[0]]), least))

    def _reset(self, draw: Draw) -> Draw:
        """With some settings drawn anew, or with one integer changed as a size would be."""
        name, *_ = domains = self._some(self.settings)
        x, readers = np.array(draw.values[name]), self.runner.readers
        served = readers and domains.keys() <= {name for *_, name in readers[draw.node].roles}
        start = draw.node if served and self.rng.integers(2) else 0  # A later reader may be the stricter.
        if x.dtype not in (np.int32, np.int64) or not 0 < x.size <= MOST_AXES or self.rng.integers(2):
            return self._tried(replace(draw, domains=draw.domains | domains), domains, start)
        at, other = self.rng.integers(x.size, size=2)
        step = self._guess(draw, int(x.flat[at])) - x.flat[at]
        x.flat[at] += step
        if x.flat[other] >= step and self.rng.integers(2):  # The sum may have to stay.
            x.flat[other] -= step
        return min(draw, self._tried(replace(draw, values=draw.values | {name: x}), ()), key=self._badness)

    def _guess(self, draw: Draw, size: int) -> int:
        """A clue, or a size that would turn one clue into another as a term or as a factor."""
        others = sorted(set(draw.clues) - {size}) or _GUESSES
        want, got = int(self.rng.choice(others)), int(self.rng.choice(draw.clues or others))
        rarer = [size + want - got, size * want // max(got, 1), 2 * size, int(self.rng.choice(_GUESSES))]
        return min(max(want if self.rng.integers(2) else int(self.rng.choice(rarer)), 1), _MOST_GUESSED)

    def _resized(self, best: Draw, sizes: dict[str, int]) -> Draw:
        fits = self.missing.elements(sizes) <= _MOST_GUESSED
        return self._tried(replace(best, sizes=sizes), self.missing.types) if fits else best

    def _tried(self, base: Draw, names: Collection[str], start: int = 0) -> Draw:
        """`base` with new values for `names`. The first node from `start` on with a role for one fills it."""
        self.draws += 1
        announce(f"choosing inputs, draw {self.draws:,}")
        fresh = {name: self.missing.draw(name, base.sizes, base.domains[name]) for name in names}
        draw = Draw(base.sizes, base.domains, base.values | fresh)
        outputs = self.runner.run(draw, set(names), start)
        if self.floats and self._is_small(draw) and not any(draw.flaws):
            draw.flaws[FLAT] = self.runner.is_flat(draw, self.floats, outputs)
        if not draw.flaws[BROKEN]:
            self.stale = set(draw.causes) if self.stale is None else self.stale & set(draw.causes)
        return draw
