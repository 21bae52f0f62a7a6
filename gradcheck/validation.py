"""Holding data from a file to its declared schema, with messages for the person who wrote the file."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec

from gradcheck.errors import InputError
from gradcheck.phrases import suggestion

T = TypeVar("T")

Words = str | list[str]
"""A list of strings. A single one needs no brackets."""
Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]

_KINDS = {
    "str": "text in quotes",
    "float": "a number",
    "int": "a whole number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
"""By msgspec's name for each."""


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The schema of a table that a person writes, in which an unknown key is a typo."""


def convert(data: object, schema: type[T], what: str = "it", *, strict: bool = True) -> T:
    """`data` as an instance of `schema`. `what` names it in a message, unless one of its keys is at fault."""
    if isinstance(data, dict) and isinstance(schema, type) and issubclass(schema, Table):
        check_keys(data, schema.__struct_encode_fields__)
    try:
        return msgspec.convert(data, schema, strict=strict)
    except msgspec.ValidationError as error:
        raise InputError(_reworded(str(error), data, what)) from None
    except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair.
        raise InputError(f"{error.object!r} is not valid text") from None


def _reworded(error: str, data: Any, what: str) -> str:
    """msgspec says "Expected `int`, got `str` - at `$.seed`" for "seed must be a whole number, not '3'"."""
    complaint, _, path = error.removesuffix("`").partition(" - at `$")
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path.partition("[...]")[0]):
        data = data[key or int(index)]
    what = path.removeprefix(".") if path.startswith(".") else what + path
    subject = re.sub(r"(.*)\[[\d.]+\]$", r"each item of \1", what)
    found = "" if "[...]" in path else f", not {_brief(data)}"
    if missing := re.match(r"Object missing required field `(\w+)", complaint):
        return f"{path and f'{what}: '}the key {missing[1]} is missing"
    if kinds := re.match(r"Expected `(.*)`, got", complaint):
        allowed = " or ".join(words for kind, words in _KINDS.items() if kind in kinds[1].split(" | "))
        return f"{subject} must be {allowed.replace('number or a whole number', 'number')}{found}"
    if limit := re.match(r"Expected `\w+` ([<>])= (\S+)", complaint):
        side = "least" if limit[1] == ">" else "most"
        return f"{subject} must be at {side} {limit[2].removesuffix('.0')}{found}"
    return f"{what}: {complaint}"


def _brief(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: a value is nested too deeply") from None


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"unknown key {key!r}.{suggestion(key, known)}")


def choose(word: object, known: Collection[str], what: str) -> str:
    """The member of `known` that `word` names, in any letter case."""
    text = convert(word, str, f"the {what}").strip()
    if text in known:
        return text
    for name in known:
        if name.casefold() == text.casefold():
            return name
    raise InputError(f"unknown {what} {text!r}.{suggestion(text, known)}")


def words(written: Words) -> tuple[str, ...]:
    """Each one once."""
    return (written,) if isinstance(written, str) else tuple(dict.fromkeys(written))
