"""From protos to programs: finding each node's kernel and binding its attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import expanded, value_types
from gradcheck.oracle.program import Frame, Program, Step
from gradcheck.oracle.registry import KERNELS, Kernel
from gradcheck.oracle.rounding import Signature, as_inferred, type_of
from gradcheck.oracle.values import FLOAT64, RuntimeValue, each, from_proto, widen
from gradcheck.protos import (
    FLOATS,
    canonical_domain,
    copy_of,
    default_attributes,
    find_schema,
    has_body,
    operator_of,
    opsets_of,
    plain_attribute,
)

# Subgraphs and function calls recurse. Real models nest a handful deep; this fits Python's default stack.
MAX_NESTING = 64
# Functions that each call the next one twice expand exponentially. No real model comes near this many calls.
MAX_CALLS = 100_000


@cache
def _signature(domain: str, name: str, opset: int) -> Signature | None:
    return Signature(schema) if (schema := find_schema(name, opset, domain)) else None


def _plain(attribute: AttributeProto) -> Any:
    stored = attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)
    return from_proto(plain_attribute(attribute)) if stored else plain_attribute(attribute)


@dataclass(frozen=True)
class NodeInfo:
    """What a kernel may need to know about its node, besides inputs and attributes."""

    proto: onnx.NodeProto
    name: str  # the first output
    version: int  # of the operator's schema
    compiler: Compiler

    @property
    def schema(self) -> OpSchema:
        return onnx.defs.get_schema(self.proto.op_type, self.version, canonical_domain(self.proto.domain))

    def wants(self, index: int) -> bool:
        return index < len(self.proto.output) and bool(self.proto.output[index])

    def declared_dtype(self, index: int) -> np.dtype[Any]:
        """The ONNX type of an input. This costs shape inference, and reaches the top level only."""
        name = self.proto.input[index]
        declared = None if self.compiler.depth else self.compiler.types().get(name)
        if declared is None or not declared.tensor_type.elem_type:
            raise UnsupportedError(f"the oracle cannot tell the type of {name!r} for {self.proto.op_type}")
        return np.dtype(helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type))

    def dtype(self, elem_type: int) -> np.dtype[Any]:
        """The dtype in which this evaluator holds an ONNX element type."""
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(elem_type))
        return FLOAT64 if dtype in FLOATS and not self.compiler.rounded else dtype


@dataclass(frozen=True)
class Compiler:
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    rounded: bool
    types: Callable[[], Mapping[str, onnx.TypeProto]]  # of the model's top-level values
    draw: int  # other numbers give the random operators other draws
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function being compiled
    depth: int = 0
    missing: set[str] = field(default_factory=set)
    calls: Iterator[int] = field(default_factory=count)

    def graph(self, graph: onnx.GraphProto) -> Program:
        inputs, outputs = [info.name for info in graph.input], [info.name for info in graph.output]
        return Program(self._steps(graph.node), inputs, outputs, self.rounded, graph)

    def function(self, function: onnx.FunctionProto, given: Iterable[AttributeProto]) -> Program:
        if next(self.calls) >= MAX_CALLS:
            raise InputError(f"the model's functions expand to more than {MAX_CALLS:,} calls")
        inner = replace(
            self._nested(),
            opsets={**self.opsets, **opsets_of(function)},
            arguments={attribute.name: attribute for attribute in (*function.attribute_proto, *given)},
        )
        return Program(inner._steps(function.node), function.input, function.output, self.rounded)

    def refuse_missing(self) -> None:
        if self.missing:
            raise UnsupportedError(
                f"the oracle has no forward for {', '.join(sorted(self.missing))}; "
                "register one with gradcheck.forward"
            )

    def _nested(self) -> Compiler:
        if self.depth >= MAX_NESTING:
            raise InputError(f"subgraphs and functions are nested more than {MAX_NESTING} deep")
        return replace(self, depth=self.depth + 1)

    def _steps(self, nodes: Iterable[onnx.NodeProto]) -> list[Step]:
        return [step for node in nodes if (step := self._step(self._resolved(node) if self.depth else node))]

    def _resolved(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """`node` with the attributes of the function call in place of references to them."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        copy = copy_of(node)
        del copy.attribute[:]
        for attribute in node.attribute:
            source = self.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if source is not None:
                copy.attribute.append(source)
                copy.attribute[-1].name = attribute.name
        return copy

    def _step(self, proto: onnx.NodeProto) -> Step | None:
        domain, op_type = canonical_domain(proto.domain), proto.op_type
        inputs, outputs = list(proto.input), list(proto.output)
        while inputs and not inputs[-1]:
            inputs.pop()
        reads = [name for name in inputs if name]
        name = next(filter(None, outputs), "")
        label = operator_of(proto)

        step = partial(
            Step, label, name, inputs, outputs, reads, rounded=self.rounded, proto=proto, opsets=self.opsets
        )

        if self.functions and (local := self.functions.get((domain, op_type, proto.overload))):
            return step(_CALL, partial(_call, body=self.function(local, proto.attribute), label=name), None)

        opset, kernel = self.opsets.get(domain, 1), KERNELS.get((domain, op_type))
        schema, signature = find_schema(op_type, opset, domain), _signature(domain, op_type, opset)
        node = NodeInfo(proto, name, schema.since_version if schema else opset, self)
        attributes = dict(default_attributes(op_type, opset, domain))
        for attribute in proto.attribute:
            if attribute.type == AttributeProto.GRAPH:
                body = attributes[attribute.name] = self._nested().graph(attribute.g)
                reads += body.captured
            else:
                attributes[attribute.name] = _plain(attribute)
        if kernel is None and schema and has_body(schema):
            return step(
                _STANDARD, partial(_call_standard, node=node, bodies={}), signature, attributes=attributes
            )
        if kernel is None:
            self.missing.add(label)
            return None
        if not kernel.parameters.issuperset(attributes) and not kernel.takes_any_attribute:
            self.missing.add(f"{label} with {' and '.join(sorted(attributes.keys() - kernel.parameters))}")
        if "node" in kernel.parameters:
            attributes["node"] = node
        function = partial(kernel.function, **attributes) if attributes else kernel.function
        return step(kernel, function, signature, attributes=attributes)


def _call(*inputs: RuntimeValue, body: Program, label: str, frame: Frame) -> tuple[RuntimeValue, ...]:
    omitted = [None] * (len(body.inputs) - len(inputs))
    return tuple(frame.call(body, [*inputs, *omitted], label))


def _standard_body(node: NodeInfo, inputs: Sequence[RuntimeValue]) -> Program:
    """The function body that the operator's schema gives for these inputs, to be run in float64."""
    schema: Any = node.schema
    if schema.has_function:
        function = schema.function_body
    else:
        types = [type_of(x).SerializeToString() for x in inputs]
        function = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(node.proto.SerializeToString(), types)
        )
    if not function.node:
        raise UnsupportedError(f"the oracle has no forward for this form of {node.proto.op_type}")
    del function.output[len(node.proto.output) :]
    defaults = [
        attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.type
    ]
    compiler = replace(node.compiler, rounded=False, missing=set())
    body = compiler.function(function, [*defaults, *node.proto.attribute])
    compiler.refuse_missing()
    return body


def _call_standard(
    *inputs: RuntimeValue, node: NodeInfo, bodies: dict[object, Program], frame: Frame
) -> tuple[RuntimeValue, ...]:
    key = tuple(None if x is None else (x.dtype, x.shape[1:]) for x in inputs)
    if key not in bodies:
        bodies[key] = _standard_body(node, inputs)
    frame = replace(frame, observer=None)  # To an observer it is one operator.
    results = _call(*(each(widen, x) for x in inputs), body=bodies[key], label=node.name, frame=frame)
    if not node.compiler.rounded:
        return results
    return as_inferred(node.schema, node.proto, inputs, results)


_CALL = Kernel(_call, raw=True)
_STANDARD = Kernel(_call, raw=True, chained=True)


def has_kernel(name: str, domain: str) -> bool:
    return (canonical_domain(domain), name) in KERNELS


def compile_model(model: onnx.ModelProto, rounded: bool, draw: int) -> Program:
    model = expanded(model, has_kernel)
    functions = {
        (canonical_domain(function.domain), function.name, function.overload): function
        for function in model.functions
    }
    compiler = Compiler(opsets_of(model), functions, rounded, cache(partial(value_types, model)), draw)
    program = compiler.graph(model.graph)
    compiler.refuse_missing()
    if program.captured:
        raise InputError(f"the model uses values that nothing defines: {sorted(program.captured)}")
    return program
