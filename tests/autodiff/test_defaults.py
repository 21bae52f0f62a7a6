"""An input that has a default can still be fed, and the gradient follows what is fed."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

from gradcheck import differentiate, gradcheck, jvp
from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases, installed_opset, instantiate
from gradcheck.catalog.case import SIZED
from gradcheck.check import ModelSubject, Problem, examine
from gradcheck.graph import load_model
from gradcheck.protos import copy_of

# The node, and the default and the fed value of its input `k`.
FED = {
    "Gather(x, k)": ([0, 0], [2, 3]),
    "ReduceSum<keepdims = 0>(x, k)": ([0], [1]),
    "ReduceMax<keepdims = 1>(x, k)": ([0], [-1]),
    "Reshape(x, k)": ([6, 4], [2, 12]),
    "Tile(x, k)": ([1, 2], [3, 1]),
    "Pad(x, k)": ([0, 1, 0, 0], [1, -1, 2, 0]),
    "Slice(x, k, two)": ([0], [1]),
    "CumSum(x, k)": (0, 1),
    "Trilu(x, k)": (0, 2),
    "Unsqueeze(x, k)": ([0], [2]),
    "Expand(x, k)": ([1, 4, 6], [3, 1, 1]),
    'Resize<mode = "linear">(x, "", k)': (np.float32([1, 2]), np.float32([2, 0.5])),
    "Pow(x, k)": (np.int64(2), np.int64(3)),
}


def model_of(node, k, listed):
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 18]>
        g (float[4,6] x) => (float[] y) <int64[1] two = {{2}}> {{ y = {node} }}""")
    model.graph.initializer.append(tensor := numpy_helper.from_array(np.asarray(k), "k"))
    if listed:
        model.graph.input.append(helper.make_tensor_value_info("k", tensor.data_type, tensor.dims))
    return model


def run(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("node", FED)
def test_derivatives_follow_the_value_that_is_fed(node):
    default, fed = FED[node]
    rng = np.random.default_rng(0)
    x, tangent = np.float32(rng.normal(size=(2, 4, 6)))
    for k, feeds in ((default, {}), (fed, {"k": np.asarray(fed)})):
        feedable, fixed = model_of(node, default, listed=True), model_of(node, k, listed=False)
        cotangent = np.float32(rng.normal(size=run(fixed, x=x)[0].shape))
        for derive, seeds in ((differentiate, {"y_grad": cotangent}), (jvp, {"x_tangent": tangent})):
            found, wanted = run(derive(feedable), x=x, **seeds, **feeds), run(derive(fixed), x=x, **seeds)
            np.testing.assert_allclose(found[-1], wanted[-1], 1e-5, 1e-6)


def test_before_ir_4_a_listed_integer_is_a_constant_and_cannot_be_fed_afterwards():
    model = load_model("""<ir_version: 3, opset_import: ["" : 9]>
        g (float[4] x, float[2] w, int64[2] k) => (float[2] y) <float[2] w = {1, 2}, int64[2] k = {0, 3}> {
        t = Gather(x, k)  y = Mul(t, w) }""")
    assert [value.name for value in differentiate(model).graph.input] == ["x", "w", "y_grad"]
    assert gradcheck(model, {"k": np.array([1, 1])})


def test_every_bundled_case_holds_when_its_constants_are_only_defaults():
    engine, wrong, seen = open_backend("precise"), [], set()
    for case in bundled_cases():
        usable = case.opset <= installed_opset() and not case.min_onnx and SIZED not in case.tags
        if not usable or not case.constants or (case.op, case.opset) in seen:
            continue
        seen.add((case.op, case.opset))
        drawn = instantiate(case, case.dtypes[0])
        listed = copy_of(drawn.model)
        for tensor in listed.graph.initializer:
            listed.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
        problem = Problem(drawn.model, drawn.inputs, list(case.wrt), may_be_empty=True)
        if not (result := examine(ModelSubject(problem, engine, listed))):
            wrong.append(f"{case.op}/{case.name}: {result}")
    assert len(seen) > 30
    assert not wrong, "\n".join(wrong)
