"""The bundled cases find the faults that released engines are known to have, and pass beside them.

An engine that is absent is skipped. In another version than the one named, a fault may have been mended,
and only the sound cases are required to pass.
"""

import functools

import pytest

from gradcheck.backends import BUILTINS
from gradcheck.catalog import STATIC, bundled_cases
from gradcheck.suite import check_for

FAULTS = [
    ("onnx-ad", "0.3.0", "Conv/asymmetric-pads", "wrong-value", "shifted"),
    ("onnx-ad", "0.3.0", "Det/size-n3", "wrong-value", "all zeros"),
    ("onnx-ad", "0.3.0", "ReduceProd/zeros", "nan", "input value 0"),
    ("ort-training", "1.19.2", "Conv/auto-pad-upper", "wrong-value", "gradient of"),
    ("ort-training", "1.19.2", "MaxPool/overlap/symbolic", "crash", "SIGSEGV"),
    ("tvm", "0.27.", "MaxPool/one-plane", "wrong-value nan", "gradient of x"),
    ("tinygrad", "0.14.", "Erf/zero-and-tails", "wrong-value", "input value 0"),
    ("tinygrad", "0.14.", "Elu/large", "nan", "input value 100"),
    ("singa", "5.1.", "ReduceSum/kept-axis", "wrong-value", "as if a sum were a mean"),
    ("mxnet", "1.9.1", "Selu/matrix", "wrong-value", "gradient of x"),
]
SOUND = ["Add/broadcast", "Tanh/matrix"]
EVERY = [
    (builtin.name, mode)
    for builtin in BUILTINS.values()
    for mode in builtin.modes
    if builtin.install != BUILTINS["precise"].install
]


@functools.cache
def cases():
    return {f"{case.op}/{case.name}": case for case in bundled_cases()}


def verdict(engine, name):
    op, case, pose, *_ = [*name.split("/"), STATIC]
    return check_for(cases()[f"{op}/{case}"], "float32", 0).examine(pose, engine)


@pytest.mark.parametrize(
    ("backend", "version", "name", "reasons", "words"),
    FAULTS,
    ids=[f"{fault[0]}-{fault[2]}" for fault in FAULTS],
)
def test_a_bundled_case_finds_the_fault(engines, backend, version, name, reasons, words):
    engine = engines(backend, "native")
    if not engine.version.startswith(version):
        pytest.skip(f"the fault is known in {backend} {version}, and this is {engine.version}")
    result = verdict(engine, name)
    assert result.reason in reasons.split(), result
    assert words in result.message


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize(("backend", "mode"), EVERY)
def test_a_sound_gradient_passes_on_every_engine(engines, backend, mode, name):
    result = verdict(engines(backend, mode), name)
    assert result, result
