"""Every form against its kernel, and every attribute, input and output of each schema among the forms."""

from dataclasses import replace
from operator import itemgetter

import numpy as np
import onnx
import pytest

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.graph.opened import expanded
from gradcheck.protos import all_nodes, plain_attribute

from . import attention, classical, fused, quantized  # noqa: F401 - they list their forms
from .forms import SCHEMAS, at, forms_of, run, runtime

# onnxruntime has SimplifiedLayerNormalization only in the default domain.
OPERATORS = sorted(DEFINITIONS.keys() - {("com.microsoft", "SimplifiedLayerNormalization")})
HAS_FLOAT64 = {
    (kernel.domain, kernel.op_name)
    for kernel in runtime.get_all_opkernel_def()
    if any("tensor(double)" in types for types in kernel.type_constraints.values())
}
# These kernels end the process when the batch is empty.
CRASHES_WITHOUT_SAMPLES = ("DynamicQuantizeLSTM", "GroupQueryAttention", "QAttention")
name_of = itemgetter(1)
each_operator = pytest.mark.parametrize("key", OPERATORS, ids=name_of)
REJECTIONS = (runtime.Fail, runtime.InvalidArgument, runtime.NotImplemented, runtime.RuntimeException)


def standard(model):
    result = expanded(model, lambda *_: False)
    assert all(not node.domain and onnx.defs.has(node.op_type) for node in all_nodes(result.graph))
    return result


def assert_agrees(form, theirs, symbolic=False):
    """Quantised results may be a level apart where float32 decides a tie, which is rare."""
    shapes = [None if x is None else np.shape(x) for x in form.inputs]
    label = f"{form.key[1]} of {shapes} with {form.attributes} and the outputs {form.outputs}"
    for ours, kernel in zip(run(standard(form.model(symbolic, theirs)), form.feeds), theirs, strict=True):
        assert (ours.dtype, ours.shape) == (kernel.dtype, kernel.shape), label
        if ours.dtype.kind != "f" and ours.itemsize <= 2:
            apart = np.abs(ours.astype(int) - kernel)
            assert apart.max(initial=0) <= 1 and apart.sum() <= 1, label
        elif ours.dtype.kind != "f":
            assert ours.tolist() == kernel.tolist(), label
        else:
            half = any(x.dtype == np.float16 for x in form.feeds.values())
            rtol, atol = (2e-3, max(form.atol, 4e-3)) if half else (2e-5, form.atol)
            np.testing.assert_allclose(ours, kernel, rtol, atol, err_msg=label)


def optional(formals):
    return [index for index, formal in enumerate(formals) if formal.option.name == "Optional"]


def given(form):
    return {index for index, x in enumerate(form.inputs) if x is not None}


def defined(key, **sizes):
    return [form for form in forms_of(key, **sizes) if not form.refused]


def accepted(forms):
    """The forms that the kernel takes, each with its results."""
    for form in forms:
        try:
            yield form, run(form.model(), form.feeds)
        except REJECTIONS:
            continue


def retyped(form, dtype, name):
    """The form with this type for each float input whose schema allows it, or None if there is none."""
    formals = form.schema.inputs
    inputs = [
        x.astype(dtype)
        if x is not None and x.dtype == np.float32 and name in formals[min(index, len(formals) - 1)].types
        else x
        for index, x in enumerate(form.inputs)
    ]
    return replace(form, inputs=inputs) if any(x is not None and x.dtype == dtype for x in inputs) else None


def compare(forms, symbolic=False):
    """How many of these forms the kernel takes. We agree with it on each."""
    found = list(accepted(forms))
    for form, theirs in found:
        assert_agrees(form, theirs, symbolic)
    return len(found)


@each_operator
def test_each_form_with_stored_weights_and_with_symbolic_sizes(key):
    forms = defined(key)
    assert compare(replace(form, stored=True) for form in forms) == len(forms)
    assert compare(forms, symbolic=True) == len(forms)


@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "tensor(float16)"), (np.float64, "tensor(double)")])
def test_other_float_types(dtype, name):
    """onnxruntime runs float16 wherever a schema allows it, and float64 only where it has a kernel."""
    for key in OPERATORS:
        forms = [found for form in defined(key) if (found := retyped(form, dtype, name))]
        if dtype == np.float16:
            assert compare(forms) == len(forms), key
        elif forms and key in HAS_FLOAT64:
            assert compare(forms), key


@pytest.mark.parametrize("size", ["n", "s"])
def test_empty_tensors(size):
    count = 0
    for key in OPERATORS:
        if size == "s" or key[1] not in CRASHES_WITHOUT_SAMPLES:
            forms = defined(key, **{size: 0})
            empty = [form for form in forms if any(x is not None and not x.size for x in form.inputs)]
            count += compare(empty[::2]) + compare(empty[1::2], symbolic=True)
    assert count > 150


@pytest.mark.parametrize("key", [key for key in OPERATORS if optional(SCHEMAS[key].outputs)], ids=name_of)
def test_each_optional_output_alone_and_none(key):
    formals = SCHEMAS[key].outputs
    required = tuple(index for index in range(len(formals)) if index not in optional(formals))
    choices = [required, *((*required, index) for index in optional(formals))]
    has_past = [index for index, formal in enumerate(SCHEMAS[key].inputs) if formal.name == "past_key"]
    # A past needs its outputs, and the lists have that refusal.
    forms = [form for form in defined(key) if not given(form).intersection(has_past)]
    assert compare(
        replace(form, outputs=outputs)
        for form in forms[:: len(forms) // 8 + 1]
        for outputs in choices
        if outputs and set(outputs) < set(form.outputs)
    )


@each_operator
def test_what_we_do_not_define_is_refused_by_name(key):
    forms = forms_of(key)
    unknown = replace(forms[0], attributes=forms[0].attributes | {"wobble": 1}, refused="wobble")
    for form in [unknown, *(form for form in forms if form.refused)]:
        # The checker knows the schemas of ai.onnx.ml, and gets there first.
        with pytest.raises((UnsupportedError, InputError), match=f"(?s){form.refused}"):
            standard(form.model())


@each_operator
def test_nothing_in_the_schema_is_left_out(key):
    schema, forms = SCHEMAS[key], forms_of(key)

    def is_covered(name, uses):
        """A refused form counts only for what its refusal names."""
        return any(uses(form) and (not form.refused or name in form.refused) for form in forms)

    missing = []
    for name, attribute in schema.attributes.items():
        proto = onnx.AttributeProto.FromString(attribute._default_value)
        default = plain_attribute(proto) if proto.type else None
        if not is_covered(
            name, lambda form, name=name, default=default: form.attributes.get(name, default) != default
        ):
            missing.append(f"the attribute {name}")
    for index, formal in enumerate(schema.inputs):
        if not is_covered(formal.name, lambda form, index=index: index in given(form)):
            missing.append(f"the input {formal.name}")
        if index in optional(schema.inputs) and all(index in given(form) for form in forms):
            without = replace(forms[0], inputs=at(forms[0].inputs, **{f"x{index}": None}))
            if compare([without]):
                missing.append(f"a form without {formal.name}")
    for index, formal in enumerate(schema.outputs):
        if not is_covered(formal.name, lambda form, index=index: index in form.outputs):
            missing.append(f"the output {formal.name}")
    assert not missing
