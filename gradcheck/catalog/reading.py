"""TOML files and the names of types, as people write them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from gradcheck.catalog.case import FLOAT_TYPES, INTEGER_TYPES
from gradcheck.errors import InputError
from gradcheck.graph import read_text
from gradcheck.validation import choose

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


def parse_dtype(word: object) -> str:
    """The float dtype that `word` names: `fp32`, `float` and `Float32` are all float32."""
    return choose(_TYPE_ALIASES.get(str(word).strip().lower(), word), FLOAT_TYPES, "dtype")


def parse_type(word: object) -> str:
    known = (*FLOAT_TYPES, *INTEGER_TYPES, "bool")
    return choose(_TYPE_ALIASES.get(str(word).strip().lower(), word), known, "type")
