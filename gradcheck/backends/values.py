"""Values on their way into and out of a backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

RuntimeValue = Any
"""An array, a list of values for a sequence, a dict for a map, or None for an empty optional."""
RuntimeValues = dict[str, RuntimeValue]


def to_value(value: Any, *, copy: bool = True) -> RuntimeValue:
    """Turn anything tensor-like into C-ordered arrays of the same dtype and shape.

    With `copy`, the result shares no memory with `value`.
    """
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: to_value(item, copy=copy) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _holds_numbers(value):
        return [to_value(item, copy=copy) for item in value]
    array = np.asarray(_unwrap(value), order="C")
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        within = " with items that are no numbers, such as None" if array.ndim else ""
        raise TypeError(f"expected a tensor, got {type(value).__name__}{within}")
    return array.copy() if copy else array


def by_name(results: Any, names: Sequence[str], what: str, *, copy: bool = True) -> RuntimeValues:
    """Read what a backend returned: a dict by name, a list or tuple in order, or a lone tensor."""
    if isinstance(results, Mapping):
        return {name: to_value(results[name], copy=copy) for name in names if name in results}
    if results is None:
        raise TypeError(f"got None in place of the {what}")
    if not isinstance(results, list | tuple):
        results = [results]
    if len(results) != len(names):
        raise TypeError(f"got {len(results)} {what}, expected {len(names)}: {', '.join(names)}")
    return {name: to_value(value, copy=copy) for name, value in zip(names, results, strict=True)}


def _holds_numbers(items: Sequence[Any]) -> bool:
    """Whether nested lists spell out one tensor, as opposed to a sequence of tensors."""
    if not items:
        return False
    first = items[0]
    return _holds_numbers(first) if isinstance(first, list | tuple) else type(first) in (bool, int, float)


def _unwrap(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray | np.generic):
        return tensor
    if hasattr(tensor, "detach") and hasattr(tensor, "cpu"):  # PyTorch and its likes
        tensor = tensor.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":  # numpy() refuses it; the trip through float32 is exact
            import ml_dtypes

            return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    for method in ("numpy", "asnumpy", "to_numpy"):
        if callable(convert := getattr(tensor, method, None)):
            return convert()
    return tensor
