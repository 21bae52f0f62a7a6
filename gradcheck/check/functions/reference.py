"""A Python function for finite differences, in the widest type in which it is still the same function."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import CALL_COST, joined, real_parts
from gradcheck.numeric import (
    Array,
    Batch,
    Function,
    Precision,
    batch_size,
    coarsest,
    compare_output,
    signed_uniform,
)

Arrays = Mapping[str, Array]

# Two draws of a small Dropout mask can agree. So many of them, at two points, do not.
_REPEATS = 8
# The second point is this far from the first, which may hide its noise behind a zero.
_NUDGE = 1e-3
# Points and their outputs are remembered up to 32 MB, if that holds two ladders.
_REMEMBERED_ELEMENTS, _LEAST_REMEMBERED = 2**22, 2**7


def reference(flat: FlatFunction, outputs: Arrays, precision: Precision, sizes: list[int]) -> Function | None:
    """The function whose real `outputs` these are, or `None` if not even its own types give them again.

    In float64 it may draw other numbers, use another epsilon or give its eigenvectors other signs.
    """
    own = {name: x.dtype for name, x in flat.arrays.items()}
    for dtypes, run in product(_widths(own), flat.library.for_steps(flat.run, flat.variables)):
        with suppress(Exception):  # It refuses these types, or this way of running it.
            function = _function(replace(flat, run=run), dtypes, outputs, sizes)
            same = function.outputs
            if all(np.array_equal(np.isnan(same[y]), np.isnan(it)) for y, it in outputs.items()) and not any(
                compare_output(function, name, y, precision, function.widest // max(1, y.size))
                for name, y in outputs.items()
            ):
                return function
    return None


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
    rng, repeats = np.random.default_rng(0), 2 if function.is_costly else _REPEATS
    nearby = {
        name: x + _NUDGE * function.scales[name] * signed_uniform(rng, x.shape)
        for name, x in function.flat.items()
    }
    for point in (function.flat, nearby):
        repeated = function.batch({name: np.tile(x, (repeats, 1)) for name, x in point.items()})
        for y in function.evaluate(repeated):
            if np.nanmax(np.abs(y - y[0]), initial=0) > precision.resolution**2 * np.nanmax(
                np.abs(y), initial=0
            ):
                return True
    return False


def _widths(own: Mapping[str, np.dtype[Any]]) -> Iterator[Mapping[str, np.dtype[Any]]]:
    seen = []
    for least in (np.float64, np.float32, None):
        dtypes = {name: _at_least(dtype, least) for name, dtype in own.items()}
        if dtypes not in seen:
            seen.append(dtypes)
            yield dtypes


def _at_least(dtype: np.dtype[Any], least: Any) -> np.dtype[Any]:
    return dtype if least is None else np.promote_types(least, dtype if dtype.itemsize > 2 else least)


def _function(
    flat: FlatFunction, dtypes: Mapping[str, np.dtype[Any]], outputs: Arrays, sizes: list[int]
) -> Function:
    library = flat.library
    arrays = {name: x.astype(dtypes[name], copy=False) for name, x in flat.arrays.items()}
    owners = {part: name for name in flat.variables for part in real_parts({name: arrays[name]})}
    point = {
        part: x.astype(np.float64, copy=False)
        for part, x in real_parts({x: arrays[x] for x in flat.variables}).items()
    }
    is_wide = any(x.real.dtype == np.float64 for x in arrays.values())

    def run(moved: Arrays) -> list[Array]:
        parts = point | dict(moved)
        changed = {
            name: np.asarray(joined(name, parts), dtypes[name]) for name in map(owners.__getitem__, moved)
        }
        tensors = flat.fresh(arrays | changed)
        results = real_parts({name: library.to_array(y) for name, y in flat.run(tensors).items()})
        if any(results[name].shape != y.shape for name, y in outputs.items()):
            raise ValueError("an output has another shape")
        return [results[name] for name in outputs]

    def evaluate(batch: Batch) -> list[Array]:
        moved = {name: rows for name, rows in zip(point, batch, strict=True) if rows is not None}
        results = [np.full((batch_size(batch), *y.shape), np.nan) for y in base]
        with library.in_float64() if is_wide else nullcontext():
            for row in range(batch_size(batch)):
                with suppress(Exception):  # Outside the function's domain.
                    values = run({name: rows[row] for name, rows in moved.items()}) if moved else base
                    for result, y in zip(results, values, strict=True):
                        result[row] = y
        return results

    with library.in_float64() if is_wide else nullcontext():
        base = [y.copy() for y in run({})]
    eps = coarsest([*(arrays[name].real.dtype for name in flat.variables), *(y.dtype for y in base)]).eps
    work = sum(sizes) + CALL_COST * (len(sizes) + bool(sizes))
    return Function(evaluate, point, list(outputs), eps, work=work, widest=max(sizes, default=0))
