"""Telling masks and tables of positions from weights, by their values."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, numpy_helper

from gradcheck.oracle import operators_that
from gradcheck.protos import all_nodes, upstream

# Whatever these read beside their data is a weight, whatever it holds. Einsum also multiplies positions by
# their frequencies.
_LAYERS = operators_that("contract") - {"Einsum"}
# The smallest penalty that masks use, which is BERT's. No trained weight comes near it.
_MASKED = -10000
# Swin's, which stands among zeros alone.
_MASKED_IN_WINDOWS = -100
# Sines and cosines of float32 or float16 obey their identity to within this.
_IDENTITY_ERROR = 1e-3


def constant_tables(graph: GraphProto, tensors: Mapping[str, TensorProto]) -> set[str]:
    """Those of the graph's float tensors that hold a mask, sines and cosines, or their frequencies."""
    tables = set()
    sure = {name for node in all_nodes(graph) if node.op_type in _LAYERS for name in node.input[1:]}
    waves = [name for node in graph.node if node.op_type in ("Sin", "Cos", "Shape") for name in node.output]
    direct = upstream(graph.node, [info.name for info in graph.output], waves)
    alike: dict[tuple[int, ...], dict[str, NDArray[Any]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name not in sure and 0 not in tensor.dims and tensor.dims:
            x = numpy_helper.to_array(tensor)
            if _is_mask(x) or _is_sinusoid(x) or (name not in direct and _is_spectrum(x)):
                tables.add(name)
            elif x.ndim > 1:
                alike[x.shape][name] = x
    for group in alike.values():
        tables.update(
            name for pair in combinations(group, 2) if _are_rotation(*map(group.get, pair)) for name in pair
        )
    return tables


def _is_mask(x: NDArray[Any]) -> bool:
    if x.min() <= _MASKED and (x.min() == -np.inf or len(np.unique(x)) <= 2):
        return True
    if x.min() <= _MASKED_IN_WINDOWS and np.isin(x, (0, x.min())).all():
        return True
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
    return is_square and bool((x == np.tri(x.shape[-1], dtype=bool)).all())


def _is_sinusoid(x: NDArray[Any]) -> bool:
    """Whether each row is made of the sines and cosines of some angles, so that its mean square is a half."""
    if x.ndim < 2 or x.size == x.shape[-1] or np.abs(x).max() > 1:
        return False
    return bool(np.abs(np.square(x, dtype=np.float32).mean(-1) - 0.5).max() < _IDENTITY_ERROR)


def _is_spectrum(x: NDArray[Any]) -> bool:
    """Whether this is a vector of frequencies that fall from 1, as rotary and time embeddings have."""
    return (
        x.size == max(x.shape) > 1
        and 0 < x.flat[0] <= 1
        and bool((np.diff(x.ravel()) < 0).all() and x.min() > 0)
    )


def _are_rotation(first: Any, second: Any) -> bool:
    """Whether these are the cosines and sines of the same angles, perhaps both scaled."""
    for count in (2, first.size):  # Two elements settle nearly every pair.
        radius = np.hypot(first.ravel()[-count:], second.ravel()[-count:], dtype=np.float32)
        if not np.ptp(radius) < _IDENTITY_ERROR * radius[0]:
            return False
    return bool(np.ptp(first) and np.ptp(second))
