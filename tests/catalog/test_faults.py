"""Each kind of fault that has shipped in real engines is re-created as a backend, which the cases catch."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases
from gradcheck.check import ModelSubject, examine
from gradcheck.suite.checks import CaseCheck

PRECISE = open_backend("precise")


@dataclass
class Call:
    """One request for the gradients of a single node."""

    model: onnx.ModelProto
    feeds: dict
    cotangents: dict
    wrt: list

    def __post_init__(self):
        self.node = self.model.graph.node[0]
        self.attrs = {a.name: onnx.helper.get_attribute_value(a) for a in self.node.attribute}
        stored = {t.name: onnx.numpy_helper.to_array(t) for t in self.model.graph.initializer}
        self.inputs = [(stored | self.feeds).get(name) for name in self.node.input]
        self.outputs, self.right = PRECISE.vjp(self.model, self.feeds, self.cotangents, self.wrt)
        self.x, self.y, self.g = (
            self.inputs[0],
            *(next(iter(d.values())) for d in (self.outputs, self.cotangents)),
        )

    def with_first(self, gradient):
        return self.right | {self.node.input[0]: np.asarray(gradient, self.x.dtype)}

    def misread(self, opset=None, **attrs):
        """The right gradients of a slightly different node."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        node = model.graph.node[0]
        del node.attribute[:]
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in (self.attrs | attrs).items())
        model.opset_import[0].version = opset or model.opset_import[0].version
        return PRECISE.vjp(model, self.feeds, self.cotangents, self.wrt)[1]


class Faulty:
    """An engine that is right but for one fault in one operator."""

    def __init__(self, fault):
        self.fault = fault

    def vjp(self, model, inputs, cotangents, wrt):
        if len(model.graph.node) > 1:
            raise NotImplementedError("only single nodes")
        call = Call(model, inputs, cotangents, wrt)
        with np.errstate(all="ignore"):
            return call.outputs, self.fault(call)


def drops_negative_cotangents(c):
    return c.with_first(np.where(c.x > 0, np.maximum(c.g, 0), 0))


def reads_only_the_first_cotangent(c):
    first = {name: g if g is c.g else np.zeros_like(g) for name, g in c.cotangents.items()}
    return PRECISE.vjp(c.model, c.feeds, first, c.wrt)[1]


def sums_only_leading_axes(c):
    return c.with_first(c.g.sum(tuple(range(c.g.ndim - c.x.ndim))))


def assigns_at_repeated_indices(c):
    gradient = np.zeros_like(c.x)
    gradient[(slice(None),) * (c.attrs.get("axis", 0) % c.x.ndim) + (c.inputs[1],)] = c.g
    return c.with_first(gradient)


def assigns_in_overlapping_windows(c):
    gradient = np.zeros_like(c.x)
    for winner, g in zip(c.y.flat, c.g.flat, strict=True):
        gradient[c.x == winner] = g
    return c.with_first(gradient)


def transposes_square_weights(c):
    return {x: g.T if x == c.node.input[1] and g.shape == g.shape[::-1] else g for x, g in c.right.items()}


def permutes_again_instead_of_back(c):
    return c.with_first(c.g.transpose(c.attrs.get("perm")))


def swaps_pads(c):
    pads = c.attrs.get("pads")
    return c.misread(pads=np.roll(pads, len(pads) // 2).tolist()) if pads else c.right


def takes_any_negative_axis_for_the_last(c):
    return c.misread(axis=-1) if c.attrs.get("axis", 0) < 0 else c.right


def leaves_an_empty_sum_uninitialised(c):
    return c.right if c.x.size else {x: np.full_like(g, 3) for x, g in c.right.items()}


def divides_the_product(c):
    kept = c.attrs.get("keepdims", 1) or c.y.ndim == 0
    return c.with_first(c.g * c.y / c.x) if kept else c.right


def goes_through_sign(c):
    return c.with_first(c.right["x"] * np.sign(c.x) ** 2)


def masks_by_multiplying(c):
    below = c.attrs.get("alpha", 1) * np.exp(c.x)
    return c.with_first(c.g * ((c.x > 0) + (c.x <= 0) * below))


def pays_every_tied_element(c):
    return c.with_first((c.x == c.y) * c.g) if c.y.ndim == c.x.ndim else c.right


def ignores_the_old_opset(c):
    return c.misread(opset=13)


def pads_same_lower_as_upper(c):
    return c.misread(auto_pad="SAME_UPPER") if c.attrs.get("auto_pad") == b"SAME_LOWER" else c.right


def has_a_float32_constant(c):
    return c.with_first(c.g * np.float32(2 / np.sqrt(np.pi)) * np.exp(-c.x * c.x))


def counts_frozen_inputs(c):
    every = PRECISE.vjp(c.model, c.feeds, c.cotangents, list(c.node.input))[1]
    return dict(zip(c.wrt, (every[x] for x in c.node.input), strict=False))


def needs_static_sizes(c):
    if any(size.dim_param for size in c.model.graph.input[0].type.tensor_type.shape.dim[2:]):
        raise IndexError("a spatial size is unknown")
    return c.right


def averages_the_sum(c):
    return c.with_first(c.right["x"] * c.y.size / max(c.x.size, 1))


def gives_zeros(c):
    return c.with_first(np.zeros_like(c.x))


FAULTS = [
    ("cotangent mishandled", "Relu", drops_negative_cotangents, "wrong-value"),
    ("cotangent mishandled", "Split", reads_only_the_first_cotangent, "wrong-value"),
    ("broadcast not summed back", "Add", sums_only_leading_axes, "shape"),
    ("overwritten, not added", "Gather", assigns_at_repeated_indices, "wrong-value"),
    ("overwritten, not added", "MaxPool", assigns_in_overlapping_windows, "wrong-value"),
    ("hidden by symmetry", "Gemm", transposes_square_weights, "wrong-value"),
    ("hidden by symmetry", "Transpose", permutes_again_instead_of_back, "wrong-value"),
    ("window geometry", "Conv", swaps_pads, "wrong-value"),
    ("negatives", "Softmax", takes_any_negative_axis_for_the_last, "wrong-value"),
    ("degenerate shapes", "MatMul", leaves_an_empty_sum_uninitialised, "wrong-value"),
    ("singular formula", "ReduceProd", divides_the_product, "nan"),
    ("singular formula", "Erf", goes_through_sign, "wrong-value"),
    ("NaN from an untaken branch", "Elu", masks_by_multiplying, "nan"),
    ("ties counted twice", "ReduceMax", pays_every_tied_element, "wrong-value"),
    ("attribute or opset ignored", "LogSoftmax", ignores_the_old_opset, "wrong-value"),
    ("attribute or opset ignored", "Conv", pads_same_lower_as_upper, "wrong-value"),
    ("constant of the wrong type", "Erf", has_a_float32_constant, "imprecise"),
    ("plumbing", "Sub", counts_frozen_inputs, "shape"),
    ("plumbing", "MaxPool", needs_static_sizes, "exception"),
    ("wrong formula", "ReduceSum", averages_the_sum, "wrong-value"),
    ("wrong formula", "Det", gives_zeros, "wrong-value"),
]


@pytest.mark.parametrize(
    ("op", "fault", "reason"), [pytest.param(*row, id=f"{kind}: {row[1].__name__}") for kind, *row in FAULTS]
)
def test_a_case_fails_the_faulty_engine_and_passes_its_sound_twin(op, fault, reason):
    faulty, sound = open_backend(Faulty(fault)), open_backend(Faulty(lambda call: call.right))
    for case in (case for case in bundled_cases() if case.op == op and "float64" in case.dtypes):
        check = CaseCheck(case, "float64", 0)
        for pose in case.poses(native=True):
            model, wrt = check.model(pose), case.scored(pose, native=True)
            if examine(ModelSubject(check.problem, faulty, model, wrt, locate=False)).reason == reason:
                assert examine(ModelSubject(check.problem, sound, model, wrt))
                return
    pytest.fail(f"no case of {op} fails with the reason {reason}")
