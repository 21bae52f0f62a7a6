"""A Python function for finite differences, as precisely as it can be run and still be the same function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap
from typing import Any

import numpy as np

from gradcheck.check.evidence import Evidence
from gradcheck.check.functions.flat import FlatFunction, Widened
from gradcheck.check.functions.libraries import CALL_COST, Forward, Library, joined, real_parts
from gradcheck.check.functions.programs import ProgramInterior, Visit
from gradcheck.check.functions.reach import precisions_of
from gradcheck.check.subject import Arrays, UnansweredError
from gradcheck.errors import FunctionRaisedError, InputError
from gradcheck.numeric import (
    FLOAT32,
    FLOAT64,
    Array,
    Batch,
    Evaluate,
    Function,
    Precision,
    batch_size,
    coarsest,
    compare_output,
    signed_uniform,
)
from gradcheck.phrases import bounded

RANDOM = Evidence(
    invalid="the function is random: it gives other outputs for the same arguments\n"
    "seed it inside the function, or put a module into eval() mode"
)

DtypesByName = Mapping[str, np.dtype[Any]]

# Two draws of a small Dropout mask can agree. So many of them, at two points, do not.
_REPEATS = 8
# The second point is this far from the first, which may hide its noise behind a zero.
_NUDGE = 1e-3
# Points and their outputs are remembered up to 32 MB, if that holds two ladders.
_REMEMBERED_ELEMENTS, _LEAST_REMEMBERED = 2**22, 2**7


class FunctionReference:
    """The ways to evaluate a function whose real `outputs` are known, each to within its `precisions`.

    If it is another function's reference, it `stands_for` operations of that precision.
    """

    def __init__(
        self,
        flat: FlatFunction,
        outputs: Arrays,
        precisions: Mapping[str, Precision],
        stands_for: Precision | None = None,
    ) -> None:
        self._stands_for = stands_for
        self._flat, self._outputs, self._precisions = flat, outputs, precisions
        self._program = flat.watched[1]
        self._sizes = self._program.survey.sizes if self._program else ()
        variables = real_parts({name: flat.arrays[name] for name in flat.variables})
        self._point = {part: x.astype(np.float64, copy=False) for part, x in variables.items()}

    def best(self) -> Function | None:
        """The first way that gives the outputs again, or `None` if not even the function's own types do.

        With float64 arguments it may draw other numbers, use another epsilon or give its eigenvectors other
        signs. It may also cast them down again, which its program does not.
        """
        widest, *narrower = _widths({name: x.dtype for name, x in self._flat.arrays.items()})
        is_precise = self._stays_wide(widest)
        if is_precise and (function := self._called(widest)):
            return function
        if (interior := self._interior) and interior.is_visible:
            assert self._program is not None
            # Where nothing is narrower than the arguments, rounding decides no more than it does for those.
            own = coarsest(x.real.dtype for x in self._flat.arrays.values())
            if self._program.is_compiled and not self._program.survey.coarsest > own:
                return replace(
                    self._of_program(interior.plain, interior), work=self._flat.library.cost(self._sizes)
                )
            interior.is_primary = True
            return self._of_program(interior.anchored, interior)
        return next(filter(None, map(self._called, narrower if is_precise else [widest, *narrower])), None)

    @cached_property
    def _interior(self) -> ProgramInterior | None:
        if (program := self._program) is None:
            return None

        def evaluate(visit: Visit | None) -> Evaluate:
            def run(moved: Arrays) -> Arrays:
                parts = self._point | dict(moved)
                return program.run({name: joined(name, parts) for name in self._flat.variables}, visit)

            return self._batched(run, nullcontext)

        def is_valid(interior: ProgramInterior) -> bool:
            return self._is_same(self._of_program(evaluate(None), interior))

        point = list(self._point.values())
        is_chain = not (self._flat.vjp or self._flat.jvp or self._stands_for)
        return ProgramInterior(
            program, point, evaluate, is_valid, is_chain=is_chain, least=self._stands_for or FLOAT64
        )

    def _of_program(self, evaluate: Evaluate, interior: ProgramInterior) -> Function:
        """Each operation runs twice, and passes through Python."""
        work = 2 * (sum(self._sizes) + CALL_COST * len(self._sizes))
        widest = max(self._sizes, default=0)
        return Function(
            evaluate, self._point, list(self._outputs), interior=interior, work=work, widest=widest
        )

    def _stays_wide(self, dtypes: DtypesByName) -> bool:
        """Whether arguments of these types meet no narrower one inside, as far as that can be seen."""
        flat, library = self._flat, self._flat.library
        if self._program is None:
            return True
        if all(x.dtype == dtypes[name] for name, x in flat.arrays.items()):
            return self._program.survey.coarsest is FLOAT64
        with suppress(Exception), library.in_float64():
            tensors = flat.fresh({name: x.astype(dtypes[name]) for name, x in flat.arrays.items()})
            return library.survey(flat.run, tensors, flat.variables).coarsest is FLOAT64
        return True  # Calling it shows whether it takes them at all.

    def _called(self, dtypes: DtypesByName) -> Function | None:
        """The function with arguments of these types, if it takes them and gives its outputs again."""
        flat, library = self._flat, self._flat.library
        arrays = {name: x.astype(dtypes[name], copy=False) for name, x in flat.arrays.items()}
        owners = {part: name for name in flat.variables for part in real_parts({name: arrays[name]})}
        context = _context(library, arrays)

        def run(call: Forward, moved: Arrays) -> Arrays:
            parts = self._point | dict(moved)
            changed = {
                name: np.asarray(joined(name, parts), dtypes[name]) for name in map(owners.__getitem__, moved)
            }
            return {name: library.to_array(y) for name, y in call(flat.fresh(arrays | changed)).items()}

        for call in library.for_steps(flat.run, flat.variables):
            with suppress(Exception):  # It refuses these types, or this way of running it.
                with context():
                    results = real_parts(run(call, {}))
                types = [
                    *(arrays[name].real.dtype for name in flat.variables),
                    *(results[y].dtype for y in self._outputs),
                ]
                function = Function(
                    self._batched(partial(run, call), context),
                    self._point,
                    list(self._outputs),
                    coarsest(types).eps,
                    work=library.cost(self._sizes),
                    widest=max(self._sizes, default=0),
                )
                function.outputs = {name: results[name].astype(np.float64) for name in self._outputs}
                if self._is_same(function):
                    function.interior = self._interior if function.eps == FLOAT64.eps else None
                    return function
        return None

    def _batched(
        self, run: Callable[[Arrays], Arrays], context: Callable[[], AbstractContextManager[object]]
    ) -> Evaluate:
        """One point at a time. An exception, or an output of another shape, lies outside the domain."""

        def evaluate(batch: Batch) -> list[Array]:
            moved = {name: rows for name, rows in zip(self._point, batch, strict=True) if rows is not None}
            tables = {
                name: np.full((batch_size(batch), *y.shape), np.nan) for name, y in self._outputs.items()
            }
            with context():
                for row in range(batch_size(batch)):
                    with suppress(Exception):
                        results = real_parts(run({name: rows[row] for name, rows in moved.items()}))
                        if all(results[name].shape == y.shape for name, y in self._outputs.items()):
                            for name, table in tables.items():
                                table[row] = results[name]
            return list(tables.values())

        return evaluate

    def _is_same(self, function: Function) -> bool:
        def is_same(name: str, y: Array) -> bool:
            own, terms = function.outputs[name], function.widest // max(1, y.size)
            return np.array_equal(own, y) or (
                np.array_equal(np.isnan(own), np.isnan(y))
                and not compare_output(function, name, y, self._precisions[name], terms)
            )

        return all(starmap(is_same, self._outputs.items()))


def of_reference(flat: FlatFunction, outputs: Arrays, precision: Precision) -> Function | None:
    """The reference of a function that has some outputs and a precision, or `None` if it is random."""
    library, plain = flat.library, _widest_reference(flat)
    for name, y in outputs.items():
        if name not in plain.watched[0] or (shape := tuple(np.shape(plain.watched[0][name]))) != y.shape:
            given = f"has the shape {list(shape)}" if name in plain.watched[0] else "is missing"
            words = f"the function's {name} has the shape {list(y.shape)}, and the reference's {given}"
            raise UnansweredError(Evidence(invalid=words))
    with _context(library, plain.arrays)():
        own = {name: library.to_array(plain.watched[0][name]) for name in outputs}
        # A 16-bit kernel computes in float32.
        return FunctionReference(
            plain, real_parts(own), precisions_of(plain, own)[1], min(precision, FLOAT32)
        ).best()


def _widest_reference(flat: FlatFunction) -> FlatFunction:
    """One that does not take float64, as with narrow weights in its closure, is still a program that may."""
    refusals = []
    for dtypes in _widths({name: x.dtype for name, x in flat.arrays.items()}):
        plain = Widened.of(flat, dtypes)
        try:
            with _context(flat.library, plain.arrays)():
                plain.watched  # noqa: B018
            if not flat.library.would_leak(plain.watched[1]):
                return plain
        except FunctionRaisedError as error:
            refusals.append(f"{type(error.__cause__).__name__}: {bounded(str(error.__cause__))}")
        del plain
        flat.library.forget_traces()
    raise InputError(f"the reference raised {refusals[0]}")


def _context(library: Library, arrays: Arrays) -> Callable[[], AbstractContextManager[object]]:
    return library.in_float64 if any(x.real.dtype == np.float64 for x in arrays.values()) else nullcontext


def at_point(function: Function, flat: FlatFunction, arrays: Arrays) -> Function:
    """The same function at other values of its variables."""
    point = real_parts({name: arrays[name] for name in flat.variables})
    return function.at({name: x.astype(np.float64) for name, x in point.items()})


def remembering(function: Function) -> Function:
    """The same, with one call for each point. Second looks, ties and other cotangents return to many."""
    size = sum(x.size for x in (*function.point.values(), *function.outputs.values()))
    room = _REMEMBERED_ELEMENTS // max(1, size)
    seen: dict[object, list[Array]] = {}

    def evaluate(batch: Batch) -> list[Array]:
        if len(seen) > room:
            seen.clear()
        keys = [
            tuple(None if rows is None else rows[row].tobytes() for rows in batch)
            for row in range(batch_size(batch))
        ]
        if new := [row for row, key in enumerate(keys) if key not in seen]:
            outputs = function.evaluate([None if rows is None else rows[new] for rows in batch])
            seen.update((keys[row], [y[at] for y in outputs]) for at, row in enumerate(new))
        return [np.array(rows) for rows in zip(*map(seen.__getitem__, keys), strict=True)]

    if room < _LEAST_REMEMBERED:
        return function
    remembered = replace(function, evaluate=evaluate)
    remembered.outputs = function.outputs
    return remembered


def is_random(function: Function, precision: Precision) -> bool:
    """Whether the function gives other outputs for the same arguments."""
    rng = np.random.default_rng(0)
    nearby = {
        name: x + _NUDGE * function.scales[name] * signed_uniform(rng, x.shape)
        for name, x in function.flat.items()
    }
    for point in (function.flat, nearby):
        repeated = function.batch({name: np.tile(x, (_REPEATS, 1)) for name, x in point.items()})
        for y in function.evaluate(repeated):
            if np.nanmax(np.abs(y - y[0]), initial=0) > precision.resolution**2 * np.nanmax(
                np.abs(y), initial=0
            ):
                return True
    return False


def _widths(own: DtypesByName) -> Iterator[DtypesByName]:
    seen = []
    for least in (np.float64, np.float32, None):
        dtypes = {name: _at_least(dtype, least) for name, dtype in own.items()}
        if dtypes not in seen:
            seen.append(dtypes)
            yield dtypes


def _at_least(dtype: np.dtype[Any], least: Any) -> np.dtype[Any]:
    return dtype if least is None else np.promote_types(least, dtype if dtype.itemsize > 2 else least)
