"""A model opened for extension: upgraded, inlined and typed, then written back with its weights."""

import difflib
from collections.abc import Iterable, Sequence

import onnx
from onnx import ModelProto

from gradcheck.autodiff.sweep import Sweep
from gradcheck.errors import InputError
from gradcheck.graph import ModelSource, Node, Value, all_names, opsets_of, without_weights
from gradcheck.graph.convert import read_graph, type_to_proto, write_nodes
from gradcheck.graph.files import load_annotated
from gradcheck.graph.inference import annotate
from gradcheck.graph.protos import FREE_INITIALIZERS_IR, copy_except, initializer_names
from gradcheck.graph.upgrade import BASE_OPSET, inline_functions, upgrade
from gradcheck.rules.registry import has_rule


class Program:
    """A model's values by name, its nodes, and a builder that adds to them."""

    def __init__(self, source: ModelSource) -> None:
        self.model, light = load_annotated(source)
        if light.functions or opsets_of(light).get("", 0) < BASE_OPSET:
            kept = [(f.domain, f.name) for f in light.functions if has_rule(f.name, f.domain)]
            light = annotate(upgrade(inline_functions(without_weights(self.model), kept)))
        self._light = light
        self.builder = Sweep(opsets_of(light), all_names(light.graph))
        self.values: dict[str, Value] = {}
        self.nodes = read_graph(self.builder, light.graph, self.values).nodes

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

    def free_name(self, wish: str) -> str:
        """`wish`, with a number appended if it is taken."""
        name, count = wish, 1
        while name in self.builder.taken:
            count += 1
            name = f"{wish}{count}"
        self.builder.taken.add(name)
        return name

    def write(
        self, nodes: Sequence[Node], inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()
    ) -> ModelProto:
        """The model with these nodes in place of its own, and with further inputs and outputs."""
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
