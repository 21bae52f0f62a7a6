"""From a case's text to a typed ONNX model, and from that to its poses."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.catalog.case import Case
from gradcheck.catalog.schemas import ONNX_TYPE_NAMES, standard_operators
from gradcheck.catalog.values import Array, numpy_type
from gradcheck.catalog.wiring import wire
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import INVENTED, MAX_NESTING, as_checked, infer_types, load_model, nesting
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.phrases import suggestion
from gradcheck.protos import FLOAT_CODES, FREE_INITIALIZERS_IR, all_nodes, copy_of, declaration

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|inf|nan)"
_LITERAL = re.compile(rf"(\$T\s*(?:\[[^\]]*\])?\s*(?:\w+\s*=?\s*)?)\{{((?:\s*{_NUMBER}\s*(?:,|(?=\}})))*)\}}")
_TYPE_ATTRIBUTE = re.compile(r"(=\s*)\$T(?=\s*[,>])")
_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError)


def build_model(case: Case, dtype: str, values: Mapping[str, Array]) -> onnx.ModelProto:
    """The static pose, checked against the schemas. `values` holds the inputs and the constants."""
    model = _parse(case, dtype)
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    if missing := [info.name for info in graph.input if info.name not in values and info.name not in stored]:
        raise InputError(f"the model's input {missing[0]} is not among the case's inputs")
    for node in all_nodes(graph):
        if (
            not node.domain
            and node.op_type not in standard_operators()
            and ("", node.op_type) not in DEFINITIONS
        ):
            raise InputError(
                f"unknown operator {node.op_type!r}.{suggestion(node.op_type, standard_operators())}"
            )
    read = {name for node in all_nodes(graph) for name in node.input}
    declared = {info.name: info for info in graph.output}
    unread = [name for node in graph.node for name in node.output if name and name not in read]
    names = case.outputs or list(declared) or unread
    known = {*values, *stored, *(name for node in graph.node for name in node.output)}
    if unknown := [name for name in (*names, *case.wrt) if name not in known]:
        raise InputError(f"the graph has no value named {unknown[0]}")
    outputs = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in names]
    del graph.input[:], graph.output[:]
    graph.input.extend(declaration(name, values[name]) for name in case.inputs)
    graph.output.extend(outputs)
    graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in case.constants)
    try:
        _infer_outputs(model)
        if not all(_is_complete(info.type) for info in graph.output):
            _observe_outputs(model, {name: values[name] for name in case.inputs}, dtype)
        wire(case, graph)
        onnx.checker.check_model(as_checked(model))
    except _INVALID as error:
        raise InputError(f"the graph is not valid in {dtype}: {' '.join(str(error).split())}") from None
    return model


def symbolic_pose(case: Case, static: onnx.ModelProto) -> onnx.ModelProto:
    """The same model with the inputs' sizes hidden behind names."""
    model = copy_of(static)
    del model.graph.value_info[:]
    for position, info in enumerate(model.graph.input):
        tensor = case.inputs[info.name]
        if not tensor.varies_in_shape:
            continue
        stem = info.name if info.name.isidentifier() else f"input{position}"
        for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
            size = tensor.symbolic[axis] if isinstance(tensor.symbolic, tuple) else f"{stem}_{axis}"
            if isinstance(size, str):
                dimension.dim_param = size
    for info in model.graph.output:
        for dimension in _dimensions(info.type):
            dimension.Clear()
    try:
        _infer_outputs(model)
    except _INVALID as error:
        raise InputError(f"the symbolic pose is not valid: {' '.join(str(error).split())}") from None
    return model


def weights_pose(case: Case, static: onnx.ModelProto, values: Mapping[str, Array]) -> onnx.ModelProto:
    """The same model with the case's weights stored in it."""
    model = copy_of(static)
    del model.graph.input[:]
    model.graph.input.extend(info for info in static.graph.input if info.name not in case.weights)
    model.graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in case.weights)
    return model


def _parse(case: Case, dtype: str) -> onnx.ModelProto:
    if isinstance(case.model, Path):
        return load_model(case.model)
    if isinstance(case.model, bytes):
        return onnx.load_from_string(case.model)
    text = _fill(case.graph or case.model or "", dtype, case.opset)
    text = text if case.model else f"case () => () {{{text}\n}}"
    if nesting(text) > MAX_NESTING:
        raise InputError(f"the graph is nested more than {MAX_NESTING} deep")
    try:
        model = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, *_INVALID, IndexError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        detail = " ".join(detail.replace("case () => () {", "").split())
        raise InputError(f"the graph is not ONNX text: {detail}") from None
    imported = {entry.domain for entry in model.opset_import}
    for domain in sorted({"", *(node.domain for node in all_nodes(model.graph))} - imported):
        model.opset_import.append(helper.make_opsetid(domain, 1 if domain else case.opset))
    if not model.ir_version:
        needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        model.ir_version = max(needed, 8 if model.functions else FREE_INITIALIZERS_IR)
    return model


def _fill(text: str, dtype: str, opset: int) -> str:
    """Replace `$opset` and `$T`, which is a type's name, or its number where it is an attribute."""
    element = numpy_type(dtype)

    def as_bits(match: re.Match[str]) -> str:
        numbers = np.array([float(word) for word in match[2].split(",") if word.strip()])
        return f"{match[1]}{{{', '.join(map(str, numbers.astype(element).view(np.uint16)))}}}"

    if element.itemsize == 2:
        text = _LITERAL.sub(as_bits, text)  # ONNX text spells 16-bit floats by their bits
    text = _TYPE_ATTRIBUTE.sub(rf"\g<1>{FLOAT_CODES[dtype]}", text)
    return re.sub(r"\$T\b", ONNX_TYPE_NAMES[dtype], text).replace("$opset", str(opset))


def _infer_outputs(model: onnx.ModelProto) -> None:
    inferred = infer_types(model, strict=True)
    types = {info.name: info.type for info in (*inferred.graph.value_info, *inferred.graph.input)}
    for info, found in zip(model.graph.output, inferred.graph.output, strict=True):
        info.type.CopyFrom(found.type if found.type.WhichOneof("value") else types.get(info.name, found.type))
        for dimension in _dimensions(info.type):
            if dimension.dim_param.startswith(INVENTED):
                dimension.Clear()


def _observe_outputs(model: onnx.ModelProto, feeds: Mapping[str, Array], dtype: str) -> None:
    """Take from the oracle the ranks and types that inference cannot find: a Loop's, a custom operator's."""
    from gradcheck.oracle import Evaluator

    try:
        results = Evaluator(model).run(dict(feeds))
    except UnsupportedError as error:
        raise InputError(f"the types of its outputs cannot be inferred, and {error}") from None
    for info in model.graph.output:
        value = results[info.name]
        if not _is_complete(info.type) and not isinstance(value, list):
            value = np.asarray(value)
            typed = value.astype(numpy_type(dtype)) if value.dtype == np.float64 else value
            element = info.type.tensor_type.elem_type or helper.np_dtype_to_tensor_dtype(typed.dtype)
            info.type.CopyFrom(helper.make_tensor_type_proto(element, [None] * value.ndim))


def _is_complete(kind: onnx.TypeProto) -> bool:
    if kind.HasField("tensor_type"):
        return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")
    return kind.WhichOneof("value") is not None


def _dimensions(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension]:
    if (inner := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return _dimensions(getattr(kind, inner).elem_type)
    return list(kind.tensor_type.shape.dim)
