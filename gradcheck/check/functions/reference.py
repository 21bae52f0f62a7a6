"""A Python function for finite differences, as precisely as it can be run and still be the same function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import CALL_COST, Forward, joined, real_parts
from gradcheck.check.functions.programs import ProgramInterior, Visit
from gradcheck.check.subject import Arrays
from gradcheck.numeric import (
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
from gradcheck.numeric.precision import FLOAT64

Types = Mapping[str, np.dtype[Any]]

# Two draws of a small Dropout mask can agree. So many of them, at two points, do not.
_REPEATS = 8
# The second point is this far from the first, which may hide its noise behind a zero.
_NUDGE = 1e-3
# Points and their outputs are remembered up to 32 MB, if that holds two ladders.
_REMEMBERED_ELEMENTS, _LEAST_REMEMBERED = 2**22, 2**7


class Reference:
    """The ways to evaluate a function whose real `outputs` are known, each to within its `precisions`."""

    def __init__(self, flat: FlatFunction, outputs: Arrays, precisions: Mapping[str, Precision]) -> None:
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
        return ProgramInterior(
            program, point, evaluate, is_valid, is_chain=not (self._flat.vjp or self._flat.jvp)
        )

    def _of_program(self, evaluate: Evaluate, interior: ProgramInterior) -> Function:
        """Each operation runs twice, and passes through Python."""
        work = 2 * (sum(self._sizes) + CALL_COST * len(self._sizes))
        widest = max(self._sizes, default=0)
        return Function(
            evaluate, self._point, list(self._outputs), interior=interior, work=work, widest=widest
        )

    def _stays_wide(self, dtypes: Types) -> bool:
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

    def _called(self, dtypes: Types) -> Function | None:
        """The function with arguments of these types, if it takes them and gives its outputs again."""
        flat, library = self._flat, self._flat.library
        arrays = {name: x.astype(dtypes[name], copy=False) for name, x in flat.arrays.items()}
        owners = {part: name for name in flat.variables for part in real_parts({name: arrays[name]})}
        context = (
            library.in_float64 if any(x.real.dtype == np.float64 for x in arrays.values()) else nullcontext
        )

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
                if self._is_same(function):
                    return replace(function, interior=self._interior if function.eps == FLOAT64.eps else None)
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
        return all(
            np.array_equal(np.isnan(function.outputs[name]), np.isnan(y))
            and not compare_output(
                function, name, y, self._precisions[name], function.widest // max(1, y.size)
            )
            for name, y in self._outputs.items()
        )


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

    return replace(function, evaluate=evaluate) if room >= _LEAST_REMEMBERED else function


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


def _widths(own: Types) -> Iterator[Types]:
    seen = []
    for least in (np.float64, np.float32, None):
        dtypes = {name: _at_least(dtype, least) for name, dtype in own.items()}
        if dtypes not in seen:
            seen.append(dtypes)
            yield dtypes


def _at_least(dtype: np.dtype[Any], least: Any) -> np.dtype[Any]:
    return dtype if least is None else np.promote_types(least, dtype if dtype.itemsize > 2 else least)
