"""The strategies: complete, valid, varied, and faithful through a case file."""

import hypothesis
import numpy as np
import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from gradcheck import InputError
from gradcheck.catalog import FLOAT_TYPES, installed_opset, read_cases
from gradcheck.catalog.schemas import standard_operators
from gradcheck.oracle import Evaluator
from gradcheck.rules.registry import find_rule
from gradcheck.strategies import cases, families, instantiate, write_cases


@pytest.fixture(autouse=True, scope="module")
def _no_litter(tmp_path_factory):
    set_hypothesis_home_dir(tmp_path_factory.mktemp("hypothesis"))
    yield
    set_hypothesis_home_dir(None)


def draw(strategy, count):
    found = []

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategy)
    def collect(case):
        found.append(case)

    collect()
    return found


@pytest.fixture(scope="module")
def sample():
    return draw(cases(dtypes=FLOAT_TYPES), 400)


def test_every_operator_with_a_gradient_has_a_strategy():
    kinds = {op: find_rule(op, installed_opset()).kind for op in standard_operators()}
    differentiable = {op for op, kind in kinds.items() if kind in ("rule", "body", "zero")}
    drawn = {op for members in families().values() for op in members}
    assert drawn == differentiable | {"graphs"}, "each needs a rule, and a @recipe in catalog/strategies/"


@pytest.mark.parametrize("family", families())
def test_each_operator_of_a_family_gives_valid_models_with_finite_outputs(family):
    for op in families()[family]:
        for case in draw(cases(op), 4):
            drawn = instantiate(case, case.dtypes[0], avoid_kinks=False)
            outputs = Evaluator(drawn.posed(case.poses()[-1])).run(drawn.inputs)
            assert case.op == op
            assert op == "graphs" or any(node.op_type == op for node in drawn.model.graph.node)
            assert all(np.isfinite(value).all() for value in outputs.values()), case.graph


def test_cases_reach_the_corners(sample):
    tensors = [tensor for case in sample for tensor in case.inputs.values()]
    assert {0, 1, 2} <= {size for tensor in tensors for size in tensor.shape}
    assert {0, 1, 2, 3, 4} <= {len(tensor.shape) for tensor in tensors}
    assert max(tensor.scale for tensor in tensors) > 10
    assert any(tensor.frozen for tensor in tensors)
    assert {case.dtypes[0] for case in sample} == set(FLOAT_TYPES)
    assert {case.poses()[-1] for case in sample} == {"static", "symbolic", "weights"}
    assert {"kink", "edge", "second-order"} <= {tag for case in sample for tag in case.tags}
    assert {7, installed_opset()} <= {case.opset for case in sample}


def test_random_graphs_read_a_value_from_several_nodes():
    def fans_out(case):
        nodes = instantiate(case, case.dtypes[0], avoid_kinks=False).model.graph.node
        reads = [name for node in nodes for name in set(node.input)]
        return len(reads) > len(set(reads))

    assert sum(map(fans_out, draw(cases("graphs"), 30))) >= 10


def test_a_case_read_back_from_its_file_has_the_same_model_and_inputs(sample, tmp_path):
    for case in sample[::3]:
        write_cases(tmp_path / "case.toml", [case])
        (again,) = read_cases(tmp_path / "case.toml")
        first, second = (instantiate(version, case.dtypes[0]) for version in (case, again))
        assert (again.poses(), again.scored(native=True)) == (case.poses(), case.scored(native=True))
        assert (second.seed, second.model) == (first.seed, first.model)
        assert all(np.array_equal(second.inputs[name], value) for name, value in first.inputs.items())


def test_inputs_that_the_schema_calls_non_differentiable_are_not_scored_natively():
    assert {case.scored(native=True) for case in draw(cases("GridSample"), 10)} <= {("x",), ()}
    assert not any(case.poses(native=True) for case in draw(cases("DFT"), 5))


def test_families_dtypes_and_opsets_narrow_the_cases():
    drawn = draw(cases("linalg", "relu", dtypes=["fp16"], max_opset=11), 40)
    assert {case.op for case in drawn} == {"Det", "Gemm", "MatMul", "Relu"}
    assert {case.dtypes for case in drawn} == {("float16",)}
    assert max(case.opset for case in drawn) == 11


@pytest.mark.parametrize(
    ("ops", "options", "message"),
    [
        (["Cnov"], {}, "unknown operator or family 'Cnov'.*Conv"),
        (["ArgMax"], {}, "ArgMax has no gradient"),
        (["Mish"], {"max_opset": 17}, "Mish has no case in float32 or float64 up to opset 17"),
        ([], {"max_opset": 6}, "there is no case"),
        ([], {"dtypes": ["int8"]}, "int8"),
    ],
)
def test_an_empty_selection_is_refused_with_its_cause(ops, options, message):
    with pytest.raises(InputError, match=message):
        cases(*ops, **options)
