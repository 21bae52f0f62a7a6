"""Finding a model's parameters, and giving each exactly one tensor."""

from onnx import ModelProto

from gradcheck.graph import all_graphs, all_names, is_float, sort_nodes
from gradcheck.protos import all_nodes
from gradcheck.training.constants import make_initializers, name_apart, stored_tensors
from gradcheck.training.declared import declared_parameters
from gradcheck.training.guesses import guess_parameters
from gradcheck.training.origins import Parameters, call_of, folded_from, signature_of
from gradcheck.training.sharing import undo_copies


def find_parameters(model: ModelProto) -> Parameters:
    """The model is edited in place, and still computes the same."""
    graph = model.graph
    name_apart(graph, all_names(graph))
    floats = {
        tensor.name
        for inner in all_graphs(graph)
        for tensor in inner.initializer
        if is_float(tensor.data_type)
    }
    settled = set[str]()
    if (signature := signature_of(graph)).parameters:
        make_initializers(graph, {*signature.stored.values(), *folded_from(graph)})
        found = declared_parameters(graph)
        # The declaration does not cover an initializer that only the nodes of a later tool read.
        settled = {name for node in all_nodes(graph) if call_of(node) for name in node.input}
        settled |= {name for inner in all_graphs(graph) for name, _ in stored_tensors(inner)} - floats
        settled |= {*found.taken, *signature.stored.values()}
    else:
        if not floats:  # All weights are in Constant nodes.
            make_initializers(
                graph, [name for name, x in stored_tensors(graph) if is_float(x.data_type) and x.dims]
            )
        found = undo_copies(model)
    if found.copies:
        sort_nodes(graph)
    guess_parameters(model, found, settled, all_in_nodes=not floats)
    return found
