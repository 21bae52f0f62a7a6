"""Sequences of tensors as separate tensors, since the judge knows only tensors."""

from collections.abc import Mapping

from gradcheck.numeric import Array
from gradcheck.oracle import RuntimeValue


def leaves(values: Mapping[str, RuntimeValue]) -> dict[str, Array]:
    """Each tensor by name, the items of a sequence as `name#0`, `name#1` and so on."""
    found = {}
    for name, value in values.items():
        if isinstance(value, list):
            found.update(leaves({f"{name}#{index}": item for index, item in enumerate(value)}))
        elif value is not None:
            found[name] = value
    return found


def rebuild(name: str, like: RuntimeValue, tensors: Mapping[str, RuntimeValue]) -> RuntimeValue:
    """The inverse of `leaves` for one value with the structure of `like`."""
    if isinstance(like, list):
        return [rebuild(f"{name}#{index}", item, tensors) for index, item in enumerate(like)]
    return None if like is None else tensors[name]
