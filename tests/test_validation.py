"""A value that breaks its schema is named in the words of the file, whichever msgspec is installed."""

import pytest

from gradcheck.errors import InputError
from gradcheck.validation import Positive, Table, Words, convert


class Inner(Table, frozen=True):
    name: str


class Outer(Table, frozen=True):
    count: Positive = 1
    scale: int | float = 1.0
    tags: Words | None = None
    axes: dict[str, int] | None = None
    inner: Inner | None = None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "it must be a table, not 3"),
        ({"cuont": 2}, "unknown key 'cuont'. Did you mean 'count'?"),
        ({"count": True}, "count must be a whole number, not true"),
        ({"count": 0}, "count must be at least 1, not 0"),
        ({"scale": "2"}, "scale must be a number, not '2'"),
        ({"tags": 1}, "tags must be text in quotes or a list, not 1"),
        ({"tags": ["a", 1]}, "each item of tags must be text in quotes, not 1"),
        ({"axes": {"rows": "2"}}, "each item of axes must be a whole number"),
        ({"inner": {}}, "inner: the key name is missing"),
        ({"inner": {"name": 1}}, "inner.name must be text in quotes, not 1"),
        ({"inner": "\ud800"}, r"'\ud800' is not valid text"),
    ],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(InputError) as refusal:
        convert(data, Outer)
    assert str(refusal.value) == message
