"""What every reader of a file written by a person needs: decoding, type checks and suggestions."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gradcheck.catalog.case import FLOAT_TYPES, INTEGER_TYPES
from gradcheck.errors import InputError
from gradcheck.graph.reading import read_text as read_text

T = TypeVar("T")

_TYPE_ALIASES = {
    **dict.fromkeys(("float", "fp32", "f32", "single"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    "bf16": "bfloat16",
    "boolean": "bool",
}
_TOML_HINTS = {
    "\u201c": "it has typographic quotes: use straight ones",
    "\u00a0": "it has a non-breaking space: use a plain one",
    ":\\": "put a Windows path in single quotes",
}
_KIND_NAMES = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: a value is nested too deeply") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_toml_hint(text, str(error))}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is not valid TOML: a value is too long or nested too deeply") from None


def _toml_hint(text: str, error: str) -> str:
    """The line at fault, and its likely cause if that is hard to see."""
    if not (place := re.search(r"at line (\d+)", error)):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip(" \t")
    hint = next((hint for mark, hint in _TOML_HINTS.items() if mark in line), "")
    return f" The line is: {line if len(line) <= 80 else line[:77] + '...'}{hint and f' ({hint})'}"


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence with the nearest known word, or with all of them if they are few. It may be empty."""
    folded = {name.casefold(): name for name in known}
    if near := difflib.get_close_matches(word.casefold(), folded, n=1, cutoff=0.7):
        return f" Did you mean {folded[near[0]]!r}?"
    return f" Choose from: {', '.join(known)}." if 0 < len(known) <= 16 else ""


def choose(word: object, known: Collection[str], what: str) -> str:
    """The member of `known` that `word` names, in any letter case."""
    text = expect(word, str, f"the {what}").strip()
    if text in known:
        return text
    for name in known:
        if name.casefold() == text.casefold():
            return name
    raise InputError(f"unknown {what} {text!r}.{suggestion(text, known)}")


def parse_dtype(word: object) -> str:
    """The float dtype that `word` names: `fp32`, `float` and `Float32` are all float32."""
    return choose(_TYPE_ALIASES.get(str(word).strip().lower(), word), FLOAT_TYPES, "dtype")


def parse_type(word: object) -> str:
    known = (*FLOAT_TYPES, *INTEGER_TYPES, "bool")
    return choose(_TYPE_ALIASES.get(str(word).strip().lower(), word), known, "type")


def check_keys(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise InputError(f"unknown key {key!r}.{suggestion(key, known)}")


def expect(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise InputError(f"{what} must be {_KIND_NAMES[kind]}, not {_brief(value)}")
    return value


def words(value: object, what: str) -> tuple[str, ...]:
    """A list of strings. A single one needs no brackets."""
    items = [value] if isinstance(value, str) else expect(value, list, what)
    return tuple(dict.fromkeys(expect(item, str, f"each item of {what}") for item in items))


def _brief(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
