"""Combining whole rows that go to the same place.

ScatterElements takes its elements one by one. ScatterND copies rows, ten times faster, but in onnxruntime its
threads race where an index repeats. So rows with one index are merged in pairs first.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradcheck.graph import INT64
from gradcheck.rules import Builder, Size, Value
from gradcheck.rules.positions import scattered

# Each trip doubles the rows that one has taken in, and there are fewer than 2^31.
_SPANS = 2 ** np.arange(31, dtype=INT64)


class Totals(NamedTuple):
    """The total for key k is `table[places[k]]`. After the given rows stands a neutral one."""

    table: Value
    places: Value

    def dense(self, b: Builder) -> Value:
        return b.Gather(self.table, self.places)


def merged(
    b: Builder,
    rows: Value,
    keys: Value,
    count: Size,
    combine: Callable[[Value, Value], Value],
    neutral: float,
) -> Totals:
    """For each key from 0 to `count`, the combination of the rows that have it."""
    length, width = b.dims(rows)
    every = b.arange(length)
    first = scattered(b, every, keys, [count], reduction="min", start=length)
    sharing = scattered(b, b.full([length], 1, INT64), keys, [count]) > 1
    # The rows that share a key, in the order of their keys, and the rank of each among its own.
    shared = b.hint(b.Compress(every, b.Gather(sharing, keys), axis=0), [None])
    ordered, order = b.multi("TopK", 2, b.Gather(keys, shared), b.shape(shared), largest=0)
    places = b.arange(b.dim(shared, 0))
    start = scattered(b, places, ordered, [count], reduction="min", start=length)
    rank = places - b.Gather(start, ordered)

    def trip(index: Value, now: Value) -> list[Value]:
        span = b.Gather(b.constant(_SPANS), index)
        givers = b.hint(b.Compress(places, b.Equal(b.BitwiseAnd(rank, 2 * span - 1), span), axis=0), [None])
        both = combine(b.Gather(now, givers - span), b.Gather(now, givers))
        return [b.hint(b.ScatterND(now, b.Unsqueeze(givers - span, [1]), both), now.shape)]

    trips = b.sum(b.cast(b.ReduceMax(b.ints([0, rank])) >= _SPANS, INT64))
    (totals,) = b.loop(trips, trip, [b.hint(b.Gather(rows, b.Gather(shared, order)), [None, width])])
    table = b.Concat(rows, b.full([1, width], neutral, rows), totals, axis=0)
    return Totals(b.hint(table, [None, width]), b.Where(sharing, start + (length + 1), first))


def rows_added(b: Builder, rows: Value, keys: Value, count: Size, *, merging: bool) -> Value:
    """[count, width], where row k is the sum of the rows whose key is k. It passes over the result once."""
    if merging:
        return merged(b, rows, keys, count, Value.__add__, 0).dense(b)
    length = b.dim(rows, 0)
    first = scattered(b, b.arange(length), keys, [count], reduction="min", start=length)
    totals = scattered(b, rows, b.Unsqueeze(b.Gather(first, keys), [1]), b.dims(rows))
    return b.Gather(b.Pad(totals, [0, 0, 1, 0]), first)
