"""Deep networks, and finding the node or the operator at fault."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from gradcheck import gradcheck
from gradcheck.backends import open_backend
from gradcheck.catalog import instantiate, read_cases
from gradcheck.check import ModelSubject, Problem, examine

NETWORK = """
<ir_version: 9, opset_import: ["" : 18]>
network (float[1, 2, 16, 16] x) => (float[1, 4, 1, 1] y) {
  first = Conv<pads = [1, 1, 1, 1]>(x, w1)
  a = Relu(first)
  second = Conv<pads = [1, 1, 1, 1]>(a, w2)
  sum = Add(second, a)
  b = Relu(sum)
  pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(b)
  y = GlobalAveragePool(pooled)
}
"""


@pytest.fixture(scope="module")
def network():
    model, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in {"w1": (4, 2, 3, 3), "w2": (4, 4, 3, 3)}.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f4"), name))
    return model


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


@pytest.mark.parametrize("shows_interior", [True, False])
def test_a_network_with_many_kinks_passes(network, skewed, shows_interior):
    result = gradcheck(network, weights=True, backend=skewed("", 1, shows_interior=shows_interior))
    assert (result.judged, result.unjudged) == (728, 0)


def test_a_flat_image_full_of_ties_passes_and_its_wrong_twin_fails(network, skewed):
    flat = {"x": np.ones((1, 2, 16, 16))}
    assert quietly(network, flat, backend=skewed("", 1, shows_interior=False)).status == "inconclusive"
    assert "node by node" in gradcheck(network, flat).message
    assert quietly(network, flat, backend=skewed("second", 1.01)).node == "second"


@pytest.mark.parametrize("shows_interior", [True, False])
@pytest.mark.parametrize("target", ["first", "second", "b"])
def test_a_one_percent_fault_is_traced_to_its_node(network, skewed, target, shows_interior):
    result = quietly(network, weights=True, backend=skewed(target, 1.01, shows_interior=shows_interior))
    assert (result.status, result.node) == ("fail", target)
    assert "fails alone" in result.message


def test_a_fault_that_needs_its_graph_is_traced_too(network, skewed):
    result = quietly(network, weights=True, backend=skewed("b", 1.01, min_nodes=2))
    assert (result.status, result.node) == ("fail", "b")
    assert "only inside this graph" in result.message


def test_a_fault_that_no_node_shows_alone_does_not_pass(network, skewed):
    assert not quietly(network, weights=True, backend=skewed("b", 1.01, shows_interior=False, min_nodes=2))


def test_the_saved_node_does_not_replace_the_model(network, skewed, tmp_path):
    onnx.save(network, path := tmp_path / "network.onnx")
    result = quietly(path, weights=True, backend=skewed("second", 1.01), save_case=path)
    assert "the node was not saved" in result.message and onnx.load(path) == network


def test_the_saved_node_fails_again_on_its_own(network, skewed, tmp_path):
    backend, path = skewed("second", 1.01), tmp_path / "node.toml"
    assert str(path) in quietly(network, weights=True, backend=backend, save_case=path).message
    (case,) = read_cases(path)
    drawn = instantiate(case, "float32", 0)
    problem = Problem(drawn.model, drawn.inputs, case.wrt)
    assert [node.op_type for node in drawn.model.graph.node] == ["Conv"]
    assert examine(ModelSubject(problem, open_backend(backend))).status == "fail"
    assert examine(ModelSubject(problem, open_backend("onnxruntime")))


class Runtime:
    """onnxruntime, after `change` has seen each Cos node."""

    def __init__(self, change):
        self.change, self.engine = change, open_backend("onnxruntime")

    def prepare(self, model):
        changed = onnx.ModelProto.FromString(model.SerializeToString())
        for node in changed.graph.node:
            if node.op_type == "Cos":
                self.change(node)
        session, names = self.engine.prepare(changed), [info.name for info in model.graph.input]
        return type(
            "Session", (), {"run": lambda _, inputs: session.run(dict(zip(names, inputs, strict=True)))}
        )()


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda node: setattr(node, "op_type", "Sin"), "computes a wrong Cos in the gradient graph"),
        (lambda node: fail(NotImplementedError("no kernel")), "lacks this Cos in the gradient graph"),
        (lambda node: fail(RuntimeError("out of order")), "fails on this Cos in the gradient graph"),
    ],
)
def test_lowered_mode_names_the_emitted_operator(change, line):
    text = '<ir_version: 9, opset_import: ["" : 18]> g (float[3] x) => (float[3] y) { e = Exp(x) y = Sin(e) }'
    assert line in quietly(text, backend=Runtime(change)).message
