"""Saying what a long check is doing, to whoever listens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")

_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def announce(activity: str) -> None:
    if listener := _LISTENER.get():
        listener(activity)


def counted(activity: str, items: Sequence[_T]) -> Iterator[_T]:
    """The items, each announced with its number."""
    for number, item in enumerate(items, 1):
        announce(f"{activity} {number:,} of {len(items):,}")
        yield item


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
