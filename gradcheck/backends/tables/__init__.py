"""Engines that do not read ONNX: a table with a row for each operator, and helpers for writing rows."""

from gradcheck.backends.tables.conventions import (
    Windows,
    batch_indices,
    element_indices,
    pad_widths,
    reduction,
    reshaped,
    resize_scales,
    resized_shape,
    slice_ranges,
    sliding,
    split_sizes,
    spreading,
)
from gradcheck.backends.tables.framework import Framework
from gradcheck.backends.tables.rows import require
from gradcheck.backends.tables.table import OperatorTable

__all__ = [
    "Framework",
    "OperatorTable",
    "Windows",
    "batch_indices",
    "element_indices",
    "pad_widths",
    "reduction",
    "require",
    "reshaped",
    "resize_scales",
    "resized_shape",
    "slice_ranges",
    "sliding",
    "split_sizes",
    "spreading",
]
