"""What the builder believes about shapes, held against the shapes that the oracle computes."""

from random import Random

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from gradcheck import InputError, differentiate, gradcheck
from gradcheck.autodiff.editable import EditableModel
from gradcheck.catalog import bundled_cases, installed_opset, instantiate
from gradcheck.graph import Value, is_float, load_model, value_types
from gradcheck.graph.shapes import CORRECTED
from gradcheck.oracle import Evaluator
from gradcheck.strategies import cases, families


def disguised(model, random):
    """The model with each size of its inputs static, unknown, or named like all others that are equal."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.value_info[:]
    for value in model.graph.output:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    for value in model.graph.input:
        if is_float(value.type.tensor_type.elem_type):
            for size in value.type.tensor_type.shape.dim:
                if (choice := random.randrange(4)) == 0:
                    size.Clear()
                elif choice == 1 and size.HasField("dim_value"):
                    size.dim_param = f"n{size.dim_value}"
    return model


def false_beliefs(model, feeds, wrt):
    """The values of the model and of its gradient graph whose shapes are not what the builder holds."""
    program = EditableModel(model)
    b, outputs = program.builder, Evaluator(model).run(feeds)
    of = [y for name in outputs if (y := program.values[name]).is_float]
    cotangents = [Value(b, y.type, f"{y.name}:cotangent") for y in of]
    found = b.backward(program.nodes, list(zip(of, cotangents, strict=True)), program.find(wrt, "wrt"))
    gradients = [b.named(g, f"gradient:{index}") for index, g in enumerate(found) if g is not None]
    written = program.write(cotangents, gradients)
    values = [y for node in b.nodes for y in node.outputs if y is not None and y.name and y.known]
    feeds = feeds | {g.name: outputs[y.name] for y, g in zip(of, cotangents, strict=True)}
    real = Evaluator(written).run(feeds, list({y.name for y in values})) | feeds
    named, wrong = {}, []

    def fit(believed, sizes):
        return len(believed) == len(sizes) and all(
            size is None or n == (named.setdefault(size, n) if isinstance(size, str) else size)
            for size, n in zip(believed, sizes, strict=True)
        )

    # The standard leaves open the other sizes of what a loop without trips has stacked.
    loops = any(node.op_type in ("Loop", "Scan") for node in b.nodes)
    for y in [*(program.values[name] for name in feeds if name in program.values), *values]:
        for array in real[y.name] if isinstance(real[y.name], list) else [real[y.name]]:
            if array is None or (loops and array.shape[:1] == (0,)):
                continue
            if y.shape is not None and not fit(y.shape, array.shape):
                wrong.append(f"{y} has the shape {array.shape}, not {y.shape}")
            if y.items is not None and not fit(y.items, array.reshape(-1).tolist()):
                wrong.append(f"{y} holds {array}, not {y.items}")
    return wrong


def assert_means_are_right(model, feeds, wrt):
    """After each output comes a ReduceMean, whose gradient must divide by the real number of elements."""
    outputs = Evaluator(model).run(feeds)
    floats = {y.name for y in model.graph.output if is_float(y.type.tensor_type.elem_type)}
    of = [name for name, y in outputs.items() if name in floats and y.size and name not in wrt]
    if not of:
        return
    direct = Evaluator(differentiate(model, wrt, of))
    expected = direct.run(feeds | {f"{y}_grad": np.full(outputs[y].shape, 1 / outputs[y].size) for y in of})
    longer = onnx.ModelProto.FromString(model.SerializeToString())
    for name in of:
        longer.graph.node.append(onnx.helper.make_node("ReduceMean", [name], [f"{name}_mean"], keepdims=0))
        longer.graph.output.add(name=f"{name}_mean")
    means = [f"{name}_mean" for name in of]
    found = Evaluator(differentiate(longer, wrt, means)).run(
        feeds | {f"{y}_grad": np.ones(()) for y in means}
    )
    for name in wrt:
        np.testing.assert_allclose(found[f"{name}_grad"], expected[f"{name}_grad"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("family", families())
def test_drawn_cases_have_the_shapes_that_their_gradients_assume(family):
    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=20 + 2 * len(families()[family]),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(family, dtypes=["float32"]), st.integers(0, 999))
    def check(case, seed):
        drawn = instantiate(case, "float32", avoid_kinks=False)
        model = disguised(drawn.model, Random(seed))
        assert not false_beliefs(model, drawn.inputs, case.wrt)
        assert_means_are_right(model, drawn.inputs, case.wrt)

    check()


def test_bundled_cases_have_the_shapes_that_their_gradients_assume():
    random = Random(0)
    for case in bundled_cases():
        if case.opset <= installed_opset() and (case.op in CORRECTED or random.randrange(8) == 0):
            drawn = instantiate(case, case.dtypes[0], avoid_kinks=False)
            assert not false_beliefs(disguised(drawn.model, random), drawn.inputs, case.wrt), case


def parsed(opset, inputs, body, stored=""):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) <{stored}> {{ {body} }}")


STRETCH = 'Einsum<equation = "bi,bi->b">'
SPREAD = "z = ReduceSum(x)  y = Expand(z, n)"


@pytest.mark.parametrize(
    "model",
    [
        (18, "float[1,3] x, float[2,3] w", f"y = {STRETCH}(x, w)"),
        (18, "float[1,3] x, float[2,3] w", f"e = {STRETCH}(x, w)  y = MatMul(e, w)"),
        (18, "float[1,3] x, float[2,3] w", f'e = {STRETCH}(x, w)  y = Einsum<equation = "bi,b->b">(x, e)'),
        (18, "float[3] x, float[2,3] w", 'y = Einsum<equation = "...i,...i">(x, w)'),
        (
            18,
            "float[1,3] x, float[2,3] w",
            f"""y = If(c) <then_branch = t () => (float[2] a) {{ a = {STRETCH}(x, w) }},
                           else_branch = e () => (float[] a) {{ a = {STRETCH}(w, x) }}>""",
            "bool c = {1}",
        ),
        (12, "float[1,1,4] x", "y = MaxPool<kernel_shape = [1], strides = [2], ceil_mode = 1>(x)"),
        (
            19,
            "float[1,1,5] x",
            "y = LpPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)",
        ),
        (
            22,
            "float[1,1,5] x",
            'y = MaxPool<kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = 1>(x)',
        ),
        (
            18,
            "float[1,1,2] x, float[1,1,1] w",
            'y = ConvTranspose<strides = [3], auto_pad = "SAME_UPPER">(x, w)',
        ),
        (10, "float[3,2] x", "y = Unsqueeze<axes = [-1]>(x)"),
        (10, "float[3,2,1] x", "y = Squeeze<axes = [-1]>(x)"),
        (18, "float[3,4] x", f"s = Shape(x)  t = Cast<to = 9>(s)  n = Cast<to = 7>(t)  {SPREAD}"),
        (
            18,
            "float[3,4] x",
            f"s = Shape(x)  t = Unsqueeze(s, axes)  n = Gather(t, row)  {SPREAD}",
            "int64[1] axes = {0}, int64 row = {0}",
        ),
    ],
    ids=lambda model: model[2].split("\n")[0][:50],
)
def test_a_shape_that_onnx_infers_wrongly_does_not_reach_a_gradient(model):
    model, rng = parsed(*model), np.random.default_rng(0)
    feeds = {
        x.name: rng.normal(size=[n.dim_value for n in x.type.tensor_type.shape.dim])
        for x in model.graph.input
    }
    for variant in (model, *(disguised(model, Random(seed)) for seed in range(4))):
        assert not false_beliefs(variant, feeds, ["x"])
        assert_means_are_right(variant, feeds, ["x"])


def test_a_stretched_einsum_keeps_its_static_shape():
    types = value_types(parsed(18, "float[1,3] x, float[2,3] w", f"e = {STRETCH}(x, w)  y = Neg(e)"))
    assert set(types) == {"x", "w", "e", "y"}
    assert [size.dim_value for size in types["y"].tensor_type.shape.dim] == [2]


@pytest.mark.parametrize(
    ("body", "of"),
    [
        ("t = Conv(x, w)  y = Relu(t)", "t"),
        ("t = ConvTranspose(x, w)  y = Relu(t)", "t"),
        ("t = DeformConv(x, w, x)  y = Relu(t)", "t"),
        ("t = com.microsoft.FusedConv(x, w)  y = com.microsoft.FusedConv(t, w)", "y"),
        ("t = Reshape(x, sizes)  y = com.microsoft.Gelu(t)", "y"),
    ],
)
def test_a_cotangent_has_a_rank_that_onnx_does_not_infer(body, of):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 19, "com.microsoft" : 1]>'
        f"g (float[?,?,?,?] x, float[?,?,?,?] w, int64[?] sizes) => (float[?,?,?,?] y) {{ {body} }}"
    )
    backward = differentiate(model, "x", of)
    onnx.checker.check_model(backward, full_check=True)
    assert len(backward.graph.input[-1].type.tensor_type.shape.dim) == 4


def test_a_deprecated_definition_that_has_a_successor_is_differentiated_and_still_checked():
    inputs = "float[1,4,3] x, float[2] s, float[2] b"
    assert gradcheck(parsed(18, inputs, "y = GroupNormalization<num_groups = 2>(x, s, b)"))
    with pytest.raises(InputError, match="num_groups"):
        load_model(parsed(18, inputs, "y = GroupNormalization(x, s, b)"))
    with pytest.raises(InputError, match="deprecated"):
        load_model(parsed(18, inputs, "y = Upsample(x, s)"))
