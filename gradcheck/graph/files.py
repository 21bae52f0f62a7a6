"""Reading, validating and writing models."""

import math
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from gradcheck import ledger
from gradcheck.errors import InputError
from gradcheck.graph.checkpoints import steps_of
from gradcheck.graph.editing import sort_nodes, without_weights
from gradcheck.graph.external_data import load_external_data
from gradcheck.graph.inference import annotate
from gradcheck.graph.reading import PROTO_FORMATS, read_bytes, read_text
from gradcheck.graph.writing import check_room_beside, write_atomically, writing
from gradcheck.protos import (
    LAYOUT_DOMAINS,
    ML_DOMAIN,
    RUNTIME_DOMAIN,
    all_graphs,
    all_nodes,
    copy_except,
    copy_of,
    find_schema,
    is_unofficial,
    opsets_of,
)

if TYPE_CHECKING:
    import onnx_ir

ModelSource: TypeAlias = Union[ModelProto, "onnx_ir.Model", str, "os.PathLike[str]"]

# ONNX text that has no header is read at this opset, with the IR version that came with it.
DEFAULT_OPSET = 18
DEFAULT_IR = 8

# Real models nest control flow three or four deep. Protobuf's parsers give up at about 33.
MAX_NESTING = 28

# Protobuf cannot write a message of 2 GiB. This leaves room for the graph beside the weights.
MAX_INLINE_BYTES = 2**31 - 2**26

# Tensors below this size stay in the model file when weights are written beside it, as in `onnx.save`.
MIN_EXTERNAL_BYTES = 1024

# Characters of a parser's complaint, which may quote a whole line of weights.
_LONGEST_CAUSE = 200
# The IR version that added 4-bit integers. onnxruntime writes them into older files, and runs those.
_FOUR_BITS_IR = 10

_HELD: ContextVar[tuple[ModelProto, ModelProto] | None] = ContextVar("held model", default=None)

_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")


def load_model(source: ModelSource) -> ModelProto:
    """A valid model with sorted nodes, from a proto, an `onnx_ir.Model`, a path or ONNX text.

    The source is never modified, and a proto that needs no repair is returned as it is.
    """
    return load_annotated(source)[0]


@contextmanager
def holding_model(source: ModelSource) -> Iterator[ModelProto]:
    """`load_model` for a block that does not modify the model, within which loading it again is free.

    Nothing in the block can write over the model's files.
    """
    with ledger.guarding():
        loaded = load_annotated(source)
        token = _HELD.set(loaded)
        try:
            yield loaded[0]
        finally:
            _HELD.reset(token)


def load_annotated(source: ModelSource) -> tuple[ModelProto, ModelProto]:
    """What `load_model` returns, and a weightless copy of it with inferred types."""
    if (held := _HELD.get()) is not None and held[0] is source:
        return held
    try:
        return _validate(_read(source))
    except UnicodeDecodeError:
        raise InputError("the model is damaged: one of its names is not UTF-8") from None


def _validate(model: ModelProto) -> tuple[ModelProto, ModelProto]:
    if not model.HasField("graph") or not model.graph.output:
        raise InputError("the model has no graph, or its graph has no outputs")
    _check_opset(model)
    _check_weights(model)
    model = _with_imports(model)
    try:
        _check(model)
    except InputError as error:
        if "topologically sorted" not in str(error):
            raise
        model = copy_of(model)
        for graph in all_graphs(model.graph):
            sort_nodes(graph)
        _check(model)
    return model, annotate(without_weights(model), strict=True)


def _read(source: ModelSource) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    if isinstance(source, str) and "=>" in source and "{" in source:
        return _parse(source, "the text")
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    if (ir := sys.modules.get("onnx_ir")) and isinstance(source, ir.Model):  # Whoever has one has loaded it.
        return ir.to_proto(source)
    raise InputError(
        f"a model must be a ModelProto, an onnx_ir.Model, a path or ONNX text, not {type(source).__name__}"
    )


def code_in(text: str) -> str:
    """ONNX text without its strings and comments."""
    return re.sub(r'"(?:[^"\\]|\\.)*"|#.*', "", text)


def nesting(text: str) -> int:
    """How deep the brackets of ONNX text go."""
    brackets = re.findall(r"[{}()]", code_in(text))
    return max(accumulate(1 if bracket in "{(" else -1 for bracket in brackets), default=0)


def _parse(text: str, origin: str) -> ModelProto:
    text = text.removeprefix("\ufeff")
    if nesting(text) > MAX_NESTING:  # onnx's parser recurses without a limit of its own.
        raise InputError(f"{origin} is nested more than {MAX_NESTING} deep")
    try:
        model = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError, TypeError) as error:
        detail = error.args[0] if error.args else error
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        raise InputError(f"{origin} is not valid ONNX text: {' '.join(detail.split())}") from None
    if not model.opset_import:
        model.opset_import.add(domain="", version=DEFAULT_OPSET)
    if not model.ir_version:
        needed = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        model.ir_version = max(needed, DEFAULT_IR)
    return model


def _read_file(path: Path) -> ModelProto:
    suffix = path.suffix.lower()
    data = read_text(path) if suffix in (*_TEXT_SUFFIXES, *PROTO_FORMATS) else read_bytes(path)
    if not data:
        raise InputError(f"{path} is empty")
    if isinstance(data, str) and suffix not in PROTO_FORMATS:
        model = _parse(data, str(path))
    else:
        try:
            model = onnx.load_model_from_string(data, PROTO_FORMATS.get(suffix, "protobuf"))
        except DecodeError:
            raise InputError(f"{path} is not an ONNX model, or is truncated") from None
        except (text_format.ParseError, json_format.ParseError, RecursionError) as error:
            cause = textwrap.shorten(str(error), _LONGEST_CAUSE)
            raise InputError(f"{path} is not an ONNX model in {PROTO_FORMATS[suffix]}: {cause}") from None
        if not model.HasField("graph"):
            raise InputError(f"{path} is not an ONNX model, or is truncated: it holds no graph")
    load_external_data(model, path)
    return model


def _check_opset(model: ModelProto) -> None:
    """onnx would read a newer model by the schemas that it has, whatever has changed since."""
    known = onnx.defs.onnx_opset_version()
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version > known:
            raise InputError(
                f"the model uses opset {entry.version}, and onnx {onnx.__version__} knows those up to "
                f"{known}; upgrade onnx"
            )


def _with_imports(model: ModelProto) -> ModelProto:
    """onnxruntime runs the operators of these domains whether or not a model imports them."""
    missing = {RUNTIME_DOMAIN, ML_DOMAIN, *LAYOUT_DOMAINS} - opsets_of(model).keys()
    if used := missing.intersection(node.domain for node in all_nodes(model.graph)):
        model = copy_of(model)
        model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(used))
    return model


def _check_weights(model: ModelProto) -> None:
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            raise InputError(
                f"the external data of {tensor.name!r} is not loaded; pass the model's path instead"
            )
        try:
            if tensor.data_type != TensorProto.STRING:
                # One tensor at a time, so that the memory needed is that of the largest.
                size = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
                whole_bytes = size > 1 and tensor.HasField("raw_data")
                if whole_bytes and len(tensor.raw_data) != size * math.prod(tensor.dims):
                    raise InputError(f"the data of {tensor.name!r} does not fit its shape {tensor.dims}")
                if not whole_bytes:
                    onnx.checker.check_tensor(tensor)
                    onnx.numpy_helper.to_array(tensor)
        except KeyError:
            raise InputError(f"the initializer {tensor.name!r} has an unknown element type") from None
        except InputError:
            raise
        except (onnx.checker.ValidationError, ValueError, TypeError) as error:
            raise InputError(f"the initializer {tensor.name!r} is not valid: {error}") from None


def _check(model: ModelProto) -> None:
    light = without_weights(model)
    # The checker wants a rank on every input and a type on every output. Runtimes do not.
    for value in light.graph.output:
        if not value.type.WhichOneof("value"):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for value in (*light.graph.input, *light.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    try:
        onnx.checker.check_model(as_checked(light))
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InputError(f"the model is not valid: {' '.join(str(error).split())}") from None


def as_checked(model: ModelProto) -> ModelProto:
    """A copy that hides the nodes that runtimes run although the checker refuses them.

    These are onnxruntime's own normalisations, and definitions that onnx has deprecated and then replaced,
    such as GroupNormalization at opset 18. Those are checked by their successors.
    """
    model = copy_of(model)
    if any(tensor.data_type in (TensorProto.INT4, TensorProto.UINT4) for tensor in model.graph.initializer):
        model.ir_version = max(model.ir_version, _FOUR_BITS_IR)
    opsets = max(opsets_of(model).get("", 1), 1), onnx.defs.onnx_opset_version()
    for node in all_nodes(model.graph, *model.functions):
        old, new = (find_schema(str(node.op_type), opset) for opset in opsets)
        if old and new and old.deprecated and not new.deprecated and not node.domain:
            onnx.checker.check_node(node)
            node.CopyFrom(onnx.helper.make_node("Sum", node.input, node.output))
        elif is_unofficial(node, opsets[0]):
            node.CopyFrom(onnx.helper.make_node("Split", node.input[:1], [y for y in node.output if y]))
    return model


def save_model(model: ModelProto, path: str | os.PathLike[str]) -> None:
    """Write a model atomically, in the format of its suffix. Past 2 GB its weights go in `<path>.data`."""
    path = Path(path)
    if model.training_info:
        check_training_path(path)
    if path.suffix.lower() in _TEXT_SUFFIXES:
        write_atomically(path, onnx.printer.to_text(model))
        return
    format_ = PROTO_FORMATS.get(path.suffix.lower())
    if not format_ and sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MAX_INLINE_BYTES:
        _save_with_external_data(model, path)
        return
    with writing(path, steps_of(model)) as file:
        file.write(onnx.serialization.registry.get(format_ or "protobuf").serialize_proto(model))


def check_training_path(path: str | os.PathLike[str]) -> None:
    """Refuse a path whose format would lose a model's `training_info`."""
    if Path(path).suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"cannot write {path}: ONNX text cannot hold training_info; use .onnx")


def _save_with_external_data(model: ModelProto, path: Path) -> None:
    check_room_beside(path, "weights past 2 GB")
    location = f"{path.name}.data"
    shell = copy_except(model, "graph")
    shell.graph.CopyFrom(copy_except(model.graph, "initializer"))
    with writing(path, steps_of(model)) as model_file, writing(path.with_name(location)) as data_file:
        for tensor in model.graph.initializer:
            data = tensor.raw_data
            if len(data) < MIN_EXTERNAL_BYTES:
                shell.graph.initializer.append(tensor)
                continue
            stub = shell.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            stub.data_location = TensorProto.EXTERNAL
            for key, entry in (("location", location), ("offset", data_file.tell()), ("length", len(data))):
                stub.external_data.add(key=key, value=str(entry))
            data_file.write(data)
        model_file.write(shell.SerializeToString())
