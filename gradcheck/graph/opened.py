"""A model opened for extension: inlined, upgraded, expanded and typed, then written back with its weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import onnx
from onnx import ModelProto

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.convert import read_graph, type_to_proto, write_nodes
from gradcheck.graph.editing import without_weights
from gradcheck.graph.expansion import MALFORMED, Expansion, Kept, needs_expansion, opset_of_definitions
from gradcheck.graph.files import ModelSource, load_annotated
from gradcheck.graph.inference import annotate
from gradcheck.graph.narrow_types import NARROW_IR, NARROW_OPSET, upgrade_for_narrow_types
from gradcheck.graph.refine import refine_types
from gradcheck.graph.upgrade import BASE_OPSET, OLDEST_OPSET, inline_functions, reach_oldest_opset, upgrade
from gradcheck.graph.values import Value, live_nodes
from gradcheck.protos import (
    FREE_INITIALIZERS_IR,
    all_names,
    all_nodes,
    copy_except,
    discard,
    initializer_names,
    is_float,
    opsets_of,
)

_Builder = TypeVar("_Builder", bound=GraphBuilder)


def feedable_defaults(model: ModelProto) -> set[str]:
    """The initializers that are only the defaults of inputs, so that nothing may be built on their values.

    Before IR version 4 every initializer had to be listed as an input. There the integers are constants.
    """
    names = initializer_names(model.graph).intersection(value.name for value in model.graph.input)
    if model.ir_version < FREE_INITIALIZERS_IR:
        names -= {tensor.name for tensor in model.graph.initializer if not is_float(tensor.data_type)}
    return names


class OpenModel(Generic[_Builder]):
    """A model's values by name, its nodes, and a builder that adds to them."""

    def __init__(
        self,
        source: ModelSource,
        builder: Callable[[Mapping[str, int], Iterable[str]], _Builder],
        kept: Kept,
        least_opset: int = BASE_OPSET,
    ) -> None:
        self.model, light = load_annotated(source)
        self._feedable = feedable_defaults(self.model)
        has_defaults = any(tensor.name in self._feedable for tensor in light.graph.initializer)
        if has_defaults or light.functions or opsets_of(light).get("", BASE_OPSET) < OLDEST_OPSET:
            # A function that has a rule stays a call, unless its body is too old to share the new opset.
            current = opsets_of(light).get("", BASE_OPSET) >= BASE_OPSET
            ruled = [(f.domain, f.name) for f in light.functions if kept(f.name, f.domain)]
            if ruled and not current:
                raise InputError(
                    f"the function {ruled[0][1]} has a rule, so the model needs opset {BASE_OPSET}"
                )
            light = without_weights(self.model)
            discard(light.graph.initializer, lambda tensor: tensor.name in self._feedable)
            light = annotate(reach_oldest_opset(inline_functions(light, ruled)))
        self._light, self._expands = light, needs_expansion(light, kept)
        opsets = opsets_of(light)
        opset = opsets.get("", BASE_OPSET)
        target = max(opset, least_opset, opset_of_definitions(light, kept) if self._expands else 0)
        self.builder = b = builder(opsets | {"": target}, all_names(light.graph))
        self.values: dict[str, Value] = {}
        expansion = Expansion(b, kept)
        self.refusals = expansion.refusals
        if self._expands:
            b.defined_types = expansion.types
        try:
            nodes = read_graph(b, light.graph, self.values).nodes
            if opset < BASE_OPSET:
                upgrade(b, nodes, opset)
            else:
                b.nodes.extend(nodes)
            if opset < NARROW_OPSET <= target:
                light.ir_version = max(light.ir_version, NARROW_IR)
                upgrade_for_narrow_types(b, b.nodes, opset)
            refine_types(b, b.nodes)
            if self._expands:
                nodes = list(b.nodes)
                b.nodes.clear()
                expansion.emit(nodes)
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(f"the model has a malformed node or constant ({error!r})") from error
        self.nodes = list(b.nodes)

    def write(self, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> ModelProto:
        """The model with further inputs and outputs, and the builder's nodes that a named value needs."""
        named = [y for node in self.builder.nodes for y in node.outputs if y is not None and y.name]
        nodes = live_nodes(self.builder.nodes, named)
        source, light = self.model.graph, self._light
        model = copy_except(self.model, "graph", "opset_import", "functions", "training_info")
        model.functions.extend(light.functions)
        model.ir_version = max(model.ir_version, light.ir_version, FREE_INITIALIZERS_IR)
        graph = model.graph
        graph.name = light.graph.name
        if source.doc_string:
            graph.doc_string = source.doc_string
        for field in ("input", "output", "initializer", "sparse_initializer", "metadata_props"):
            getattr(graph, field).extend(getattr(source, field))
        known = initializer_names(source)
        discard(graph.input, lambda value: value.name in known and value.name not in self._feedable)
        graph.initializer.extend(tensor for tensor in light.graph.initializer if tensor.name not in known)
        write_nodes(self.builder, nodes, graph.node.add)
        opsets = self.builder.opsets
        if self._expands:  # onnxruntime's files import every domain that it knows.
            used = {"", *(node.domain for node in all_nodes(graph, *model.functions))}
            opsets = {domain: version for domain, version in opsets.items() if domain in used}
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
        for values, infos in ((inputs, graph.input), (outputs, graph.output)):
            for value in values:
                infos.add(name=value.name, type=type_to_proto(value.type))
        # Annotations are kept only where they say what inference cannot: on the outputs of unknown operators.
        opaque = {y.name for node in nodes if node.domain for y in node.outputs if y is not None}
        graph.value_info.extend(value for value in source.value_info if value.name in opaque)
        return model


def expanded(model: ModelProto, kept: Kept) -> ModelProto:
    """The model with its definition in place of each operator that has one. If none has, the model itself."""
    if not needs_expansion(model, kept):
        return model
    opened = OpenModel(model, GraphBuilder, kept)
    for (domain, name), why in opened.refusals.items():
        raise UnsupportedError(f"cannot evaluate {f'{domain}.{name}'.lstrip('.')}: {why}")
    return opened.write()


def in_newest_form(model: ModelProto) -> ModelProto:
    """Without local functions, and with every node spelled as the newest opset would spell it.

    From opset 21 on, operators have only gained types, inputs and attributes.
    """
    local = {(function.domain, function.name) for function in model.functions}
    if not local and opsets_of(model).get("", NARROW_OPSET) >= NARROW_OPSET:
        return model
    return OpenModel(
        model, GraphBuilder, lambda name, domain: (domain, name) not in local, NARROW_OPSET
    ).write()
