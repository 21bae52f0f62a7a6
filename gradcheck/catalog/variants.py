"""One `[[case]]` table with `each`, or with a list of opsets, stands for several cases."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from gradcheck.errors import InputError
from gradcheck.validation import convert

MAX_VARIANTS = 1000
"""Far above any readable case; it stops a product of long lists from exhausting memory."""

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")


def variants(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The table once for each combination of values, with the name extended by their labels."""
    each = convert(table.get("each", {}), dict[str, Any], "each")
    axes = {variable: _labelled(variable, values) for variable, values in each.items()}
    if {"T", "opset"} & axes.keys():
        raise InputError("each cannot set T or opset: use the keys dtypes and opset, which take lists")
    rest = {key: value for key, value in table.items() if key != "each"}
    if unused := axes.keys() - set(_VARIABLE.findall(repr(rest)) if axes else ()):
        raise InputError(f"each sets {min(unused)}, but the case never uses ${min(unused)}")
    if isinstance(table.get("opset"), list):
        axes["opset"] = _labelled("opset", table["opset"])
        rest["opset"] = "$opset"
    if not axes:
        yield rest
        return
    if math.prod(map(len, axes.values())) > MAX_VARIANTS:
        raise InputError(f"each makes more than {MAX_VARIANTS} cases")
    for combination in itertools.product(*axes.values()):
        bindings = {variable: value for variable, (_, value) in zip(axes, combination, strict=True)}
        variant = _substitute(rest, bindings)
        variant["name"] = "-".join([table["name"], *(label for label, _ in combination)])
        yield variant


def _labelled(variable: str, values: object) -> list[tuple[str, Any]]:
    """Labels come from the values, never from their positions, so that adding one renames no other."""
    if isinstance(values, dict) and values:
        return list(values.items())
    if not isinstance(values, list) or not values:
        raise InputError(f"{variable} needs a list of values, or a table of them by label")
    if any(isinstance(value, list | dict) for value in values):
        raise InputError(f"each value of {variable} needs a label: write {variable} = {{ label = value }}")
    return [(value if isinstance(value, str) else f"{variable}{_text(value)}", value) for value in values]


def _substitute(value: Any, bindings: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, bindings) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, bindings) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("$") and value[1:] in bindings:
        return bindings[value[1:]]
    return _VARIABLE.sub(lambda match: _text(bindings.get(match[1], match[0])), value)


def _text(value: Any) -> str:
    """A value as ONNX text spells it."""
    if isinstance(value, list):
        return f"[{', '.join(json.dumps(item) if isinstance(item, str) else _text(item) for item in value)}]"
    return str(int(value) if isinstance(value, bool) else value)
