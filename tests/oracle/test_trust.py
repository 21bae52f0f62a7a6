"""Why the oracle may be believed: two other witnesses agree with it, and it has no hidden float32 noise."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from gradcheck.errors import UnsupportedError
from gradcheck.oracle import Evaluator
from gradcheck.oracle.registry import KERNELS, Kernel
from gradcheck.protos import FLOATS
from gradcheck.rules.registry import REVIEWED_OPSET

# Node tests whose stored outputs are not the oracle's to give, by the start of their names.
NOT_STORED = {
    "test_bernoulli": "the stored draws come from no seed that the model holds",
    "test_image_decoder": "needs Pillow, and gives no floats",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts taps beyond the padding, which the text leaves open and onnxruntime and PyTorch do not"
    ),
}


def leaves(value):
    return [x for item in value for x in leaves(item)] if isinstance(value, list) else [value]


def float_feeds(sample):
    return {k: x.astype(float) for k, x in sample.feeds.items() if getattr(x, "dtype", None) in FLOATS}


def differ(ours, theirs, tolerance):
    """Whether two lists of values differ by more than `tolerance` of each one's scale."""
    for a, b in zip(leaves(ours), leaves(theirs), strict=True):
        if a is None or b is None or b.dtype.kind in "OUSiub":
            if not np.array_equal(a, b):
                return True
            continue
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        if a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
            return True
    return False


def tolerance_of(sample):
    """The other witness rounds at each of its steps. Some stored outputs were typed in with four digits."""
    sizes = [
        x.dtype.itemsize
        for x in leaves([*sample.feeds.values(), *sample.stored])
        if x is not None and x.dtype in FLOATS
    ]
    return 2e-2 if 2 in sizes else 2e-4


def test_outputs_and_their_types_are_those_stored_with_the_node_tests(node_tests):
    wrong = []
    for sample in node_tests:
        if not sample.name.startswith(tuple(NOT_STORED)):
            ours = list(Evaluator(sample.model, rounded=True).run(sample.feeds).values())
            pairs = zip(leaves(ours), leaves(sample.stored), strict=True)
            retyped = any(a.dtype != b.dtype for a, b in pairs if b is not None and b.dtype.kind not in "OUS")
            if retyped or differ(ours, sample.stored, tolerance_of(sample)):
                wrong.append(sample.name)
    assert wrong == []


def test_in_float64_every_float_output_is_float64_and_near_the_stored_one(node_tests):
    wrong = []
    for sample in node_tests:
        if sample.name.startswith(tuple(NOT_STORED)) or "_expanded" in sample.name:
            continue
        ours = leaves(list(Evaluator(sample.model).run(sample.feeds).values()))
        for a, b in zip(ours, leaves(sample.stored), strict=True):
            if b is not None and b.dtype in FLOATS:
                with np.errstate(over="ignore"):
                    if a.dtype != np.float64 or differ(a.astype(b.dtype), b, tolerance_of(sample)):
                        wrong.append(sample.name)
    assert wrong == []


def on_onnxruntime(sample):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(sample.model.SerializeToString(), options).run(None, sample.feeds)


def test_onnxruntime_agrees_across_attributes_and_old_opsets(sweeps):
    wrong = [
        sample.name
        for sample in sweeps
        if differ(list(Evaluator(sample.model).run(sample.feeds).values()), on_onnxruntime(sample), 2e-5)
    ]
    assert wrong == []


def test_onnxruntime_agrees_on_the_float32_node_tests_that_it_runs(small_samples):
    wrong, operators = [], set()
    for sample in small_samples:
        op_type = sample.model.graph.node[0].op_type
        types = {str(getattr(x, "dtype", "other")) for x in sample.feeds.values()}
        is_random = op_type == "Bernoulli" or sample.name.startswith("test_training_dropout")
        if (
            not sample.stored
            or is_random
            or "float32" not in types
            or types - {"float32", "int64", "int32", "bool"}
        ):
            continue
        try:
            theirs = on_onnxruntime(sample)
        except (
            ort_errors.Fail,
            ort_errors.NotImplemented,
            ort_errors.InvalidGraph,
            ort_errors.InvalidArgument,
            RuntimeError,
        ):
            continue
        if any(
            x is not None and x.dtype != np.float32 and x.dtype.kind not in "iub"
            for x in leaves(sample.stored)
        ):
            continue
        if not differ(
            theirs, sample.stored, 2e-4
        ):  # otherwise the standard itself speaks against onnxruntime
            operators.add(op_type)
            if differ(list(Evaluator(sample.model, rounded=True).run(sample.feeds).values()), theirs, 2e-5):
                wrong.append(sample.name)
    assert wrong == []
    assert len(operators) > 120


def noise(evaluator, sample):
    """The largest fourth difference along a short line, relative to the output. Branches are pinned.

    At steps of 1e-6 a smooth function leaves float64 rounding, and a pass through float32 leaves about 1e-7.
    """
    rng, point = np.random.default_rng(0), float_feeds(sample)
    outputs = [info.name for info in sample.model.graph.output]
    function = evaluator.bind(sample.feeds, list(point), outputs, pins=evaluator.branches(sample.feeds))
    steps = 1e-6 * np.arange(-2, 3)
    results = function(
        [x * (1 + np.multiply.outer(steps, rng.uniform(0.5, 1, x.shape))) for x in point.values()]
    )
    worst = 0.0
    for y in leaves(results):
        if y is not None and y.dtype == np.float64:
            y = y[:, np.isfinite(y).all(0)]
            worst = max(
                worst, np.abs(np.diff(y, 4, axis=0)).max(initial=0) / max(np.abs(y).max(initial=0), 1)
            )
    return worst


def test_no_operator_carries_float32_noise(small_samples):
    noisy = []
    for sample in small_samples:
        op_type = sample.model.graph.node[0].op_type
        if op_type in ("Resize", "Upsample", "MaxRoiPool"):
            sample = with_initializers(sample, but=next(iter(sample.feeds)))  # the other floats are structure
        elif op_type in ("BitCast", "TreeEnsemble") or sample.name == "test_mvn_zero_variance":
            continue  # not smooth at the sample, and with no branch to pin
        if float_feeds(sample) and noise(Evaluator(sample.model), sample) > 1e-11:
            noisy.append(sample.name)
    assert noisy == []


def with_initializers(sample, but):
    model = onnx.ModelProto.FromString(sample.model.SerializeToString())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, k) for k, x in sample.feeds.items() if k != but
    )
    return type(sample)(sample.name, model, {but: sample.feeds[but]})


def test_the_noise_measure_notices_a_pass_through_float32(sweeps, monkeypatch):
    monkeypatch.setitem(
        KERNELS, ("", "Det"), Kernel(lambda x: np.linalg.det(x.astype(np.float32)), pointwise=True)
    )
    sample = next(sample for sample in sweeps if sample.name.startswith("Det"))
    assert noise(Evaluator(sample.model), sample) > 1e-9


def test_many_points_at_once_equal_one_point_at_a_time(small_samples):
    rng, wrong = np.random.default_rng(0), []
    for sample in small_samples:
        point = float_feeds(sample)
        if not point or sample.name.startswith("test_bitcast"):
            continue
        evaluator, outputs = Evaluator(sample.model), [info.name for info in sample.model.graph.output]
        function = evaluator.bind(sample.feeds, list(point), outputs)
        base = leaves(list(evaluator.run(sample.feeds).values()))
        for names in {tuple(point), *((name,) for name in point)}:
            moved = {name: point[name] * rng.uniform(0.9, 1, (2, *point[name].shape)) for name in names}
            together = leaves(function([moved.get(name) for name in point]))
            for index in range(2):
                alone = leaves(
                    list(evaluator.run(sample.feeds | {k: x[index] for k, x in moved.items()}).values())
                )
                for y, one, original in zip(together, alone, base, strict=False):
                    if np.shape(one) != np.shape(original):
                        one = np.full(original.shape, np.nan)
                    if y is not None and differ(y[index, ...], one, 1e-13):
                        wrong.append((sample.name, names))
    assert wrong == []


def test_every_operator_has_a_forward_and_a_sample(node_tests, sweeps):
    sampled = {node.op_type for sample in (*node_tests, *sweeps) for node in sample.model.graph.node}
    # These are in test_operators.py.
    sampled |= {"Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "Optional"}
    sampled |= {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase"}
    assert {name for domain, name in KERNELS if not domain} - sampled == set()
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.since_version <= REVIEWED_OPSET:
            has_body = schema.has_function or schema.has_context_dependent_function
            assert has_body or ("", schema.name) in KERNELS, schema.name


def test_every_attribute_of_every_version_is_understood():
    refused = []
    for schema in onnx.defs.get_all_schemas_with_history():
        kernel = KERNELS.get((schema.domain, schema.name))
        if kernel is None or kernel.takes_any_attribute or schema.since_version > REVIEWED_OPSET:
            continue
        in_use = (
            schema.since_version >= 7
            or schema.domain
            or onnx.defs.get_schema(schema.name, 7).since_version == schema.since_version
        )
        if in_use and not kernel.parameters.issuperset(schema.attributes):
            refused.append((schema.name, schema.since_version))
    assert refused == []


def test_an_attribute_that_the_kernel_does_not_know_is_refused(parse):
    with pytest.raises(UnsupportedError, match="Add with broadcast"):
        Evaluator(parse("g(float[2] x) => (y) { y = Add<broadcast = 1>(x, x) }", opset=6))
