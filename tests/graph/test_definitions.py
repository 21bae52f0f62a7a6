"""Models with operators that have a definition. `kernels/` holds each form of those against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from gradcheck import InputError, differentiate, gradcheck
from gradcheck.catalog import bundled_cases, instantiate
from gradcheck.errors import MissingRuleError
from gradcheck.graph.opened import expanded
from gradcheck.protos import all_nodes, declaration

MS, ML = "com.microsoft", "ai.onnx.ml"
RNG = np.random.default_rng(0)
# The definitions follow this release. Older ones lack inputs, and count a window in another way.
pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32), reason="an older onnxruntime"
)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, feeds, pose=None):
    standard = expanded(pose or model, lambda *_: False)
    assert all(not node.domain and onnx.defs.has(node.op_type) for node in all_nodes(standard.graph))
    for ours, theirs in zip(run(standard, feeds), run(model, feeds), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
        else:
            np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5)


def single(op, inputs, domain=MS, opset=18, **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op, names, ["y0"], domain=domain, **attributes)
    infos = [declaration(*entry) for entry in feeds.items()]
    graph = helper.make_graph([node], op, infos, [onnx.ValueInfoProto(name="y0")])
    imports = [helper.make_opsetid(*entry) for entry in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=9), feeds


FOREIGN = [case for case in bundled_cases() if case.op.startswith((MS, ML))]


@pytest.mark.parametrize("case", FOREIGN, ids=lambda case: f"{case.op}/{case.name}")
def test_bundled_case(case):
    drawn = instantiate(case, "float32")
    for pose in {"static", "symbolic"} & set(case.poses()):
        assert_agrees(drawn.model, drawn.inputs, pose=drawn.posed(pose))


def test_probit_has_a_value_and_a_slope_at_one_half():
    x = np.float32([0.5, 0.5 + 2**-24, 0.4999, 0.41, 0.42, 0.01, 0.9])[:, None]
    model, feeds = single("LinearRegressor", [x], domain=ML, coefficients=[1.0], post_transform="PROBIT")
    y, slope = run(differentiate(model, loss="y0"), feeds)
    assert y[0] == 0
    np.testing.assert_allclose(slope[:3], np.sqrt(2 * np.pi), 1e-6)
    # A check also asks onnxruntime, whose own formula cancels just beside one half: it gives 0 for 0.4999.
    assert gradcheck(model, {"x0": np.where(np.abs(x - 0.5) < 1e-3, np.float32(0.5), x)})


def test_a_float16_file_keeps_its_float32_statistics():
    assert gradcheck("""<opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float16[1,2,4] x, float16[1,2,4] skip, float16[4] gamma)
        => (float16[1,2,4] y, float[1,2,1] mean, float[1,2,1] inverse) {
        y, mean, inverse = com.microsoft.SkipLayerNormalization(x, skip, gamma)
    }""")


@pytest.mark.parametrize("opset", [18, 20])
def test_the_operators_that_changed_keep_their_meaning_beside_16_bit_levels(opset):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1]>
    g (float[1,4,3,2] x, float[1,2,2,2] grid)
        => (float[1,4,3,2] waves, float[1,4,2,2] y, float[1,4,3,2] normal)
        <float scale = {{0.001}}, int16 zero = {{7}}, float[2] gain = {{2, 3}}, bool yes = {{1}}> {{
        levels = com.microsoft.QuantizeLinear(x, scale, zero)
        real = com.microsoft.DequantizeLinear(levels, scale, zero)
        waves = If(yes) <
            then_branch = a () => (float[1,4,3,2] found) {{ found = DFT(real) }},
            else_branch = b () => (float[1,4,3,2] other) {{ other = DFT<inverse = 1>(real) }}>
        y = GridSample<mode = "{"bicubic" if opset < 20 else "cubic"}">(real, grid)
        normal = GroupNormalization<num_groups = 2>(real, gain, gain)
    }}""")
    feeds = {"x": floats(1, 4, 3, 2), "grid": floats(1, 2, 2, 2) / 2}
    onnx.checker.check_model(expanded(model, lambda *_: False), full_check=True)
    assert_agrees(model, feeds)


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_normalisations_in_the_default_domain_of_an_old_opset(op):
    model, feeds = single(op, [floats(2, 3, 4), floats(4)], domain="", opset=11, epsilon=0.1)
    assert_agrees(model, feeds)
    assert gradcheck(model, feeds)


def test_a_file_may_omit_the_import():
    model, feeds = single("BiasGelu", [floats(2, 4), floats(4)])
    del model.opset_import[0]
    assert gradcheck(model, feeds)
    assert [entry.domain for entry in differentiate(model).opset_import] == [""]
    assert len(model.opset_import) == 1


def test_definitions_inside_a_loop_whose_state_grows():
    assert gradcheck("""<opset_import: ["" : 13]>
    g (float[1,1,4] x, float[4,12] w, float[12] c) => (float[1,?,4] y) {
        n = Constant<value = int64 {2}>()
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[1,?,4] old) => (bool on, float[1,?,4] new) {
            on = Identity(go)
            seen = com.microsoft.Attention<num_heads = 2>(old, w, c)
            new = Concat<axis = 1>(old, seen)
        }>
    }""")


@pytest.mark.parametrize("call", [differentiate, gradcheck])
def test_an_operator_tied_to_a_layout_is_refused(call):
    model, _ = single("Conv", [floats(1, 8, 4, 4), floats(8, 8, 1, 1)], domain="com.microsoft.nchwc")
    with pytest.raises(InputError, match=r"nchwc\.Conv .* use the unoptimised file"):
        call(model)


def test_a_form_that_a_definition_lacks_is_named_and_never_guessed():
    model, feeds = single("QuickGelu", [floats(3)], beta=2.0)
    with pytest.raises(MissingRuleError, match=r"QuickGelu .*'beta'"):
        differentiate(model)
    result = gradcheck(model, feeds, raise_exception=False)
    assert result.status == "inconclusive" and "'beta'" in result.message
