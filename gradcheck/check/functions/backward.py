"""Calling a function's backward pass as its caller would, and in the other ways that conditions ask for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from unittest import SkipTest

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import Tensors, joined, real_parts
from gradcheck.check.subject import Arrays, UnansweredError
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.numeric import Array, Precision, coarsest, is_float_dtype, precision_of
from gradcheck.phrases import bounded
from gradcheck.result import Condition

Pull = Callable[[Tensors], Tensors]
"""From cotangents to gradients, after one forward pass."""


@contextmanager
def answering(what: str) -> Iterator[None]:
    """What the code under test raises is evidence."""
    try:
        yield
    except (InputError, UnansweredError):
        raise
    except Exception as error:
        kind = UnsupportedError if isinstance(error, NotImplementedError | SkipTest) else BackendError
        text = f"{what} raised {type(error).__name__}: {bounded(str(error))}"
        raise UnansweredError(Evidence(refusal=kind(text))) from None


class Backward:
    def __init__(self, flat: FlatFunction) -> None:
        self._flat, self._library = flat, flat.library
        self._words = "the vjp" if flat.vjp else "the backward"
        self.left_out: list[str] | None = None
        """The optional variables that got no gradient."""

    @property
    def outputs(self) -> Tensors:
        """As autodiff has them, if it is the one that is asked."""
        return self._first[0]

    def seeds(self, cotangents: Arrays, layouts: Arrays | None = None) -> Tensors:
        """Cotangents as the library takes them."""
        seeds = {}
        for name, y in self._flat.watched[0].items():
            if name in cotangents or f"{name}.real" in cotangents:
                array = joined(name, cotangents, self._library.conjugates)
                seeds[name] = self._library.beside(array, y, (layouts or {}).get(name))
        return seeds

    def claims(self, cotangents: Arrays, condition: Condition | None = None) -> Arrays:
        """The gradients, by real part."""
        seeds, pull = self.seeds(cotangents, self._layouts(condition)), self._first[1]
        with answering(self._words):
            match condition:
                case "writes":
                    with self._anew_without_writes([seeds]) as pull:
                        return self._read(pull(seeds))
                case "second-time":
                    if self._flat.vjp:
                        self._flat.call_at_the_point()
                    pull = self._flat.pullback(self._flat.own())[1]
                    pull(self.seeds(cotangents))
                case "interleaved":
                    self.go_elsewhere()
                case "kept":
                    kept = pull(seeds)
                    pull(self.seeds({name: np.asarray(-seed) for name, seed in cotangents.items()}))
                    return self._read(kept)
                case "absent":
                    return self._sum(map(pull, _in_parts(seeds)))
                case "batched":
                    return self._in_a_batch(seeds)
            return self._read(pull(seeds))

    def claims_at_once(self, parts: Mapping[Condition, Arrays], *, absent: bool) -> list[Arrays]:
        """The gradients for the huge, partly zero and tiny cotangents, with the other conditions dealt out.

        The first go into the first forward pass, since which others have run. All are read only at the end.
        """
        forms: Mapping[Condition, Condition] = {"huge": "broadcast", "tiny": "strided"}
        huge, some, tiny = (self.seeds(part, self._layouts(forms.get(name))) for name, part in parts.items())
        found = [[self._first[1](huge)]]
        with self._anew_without_writes([some, tiny]) as pull:
            found += [[*map(pull, _in_parts(some) if absent else [some])], [pull(tiny)]]
        self._library.has_strayed = self._library.repeats_outputs  # A rule of JAX's gets tracers.
        return [*map(self._sum, found)]

    def go_elsewhere(self) -> None:
        """A forward pass at another point, which may lie outside the domain."""
        with suppress(Exception):
            self._flat.pullback(self._flat.fresh(self._flat.elsewhere()))

    def claims_at(self, arrays: Mapping[str, Array], cotangents: Arrays) -> Arrays | None:
        """The gradients at another point, if there are any."""
        flat = self._flat
        with suppress(Exception):
            if flat.vjp:
                flat.run(flat.fresh(arrays))
            return self._read(self._flat.pullback(flat.fresh(arrays))[1](self.seeds(cotangents)))
        return None

    @cached_property
    def _first(self) -> tuple[Tensors, Pull]:
        """The optional variables get no gradient if autodiff refuses them."""
        flat = self._flat
        if flat.vjp:
            return {}, self._after_its_forward
        with answering(self._words):
            try:
                if flat.optional:
                    outputs, pull = self._flat.pullback(flat.own())
                    pull(
                        {
                            name: self._library.beside(self._library.to_array(y), y)
                            for name, y in outputs.items()
                        }
                    )
            except Exception:
                self._flat, self.left_out = flat.without_optional(), sorted(flat.optional)
            return self._flat.pullback(flat.own())

    def _after_its_forward(self, seeds: Tensors) -> Tensors:
        """A given vjp may read what the last forward has kept, which must not be one of our steps."""
        self._flat.call_at_the_point()
        return self._flat.pullback(self._flat.own())[1](seeds)

    def _layouts(self, condition: Condition | None) -> Arrays:
        if not self._library.has_strides:
            return {}
        shapes = {name: np.shape(y) for name, y in self._flat.watched[0].items()}
        if condition == "strided":
            return {name: np.empty((*shape[::-1], 2))[..., 0].T for name, shape in shapes.items() if shape}
        return (
            {name: np.broadcast_to(0.0, shape) for name, shape in shapes.items()}
            if condition == "broadcast"
            else {}
        )

    @contextmanager
    def _anew_without_writes(self, seeds: Sequence[Tensors]) -> Iterator[Pull]:
        """After a new forward pass, a backward that must leave some cotangents and its arguments alone."""
        flat, read = self._flat, self._library.to_array
        if flat.vjp:
            flat.call_at_the_point()
        tensors = flat.own()
        pull = flat.pullback(tensors)[1]
        given = [(f"the cotangent of {name}", seed) for part in seeds for name, seed in part.items()]
        given += [(f"its argument {name}", tensors[name]) for name in flat.variables]
        given = given if self._library.has_strides else []
        before = [read(tensor).tobytes() for _, tensor in given]
        yield pull
        for (words, tensor), content in zip(given, before, strict=True):
            if read(tensor).tobytes() != content:
                raise UnansweredError(Evidence(overwritten=words))

    def _sum(self, gradients: Iterable[Tensors]) -> Arrays:
        parts, add = [*map(self._read, gradients)], partial(np.add, dtype=np.float64)
        terms = {
            name: [part[name] for part in parts if part[name].any()] or [x] for name, x in parts[0].items()
        }
        return {name: np.asarray(reduce(add, own)) for name, own in terms.items()}

    def _in_a_batch(self, seeds: Tensors) -> Arrays:
        arrays = {name: self._library.to_array(seed) for name, seed in seeds.items()}
        found = self._first[1](
            {name: self._library.beside(np.stack([-x, x]), seeds[name]) for name, x in arrays.items()}
        )
        return self._read({name: batch if batch is None else batch[1] for name, batch in found.items()})

    def _read(self, gradients: Tensors) -> Arrays:
        flat, claims = self._flat, {}
        if self.left_out is None:
            self.left_out = [
                name for name in flat.variables if name in flat.optional and gradients[name] is None
            ]
        for name in flat.variables:
            if name in self.left_out:
                continue
            like, given = flat.arrays[name], gradients[name]
            unanswered = None if flat.vjp else np.zeros_like(like)  # Autodiff leaves out a zero.
            try:
                array = unanswered if given is None else self._library.to_array(given)
            except (TypeError, ValueError):
                no_array = Malformed("gradient", name, "dtype", like.dtype, type(given).__name__)
                raise UnansweredError(Evidence(malformed=no_array)) from None
            dtype = None if self._may_hold(array, like) else like.dtype
            if malformed := wrong_form("gradient", name, like, array, dtype):
                raise UnansweredError(Evidence(malformed=malformed))
            is_integer_zero = np.asarray(array).dtype.kind in "iu"
            claims[name] = np.array(array, like.dtype if is_integer_zero else None)
        return real_parts(claims, self._library.conjugates)

    def _may_hold(self, array: Array | None, like: Array) -> bool:
        """A gradient may have a wider type than its argument, and a zero may be an integer."""
        if array is None or (array.dtype.kind in "iu" and not array.any()):
            return True
        fits = (array.dtype.kind == "c") == (like.dtype.kind == "c")
        return (
            fits and is_float_dtype(array.real.dtype) and not precision_of(array.real.dtype) > self._coarsest
        )

    @cached_property
    def _coarsest(self) -> Precision:
        flat = self._flat
        arrays = [
            *map(flat.arrays.__getitem__, flat.variables),
            *map(self._library.to_array, flat.watched[0].values()),
        ]
        return coarsest(array.real.dtype for array in arrays)


def _in_parts(seeds: Tensors) -> list[Tensors]:
    """No cotangent at all, and each half of them."""
    items = list(seeds.items())
    return [{}, *(dict(items[half::2]) for half in (0, 1)[: len(items)])]
