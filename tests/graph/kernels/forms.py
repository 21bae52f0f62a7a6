"""A form is one node with its inputs. The other modules list them, for `n` samples of `s` rows or tokens."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gradcheck.protos import declaration

# The definitions follow this release. Older ones lack inputs, and count a window in another way.
onnxruntime = pytest.importorskip("onnxruntime", minversion="1.32")
runtime = onnxruntime.capi.onnxruntime_pybind11_state

MS, ML = "com.microsoft", "ai.onnx.ml"
SCHEMAS = {(schema.domain, schema.name): schema for schema in runtime.get_all_operator_schema()}
LISTS = {}
"""By domain and name: a function of the draws, `n` and `s` that yields the operator's forms."""


@dataclass(frozen=True)
class Form:
    inputs: list
    attributes: dict
    outputs: tuple | None = None
    """The positions of those that the node has. By default it has all of its schema."""
    refused: str = ""
    """If we do not define this form: the name by which it is refused."""
    atol: float = 2e-5
    stored: bool = False
    """Whether all inputs but the first are initializers, which kernels lay out anew when they load."""
    key: tuple = field(default=(MS, ""))

    @property
    def schema(self):
        return SCHEMAS[self.key]

    @property
    def feeds(self):
        """The inputs, but those of four bits, which numpy cannot hand to onnxruntime."""
        given = {f"x{index}": np.asarray(x) for index, x in enumerate(self.inputs) if x is not None}
        fed = list(given.items())[: 1 if self.stored else None]
        return {name: x for name, x in fed if "int4" not in x.dtype.name}

    def model(self, symbolic=False, like=None):
        """With `like`, the outputs are declared with the types and ranks of these arrays."""
        (domain, op), feeds = self.key, self.feeds
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        results = [f"y{index}" if index in self.outputs else "" for index in range(max(self.outputs) + 1)]
        node = helper.make_node(op, names, results, domain=domain, **self.attributes)
        inputs = [declaration(*entry) for entry in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in results if name]
        if op == "MultiHeadAttention" and 3 in self.outputs:  # No input tells the type of its scores.
            outputs[-1].type.tensor_type.elem_type = inputs[0].type.tensor_type.elem_type
        if like is not None:
            outputs = [declaration(info.name, y) for info, y in zip(outputs, like, strict=True)]
        for info in [*inputs, *outputs] if symbolic else outputs:
            for axis, size in enumerate(info.type.tensor_type.shape.dim):
                size.dim_param = f"{info.name}_{axis}"
        stored = [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, self.inputs, strict=True)
            if name and name not in feeds
        ]
        imports = [helper.make_opsetid(*entry) for entry in {domain: 1, "": 18}.items()]
        graph = helper.make_graph([node], op, inputs, outputs, stored)
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


def form(*inputs, outputs=None, refused="", atol=2e-5, **attributes):
    return Form(list(inputs), attributes, outputs, refused, atol)


def lists(*names, domain=MS):
    def register(function):
        LISTS.update({(domain, name): function for name in names})
        return function

    return register


def forms_of(key, n=2, s=3):
    every = tuple(range(len(SCHEMAS[key].outputs)))
    found = LISTS[key](Draws(), n, s)
    return [replace(listed, key=key, outputs=listed.outputs or every) for listed in found]


class Draws:
    def __init__(self):
        self._random = np.random.default_rng(0)

    def floats(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def between(self, low, high, *shape):
        return np.asarray(self._random.uniform(low, high, shape), np.float32)

    def ints(self, low, high, *shape, dtype=np.int32):
        return np.asarray(self._random.integers(low, high, shape)).astype(dtype)

    def levels(self, *shape, dtype=np.uint8):
        """Signed ones have seven bits: with eight, processors without VNNI saturate sums of products."""
        return self.ints(*((0, 256) if dtype == np.uint8 else (-64, 64)), *shape, dtype=dtype)

    def scales(self, *shape):
        return self.between(0.01, 0.03, *shape)


def at(inputs, **changes):
    """The inputs with some replaced or added, each named by its position: `x4=mask`."""
    placed = dict(enumerate(inputs)) | {int(name[1:]): x for name, x in changes.items()}
    return [placed.get(index) for index in range(max(placed) + 1)]


def run(model, feeds):
    """On one thread, since DynamicQuantizeLSTM finds a range for each thread's share of the batch."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
