"""Bringing a model to the form that rules are written for: opset 18 or later, without local functions."""

from collections.abc import Sequence

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import ModelProto

from gradcheck.errors import InputError
from gradcheck.graph.protos import opsets_of

BASE_OPSET = 18


def inline_functions(model: ModelProto, kept: Sequence[tuple[str, str]] = ()) -> ModelProto:
    """The model with each call of a local function, but those in `kept`, replaced by its body."""
    if len(model.functions) == len(kept):
        return model
    return onnx.inliner.inline_selected_functions(model, list(kept), exclude=True)


def upgrade(model: ModelProto) -> ModelProto:
    """The model at opset 18, if it is older."""
    if "" not in opsets_of(model):
        model.opset_import.add(domain="", version=BASE_OPSET)
    if opsets_of(model)[""] >= BASE_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, BASE_OPSET)
    except RuntimeError as error:
        raise InputError(f"cannot upgrade the model to opset {BASE_OPSET}: {error}") from None
