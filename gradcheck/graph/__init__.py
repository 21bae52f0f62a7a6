"""Loading, inspecting and building ONNX graphs."""

from gradcheck.graph.builder import END, GraphBuilder, Size, same_shape
from gradcheck.graph.editing import without_weights
from gradcheck.graph.files import ModelSource, load_model, save_model
from gradcheck.graph.inference import value_types
from gradcheck.graph.values import Graph, Node, Type, Value
from gradcheck.graph.writing import write_atomically
from gradcheck.protos import (
    all_graphs,
    all_names,
    allowed_types,
    find_schema,
    is_float,
    opsets_of,
    required_inputs,
    subgraphs,
    used_names,
)

__all__ = [
    "END",
    "Graph",
    "GraphBuilder",
    "ModelSource",
    "Node",
    "Size",
    "Type",
    "Value",
    "all_graphs",
    "all_names",
    "allowed_types",
    "find_schema",
    "is_float",
    "load_model",
    "opsets_of",
    "required_inputs",
    "same_shape",
    "save_model",
    "subgraphs",
    "used_names",
    "value_types",
    "without_weights",
    "write_atomically",
]
