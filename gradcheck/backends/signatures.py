"""The one form in which a row sees an operator: that of the newest opset, with its defaults filled in."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from gradcheck.protos import default_attributes, find_schema

_NEWEST = 2**30

# The inputs that say how to compute and hold no data, by their names in the schemas.
_NUMBERS = ("K", "axis", "depth", "dft_length", "frame_length", "frame_step", "k", "ratio", "training_mode")
_LISTS = (
    *("axes", "block_shape", "ends", "image_shape", "nonpad_kv_seqlen", "output_shape", "pads", "repeats"),
    *(
        "roi",
        "scales",
        "sequence_lens",
        "shape",
        "size",
        "sizes",
        "split",
        "starts",
        "steps",
        "write_indices",
    ),
)
# Names that stand for a setting in one operator only. Compress's condition decides a shape.
_AMBIGUOUS = {"K": "TopK", "condition": "Compress"}


def schema_of(operator: str) -> onnx.defs.OpSchema | None:
    """`operator` has its domain in front, unless that is the default one."""
    domain, _, name = operator.rpartition(".")
    return find_schema(name, _NEWEST, domain)


@cache
def input_names(operator: str) -> list[str]:
    """Empty if the installed onnx does not know the operator."""
    schema = schema_of(operator)
    return [formal.name for formal in schema.inputs] if schema else []


def is_setting(operator: str, position: int) -> bool:
    """Whether an input arrives as Python numbers."""
    name = "".join(input_names(operator)[position : position + 1])
    if name in _AMBIGUOUS:
        return operator == _AMBIGUOUS[name]
    return name in _NUMBERS or name in _LISTS


def is_number(operator: str, position: int) -> bool:
    """Whether a setting is one number, as opposed to a list."""
    return input_names(operator)[position] in _NUMBERS


def as_setting(operator: str, position: int, value: np.ndarray) -> Any:
    items = np.ravel(value.astype(float) if value.dtype.kind == "V" else value).tolist()
    return items[0] if is_number(operator, position) else items


def defaults_of(operator: str, shapes: Sequence[tuple[int, ...] | None]) -> dict[str, Any]:
    """Each attribute's default for inputs of these shapes, or `None` if it has none."""
    if (schema := schema_of(operator)) is None:
        return {}
    defaults = dict.fromkeys(schema.attributes) | dict(
        default_attributes(schema.name, _NEWEST, schema.domain)
    )
    # The schemas give the defaults that follow from a shape only in words.
    if operator == "Transpose":
        defaults["perm"] = list(reversed(range(len(shapes[0] or ()))))
    if "strides" in defaults:
        count = len(shapes[0] or ()) - 2 if operator != "Col2Im" else (shapes[1] or (0,))[0]
        fillings = {"strides": [1], "dilations": [1], "output_padding": [0], "pads": [0, 0]}
        defaults |= {name: filling * count for name, filling in fillings.items() if name in defaults}
        if "group" in defaults and "kernel_shape" in defaults and "W" in input_names(operator):
            defaults["kernel_shape"] = list((shapes[1] or ())[2:])
    if "hidden_size" in defaults:
        defaults["hidden_size"] = (shapes[2] or (0,))[-1]
    return defaults
