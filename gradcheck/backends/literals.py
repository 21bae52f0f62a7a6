"""Values as Python source that gives them back exactly."""

import math
import re
from typing import Any

import numpy as np

WIDTH = 100
"""Columns."""
MOST_SPELLED = 256
"""Elements. A larger array would fill a screen, and goes into a file beside the script."""

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""")


class Literals:
    """Writes arrays, and collects what they need."""

    def __init__(self) -> None:
        self.data: dict[str, np.ndarray] = {}
        """The large ones, which a script reads from `data`."""

    def of(self, value: Any) -> str:
        """Of an array, a sequence of values or `None`."""
        if value is None or isinstance(value, list):
            return "None" if value is None else f"[{', '.join(map(self.of, value))}]"
        array = np.asarray(value)
        dtype = dtype_text(array.dtype)
        if array.dtype.kind in "OSU":
            return f"np.array({plain(array.tolist())}, object).reshape({array.shape})"
        if array.size != 1 and is_uniform(array):
            fill = numbers(array.reshape(-1)[:1]) or [0]
            maker = {"0": "zeros", "0.0": "zeros", "1": "ones", "1.0": "ones"}.get(repr(fill[0]))
            return f"np.{maker or 'full'}({array.shape}, {'' if maker else f'{plain(fill[0])}, '}{dtype})"
        if array.size <= MOST_SPELLED:
            return f"np.array({plain(numbers(array))}, {dtype})"
        stored = array.astype(np.float32) if is_exotic(array.dtype) else array
        same = (
            name
            for name, kept in self.data.items()
            if (kept.dtype, kept.shape, kept.tobytes()) == (stored.dtype, stored.shape, stored.tobytes())
        )
        self.data[name := next(same, f"array{len(self.data)}")] = stored
        return f'data["{name}"]' if stored is array else f'data["{name}"].astype({dtype})'


def is_exotic(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of ml_dtypes."""
    return dtype.type.__module__ != "numpy"


def is_uniform(array: np.ndarray) -> bool:
    return array.tobytes() == array.reshape(-1)[:1].tobytes() * array.size


def is_short(array: np.ndarray) -> bool:
    """Whether nested lists are a good way to write it."""
    return 0 < array.size <= MOST_SPELLED


def dtype_text(dtype: np.dtype[Any]) -> str:
    if is_exotic(dtype):
        return f"ml_dtypes.{dtype.name}"
    return "bool" if dtype.kind == "b" else f"np.{dtype.name}"


def numbers(array: np.ndarray) -> Any:
    """As nested lists, with the fewest digits that give each element back in its type."""
    if array.dtype.kind in "biuc" or array.dtype == np.float64:
        return array.tolist()
    wide = array.astype(np.float32) if is_exotic(array.dtype) else array
    return np.reshape([float(str(element)) for element in wide.flat], array.shape).tolist()


def plain(value: Any) -> str:
    """Of numbers and text, alone or in lists. It is all ASCII."""
    if isinstance(value, list):
        return f"[{', '.join(map(plain, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    return ascii(value)


def wrapped(line: str) -> str:
    """A statement with double quotes. One that is too long breaks after commas, in the outermost brackets."""
    text, depth, breaks = "", 0, {}
    for token in _TOKEN.findall(line):
        depth += (token in "([{") - (token in ")]}")
        if token == " " and depth and text.endswith(","):
            breaks[len(text)] = depth
        text += f'"{token[1:-1]}"' if re.fullmatch(r"""'[^"\\]*'""", token) else token
    lines, start, indent = list[str](), 0, " " * (len(line) - len(line.lstrip()) + 4)
    while len(text) > (end := start + WIDTH - (len(indent) if lines else 0)):
        places = [place for place in range(end, start + WIDTH // 2, -1) if place in breaks]
        places = places or [place for place in breaks if place > end][:1]
        if not places:
            break
        place = min(places, key=breaks.__getitem__)
        lines.append(text[start:place])
        start = place + 1
    return f"\n{indent}".join([*lines, text[start:]])
