"""Real models store their weights, so every case of an operator that has some is also posed that way."""

import pytest

from gradcheck.catalog import bundled_cases, installed_opset, instantiate, read_cases, write_cases
from gradcheck.errors import InputError

# The positions of each operator's weights among its inputs.
WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "CausalConvWithState", "Gemm", "RotaryEmbedding"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("MatMul", "Einsum", "PRelu", "RMSNormalization"), (1,)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "STFT"), (2,)),
    **dict.fromkeys(("DeformConv", "GroupedMatMul"), (1, 3)),
    **dict.fromkeys(("RNN", "GRU"), (1, 2, 3)),
    "LSTM": (1, 2, 3, 7),
    "BatchNormalization": (1, 2, 3, 4),
    "DequantizeLinear": (1, 2),
    "Gather": (0,),
}
THREE = 'graph = "y = Sum(x, w, h)"\ninputs = { x = [2], w = [2], h = [2] }\n'


def fed(case):
    return [info.name for info in instantiate(case, case.dtypes[0]).posed("weights").graph.input]


@pytest.mark.parametrize("op", WEIGHTS)
def test_every_case_that_feeds_weights_also_stores_them(op):
    for case in bundled_cases():
        if case.op != op or case.opset > installed_opset() or "sized" in case.tags:
            continue
        nodes = instantiate(case, case.dtypes[0], avoid_kinks=False).model.graph.node
        read = {x for n in nodes if n.op_type == op for i, x in enumerate(n.input) if i in WEIGHTS[op]}
        weights = read & set(case.inputs)
        if weights and weights != set(case.inputs):
            assert "weights" in case.poses(), case.name
            assert weights <= set(case.weights) or case.edition("weights") == 1, case.name


def test_the_files_weights_are_stored_and_other_inputs_stay_fed(read):
    (case,) = read(f"{THREE}poses = []", head='weights = ["w"]')
    assert case.poses() == ("static", "weights")
    assert fed(case) == ["x", "h"]


def test_the_first_input_may_be_the_weight(read):
    assert fed(read(THREE, head='weights = "x"')[0]) == ["w", "h"]


def test_a_case_with_nothing_left_to_feed_gains_no_pose(read):
    assert read(f"{THREE}poses = []", head='weights = ["x", "w", "h"]')[0].poses() == ("static",)


@pytest.mark.parametrize(
    ("keys", "inputs", "editions"),
    [("", ["x"], [1, 1]), ("poses = []", ["x", "h"], [1, 2]), ("added = 3", ["x", "h"], [3, 3])],
)
def test_a_later_edition_leaves_an_existing_pose_as_it_was(read, keys, inputs, editions):
    (case,) = read(THREE + keys, head='weights = { inputs = ["w"], added = 2 }')
    assert fed(case) == inputs
    assert [case.edition("static"), case.edition("weights")] == editions


def test_a_written_case_stores_the_same_weights(read, tmp_path):
    write_cases(tmp_path / "again.toml", read(THREE, head='weights = ["w"]'))
    assert fed(read_cases(tmp_path / "again.toml")[0]) == ["x", "h"]


def test_a_weight_that_no_case_has_is_an_error(read):
    with pytest.raises(InputError, match=r"weights: no case has an input 'W'\. Did you mean 'w'"):
        read(THREE, head='weights = ["W"]')
