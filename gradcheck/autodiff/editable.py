"""A model opened for extension: upgraded, inlined and typed, then written back with its weights."""

import difflib
from collections.abc import Iterable, Sequence

import onnx
from onnx import ModelProto

from gradcheck.autodiff.sweep import MALFORMED, Sweep
from gradcheck.errors import InputError
from gradcheck.graph import ModelSource, Value, all_names, opsets_of, without_weights
from gradcheck.graph.convert import read_graph, type_to_proto, write_nodes
from gradcheck.graph.files import load_annotated
from gradcheck.graph.inference import annotate
from gradcheck.graph.refine import refine_types
from gradcheck.graph.upgrade import BASE_OPSET, OLDEST_OPSET, inline_functions, reach_oldest_opset, upgrade
from gradcheck.graph.values import live_nodes
from gradcheck.protos import FREE_INITIALIZERS_IR, copy_except, initializer_names
from gradcheck.rules.registry import has_rule


class EditableModel:
    """A model's values by name, its nodes, and a builder that adds to them."""

    def __init__(self, source: ModelSource) -> None:
        self.model, light = load_annotated(source)
        if light.functions or opsets_of(light).get("", BASE_OPSET) < OLDEST_OPSET:
            # A function that has a rule stays a call, unless its body is too old to share the new opset.
            current = opsets_of(light).get("", BASE_OPSET) >= BASE_OPSET
            ruled = [(f.domain, f.name) for f in light.functions if has_rule(f.name, f.domain)]
            if ruled and not current:
                raise InputError(
                    f"the function {ruled[0][1]} has a rule, so the model needs opset {BASE_OPSET}"
                )
            light = annotate(reach_oldest_opset(inline_functions(without_weights(self.model), ruled)))
        self._light = light
        opsets = opsets_of(light)
        opset = opsets.get("", BASE_OPSET)
        self.builder = b = Sweep(opsets | {"": max(opset, BASE_OPSET)}, all_names(light.graph))
        self.values: dict[str, Value] = {}
        try:
            nodes = read_graph(b, light.graph, self.values).nodes
            if opset < BASE_OPSET:
                upgrade(b, nodes, opset)
            else:
                b.nodes.extend(nodes)
            refine_types(b, b.nodes)
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(f"the model has a malformed node or constant ({error!r})") from error
        self.nodes = list(b.nodes)

    def find(self, names: str | Iterable[str], role: str) -> list[Value]:
        """The float values with these names, each once. `role` says in a message what they are for."""
        found = []
        for name in [names] if isinstance(names, str) else names:
            if not isinstance(name, str) or name not in self.values:
                close = difflib.get_close_matches(str(name), self.values, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise InputError(f"{role} names {name!r}, which is not a value of the model{hint}")
            if not (value := self.values[name]).is_float:
                raise InputError(f"{role} names {name!r}, which holds {value.dtype} and so has no gradient")
            found.append(value)
        return list(dict.fromkeys(found))

    def write(self, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> ModelProto:
        """The model with further inputs and outputs, and the builder's nodes that a named value needs."""
        named = [y for node in self.builder.nodes for y in node.outputs if y is not None and y.name]
        nodes = live_nodes(self.builder.nodes, named)
        source, light = self.model.graph, self._light
        model = copy_except(self.model, "graph", "opset_import", "functions", "training_info")
        model.functions.extend(light.functions)
        model.ir_version = max(model.ir_version, light.ir_version, FREE_INITIALIZERS_IR)
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in self.builder.opsets.items())
        graph = model.graph
        graph.name = light.graph.name
        if source.doc_string:
            graph.doc_string = source.doc_string
        for field in ("input", "output", "initializer", "sparse_initializer", "metadata_props"):
            getattr(graph, field).extend(getattr(source, field))
        known = initializer_names(source)
        graph.initializer.extend(tensor for tensor in light.graph.initializer if tensor.name not in known)
        write_nodes(self.builder, nodes, graph.node.add)
        for values, infos in ((inputs, graph.input), (outputs, graph.output)):
            for value in values:
                infos.add(name=value.name, type=type_to_proto(value.type))
        # Annotations are kept only where they say what inference cannot: on the outputs of unknown operators.
        opaque = {y.name for node in nodes if node.domain for y in node.outputs if y is not None}
        graph.value_info.extend(value for value in source.value_info if value.name in opaque)
        return model
