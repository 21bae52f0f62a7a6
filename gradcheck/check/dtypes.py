"""The dtypes of a model's values."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gradcheck.graph import value_types


def dtype_of(type_: onnx.TypeProto) -> np.dtype[Any] | None:
    """The element type of a tensor, or of the tensors in a sequence or an optional."""
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    code = type_.tensor_type.elem_type
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else None


class Types:
    """The dtypes of a model's values. Inference runs only if a value does not declare its own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._declared = {
            info.name: dtype_of(info.type) for info in (*model.graph.output, *model.graph.input)
        } | {t.name: np.dtype(helper.tensor_dtype_to_np_dtype(t.data_type)) for t in model.graph.initializer}

    @cached_property
    def _inferred(self) -> Mapping[str, onnx.TypeProto]:
        return value_types(self._model)

    def __getitem__(self, name: str) -> np.dtype[Any] | None:
        if (dtype := self._declared.get(name)) is not None:
            return dtype
        return dtype_of(self._inferred[name]) if name in self._inferred else None
