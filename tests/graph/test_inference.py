"""Operators whose shapes onnx infers wrongly."""

import onnx
import pytest

from gradcheck import differentiate, gradcheck
from gradcheck.graph import value_types

PACKED = "Attention<q_num_heads = 2, kv_num_heads = 2>"


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {text}')


def last_size(type_):
    size = type_.tensor_type.shape.dim[-1]
    return size.dim_value if size.HasField("dim_value") else None


@pytest.mark.parametrize(
    ("keys", "past", "hidden", "expected"),
    [(2, 3, 6, [6, 5]), ("S", 3, 6, [6, None]), (2, "P", 6, [6, None]), (2, 3, "D", [None, 5])],
)
def test_attention_has_a_static_size_only_where_its_inputs_do(keys, past, hidden, expected):
    forward = model(
        f"""g (float[1,1,4] q, float[1,{keys},4] k, float[1,{keys},{hidden}] v,
               float[1,2,{past},2] old_k, float[1,2,{past},3] old_v) => (float[] y, float[] s)
        {{ y, new_k, new_v, s = {PACKED}(q, k, v, "", old_k, old_v) }}"""
    )
    types = value_types(forward)
    assert [last_size(types[name]) for name in ("y", "s")] == expected
    assert set(types) <= {"q", "k", "v", "old_k", "old_v", "y", "new_k", "new_v", "s"}
    cotangents = differentiate(forward).graph.input[-2:]
    assert [last_size(value.type) for value in cotangents] == expected


def test_a_false_size_does_not_reach_the_next_layer():
    forward = model(
        f"g (float[1,3,D] x) => (float[1,3,D] y) {{ t = {PACKED}(x, x, x)  y = {PACKED}(t, t, t) }}"
    )
    assert gradcheck(forward, dims={"D": 4}, backend="precise")


def test_attention_in_a_subgraph_keeps_its_nodes():
    forward = model(
        f"""g (float[1,3,D] x) => (float[1,3,D] y) <bool flag = {{1}}> {{
            y = If(flag) <then_branch = yes () => (a) {{ a = {PACKED}(x, x, x) }},
                          else_branch = no () => (b) {{ b = Neg(x) }}>
        }}"""
    )
    assert "Compress" not in onnx.printer.to_text(differentiate(forward))
    assert gradcheck(forward, dims={"D": 4}, backend="precise")


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_mean_variance_normalization_is_accepted_with_default_axes(dtype):
    forward = model(f"g ({dtype}[2,3,2,2] x) => ({dtype}[2,3,2,2] y) {{ y = MeanVarianceNormalization(x) }}")
    assert gradcheck(forward, backend="precise")


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (18, 'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(x, w)', [1, 1, 6]),
        (18, 'ConvTranspose<auto_pad = "SAME_LOWER", strides = [4], output_padding = [2]>(x, w)', [1, 1, 12]),
        (10, "Squeeze<axes = [1, 0]>(x)", [3]),
    ],
)
def test_same_pads_absorb_output_padding_and_old_axes_need_no_order(opset, node, expected):
    forward = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : {opset}]>
        g (float[1,1,3] x, float[1,1,2] w) => (float[] y) {{ y = {node} }}"""
    )
    assert [size.dim_value for size in value_types(forward)["y"].tensor_type.shape.dim] == expected
