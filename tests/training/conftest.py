"""Small models and batches."""

import numpy as np
import onnx
import pytest

MLP = "g (float[N,4] x) => (float[N,3] y) { h = Gemm(x, w1, b1) a = Tanh(h) y = Gemm(a, w2, b2) }"
MLP_WEIGHTS = {"w1": (4, 5), "b1": (5,), "w2": (5, 3), "b2": (3,)}


def _build(text=MLP, weights=None, opset=18):
    """A model from ONNX text. A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.preview.training": 1]>'
    model = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(0)
    for name, given in (MLP_WEIGHTS if weights is None else weights).items():
        value = (
            rng.uniform(-1, 1, given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def _batch(count=7, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.standard_normal((count, 4)).astype(np.float32), "target": rng.integers(3, size=count)}


def _stage(model, algorithm, updates, initialization=None, starts=None):
    info = model.training_info.add(algorithm=onnx.parser.parse_graph(algorithm))
    if initialization:
        info.initialization.CopyFrom(onnx.parser.parse_graph(initialization))
    for bindings, pairs in ((info.update_binding, updates), (info.initialization_binding, starts or {})):
        for key, value in pairs.items():
            bindings.add(key=key, value=value)
    return model


@pytest.fixture
def build():
    return _build


@pytest.fixture
def batch():
    return _batch


@pytest.fixture
def stage():
    """Adds a hand-written TrainingInfoProto to a model."""
    return _stage


@pytest.fixture
def weights_of():
    return lambda model: {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}


@pytest.fixture
def normalized():
    """A model with a BatchNormalization that has the given attributes and outputs."""

    def make(call="n = BatchNormalization", opset=18):
        text = f"""g (float[N,4] x) => (float[N,3] y) {{
            h = Gemm(x, w1, b1) {call}(h, scale, shift, mean, var) y = Gemm(n, w2, b2) }}"""
        vectors = {"scale": (5,), "shift": (5,), "mean": (5,), "var": np.full(5, 2, np.float32)}
        return _build(text, MLP_WEIGHTS | vectors, opset)

    return make
