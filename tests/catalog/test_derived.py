"""Faults that need a situation around the operator are caught by that operator's own first-order cases."""

from collections import defaultdict

import numpy as np
import onnx
import pytest

from gradcheck.backends import open_backend
from gradcheck.catalog import SIZED, bundled_cases, derived_cases
from gradcheck.catalog.sizes import bundled_sizes
from gradcheck.protos import copy_of
from gradcheck.suite import Config, Selection, Suite
from gradcheck.suite.causes.grouping import causes_of
from gradcheck.suite.checks import CaseRunner

PRECISE = open_backend("precise")


class Planted:
    """A right engine, whose gradients a fault may change."""

    def __init__(self, fault):
        self.fault = fault

    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        return outputs, gradients | (self.fault(model, inputs, cotangents, gradients) or {})


def nodes(model, op):
    return [node for node in model.graph.node if node.op_type == op]


def without(names, model, inputs, cotangents, gradients):
    """The gradients if the cotangents of some outputs are lost."""
    kept = {y: seed * (y not in names) for y, seed in cotangents.items()}
    return PRECISE.vjp(model, inputs, kept, list(gradients))[1]


def reads_past_the_far_border(model, inputs, cotangents, gradients):
    if "grid" in gradients:
        return {"grid": gradients["grid"] * (1 + (inputs["grid"] == 1).any(-1, keepdims=True)).astype("f4")}


def needs_the_image_to_want_a_gradient(model, inputs, cotangents, gradients):
    if list(gradients) == ["grid"]:
        return {"grid": gradients["grid"][..., ::-1]}


def squeezes_a_batch_of_one(model, inputs, cotangents, gradients):
    if all(operand.ndim == 3 and len(operand) == 1 for operand in inputs.values()):
        return {"a": gradients["a"].swapaxes(1, 2).reshape(inputs["a"].shape)}


def scales_before_it_centres(model, inputs, cotangents, gradients):
    """x * rstd - mean * rstd with a fused multiply-add, in which only the second product is rounded."""
    if "x" in inputs and "y" in cotangents:
        (node,), x = nodes(model, "LayerNormalization"), inputs["x"].astype("f8")
        epsilon = node.attribute[0].f if node.attribute else 1e-5
        rstd = (1 / np.sqrt(x.var(-1, keepdims=True) + epsilon)).astype("f4")
        mean = x.mean(-1, keepdims=True).astype("f4")
        residue = cotangents["y"] * (mean.astype("f8") * rstd - mean * rstd)
        return {"scale": gradients["scale"] + residue.reshape(-1, x.shape[-1]).sum(0).astype("f4")}


def assigns_what_comes_through_transpose(model, inputs, cotangents, gradients):
    return without(
        [node.output[0] for node in nodes(model, "Transpose")], model, inputs, cotangents, gradients
    )


def overwrites_the_logits(model, inputs, cotangents, gradients):
    """Its backward leaves probabilities in their place, and the nodes before it then read those."""
    (loss,) = nodes(model, "SoftmaxCrossEntropyLoss")
    earlier = list(model.graph.node)[: list(model.graph.node).index(loss)]
    readers = [node.output[0] for node in earlier if "x" in node.input]
    others = [name for name in cotangents if name not in readers]
    spoilt = (
        inputs | {"x": np.exp(inputs["x"]) / np.exp(inputs["x"]).sum(1, keepdims=True)} if readers else inputs
    )
    own = without(readers, model, inputs, cotangents, gradients)
    theirs = without(others, model, spoilt, cotangents, gradients)
    return {name: own[name] + theirs[name] for name in gradients}


def takes_a_broadcast_cotangent_for_a_dense_one(model, inputs, cotangents, gradients):
    """Only the first element of that buffer is there."""
    for total in nodes(model, "ReduceSum"):
        bare = copy_of(model)
        del bare.graph.node[-1], bare.graph.output[:]
        bare.graph.output.append(
            onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, None])
        )
        dense = np.zeros_like(inputs["a"] @ inputs["b"])
        dense.flat[0] = cotangents[total.output[0]]
        return PRECISE.vjp(bare, inputs, {"y": dense}, list(gradients))[1]


def drops_the_second_cotangent_of_an_array(model, inputs, cotangents, gradients):
    again = [node.output[0] for node in nodes(model, "Identity") if node.input[0] in cotangents]
    return without(again, model, inputs, cotangents, gradients)


def forgets_the_pads_of_a_channels_last_image(model, inputs, cotangents, gradients):
    (pool,) = nodes(model, "AveragePool")
    is_view = any(node.output[0] in pool.input for node in nodes(model, "Transpose"))
    if is_view and any(attribute.name == "pads" for attribute in pool.attribute):
        return {name: np.roll(gradient, (1, 1), (1, 2)) for name, gradient in gradients.items()}


def counts_columns_in_16_bits(model, inputs, cotangents, gradients):
    return {"b": np.where(np.arange(inputs["b"].shape[1]) < 2**16, gradients["b"], 0)}


@pytest.mark.parametrize(
    ("fault", "cases", "caught_by"),
    [
        (
            reads_past_the_far_border,
            "GridSample/far-*-zeros-align1/float32/beyond",
            "GridSample/far-border-zeros-align1/float32/beyond",
        ),
        (
            needs_the_image_to_want_a_gradient,
            "GridSample/square/float32*",
            "GridSample/square/float32/beyond-grid",
        ),
        (squeezes_a_batch_of_one, "Einsum/derived-*", "Einsum/derived-batched-batch-1/float32"),
        (
            scales_before_it_centres,
            "LayerNormalization/derived-*",
            "LayerNormalization/derived-lone-offset/float32",
        ),
        (assigns_what_comes_through_transpose, "Gather/derived-*", "Gather/derived-shared/float32"),
        (
            overwrites_the_logits,
            "SoftmaxCrossEntropyLoss/derived-*/float32",
            "SoftmaxCrossEntropyLoss/derived-shared/float32",
        ),
        (takes_a_broadcast_cotangent_for_a_dense_one, "MatMul/derived-*", "MatMul/derived-summed/float32"),
        (drops_the_second_cotangent_of_an_array, "Tanh/derived-*", "Tanh/derived-twice/float32"),
        (
            forgets_the_pads_of_a_channels_last_image,
            "AveragePool/derived-*",
            "AveragePool/derived-padded-transposed/float32",
        ),
        (counts_columns_in_16_bits, "MatMul/sized-columns-*/float32", "MatMul/sized-columns-65537/float32"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_one_case_with_its_trigger_catches_a_fault(fault, cases, caught_by):
    tasks, _ = Selection(Config(include=(cases,))).plan("native")
    assert {task.case.order for task in tasks} == {1}

    def not_passed(backend):
        runner = CaseRunner(open_backend(backend), 0)
        outcomes = (pair for task in tasks for pair in zip(task.ids, runner.run(task), strict=True))
        return {name: outcome.result.status for name, outcome in outcomes if not outcome.result}

    assert not_passed(Planted(fault)) == {caught_by: "fail"}
    assert not_passed(Planted(lambda *_: None)) == {}


def test_a_fault_of_the_wiring_is_one_cause_in_all_operators(monkeypatch):
    backend = Planted(drops_the_second_cotangent_of_an_array)
    monkeypatch.setattr(Config, "open_engine", lambda *_: open_backend(backend))
    with Suite(Config(ops=("Sin", "Tanh"), include=("*/derived-summed/*", "*/derived-twice/*"))) as suite:
        run = suite.run()
        for records in (run.records, suite.reduced(run).records):
            (cause,) = causes_of(records)
            assert "with one value as two outputs" in cause.title


def test_every_operator_has_a_short_axis_and_each_wiring():
    endings = defaultdict(set)
    for case in derived_cases():
        endings[case.op].add(case.name.rpartition("-")[2])
    operators = {case.op for case in bundled_cases() if case.op.rpartition(".")[2][0].isupper()}
    assert [op for op in operators if not endings[op] >= {"shared", "summed", "twice"}] == []
    assert {op for op in operators if "1" not in endings[op]} == set()


def test_derived_cases_are_of_edition_3_or_that_of_a_later_source_and_not_quick():
    editions = {max(3, sizes.case.added) for sizes in bundled_sizes() if sizes.only != SIZED}
    assert {case.edition("static") for case in derived_cases()} == editions
    tasks, _ = Selection(Config(ops=("Relu",), quick=True)).plan("lowered")
    assert not any("derived" in task.case.tags for task in tasks)
