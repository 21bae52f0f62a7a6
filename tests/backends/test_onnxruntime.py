import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from gradcheck.backends import open_backend
from gradcheck.backends.adapters import onnxruntime as adapter
from gradcheck.backends.isolation import protocol
from gradcheck.errors import BackendError, UnsupportedError

ENGINE = open_backend("onnxruntime")


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_bfloat16_goes_in_and_out(shape, parse):
    dims = str(list(shape)) if shape else ""
    model = parse(
        f"(bfloat16{dims} x) => (bfloat16{dims} y, float{dims} z) {{ y = Identity(x) z = Cast<to = 1>(x) }}"
    )
    x = np.full(shape, 1.5, ml_dtypes.bfloat16)
    outputs = ENGINE.run(model, {"x": x})
    assert (outputs["y"].dtype, outputs["z"].dtype) == (x.dtype, np.float32)
    assert np.array_equal(outputs["y"], x)
    assert np.array_equal(outputs["z"], x)


@pytest.mark.parametrize(("operator", "opset"), [("Acosh", 18), ("Invented", 18), ("Neg", 999)])
def test_a_missing_kernel_operator_or_opset_is_unsupported(operator, opset, parse, capfd):
    with pytest.raises(UnsupportedError):
        ENGINE.run(parse(f"(double[1] x) => (double[1] y) {{ y = {operator}(x) }}", opset), {"x": np.ones(1)})
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not ENGINE.version.startswith("1.32."), reason="the defect is known in 1.32")
def test_its_float32_dft_loses_digits_beside_numpys(parse):
    def error(n):
        x = np.zeros((1, n, 2), np.float32)
        x[0, -1, 0] = 1
        y = ENGINE.run(parse(f"(float[1, {n}, 2] x) => (float[1, {n}, 2] y) {{ y = DFT(x) }}"), {"x": x})["y"]
        return np.abs(y.view(np.complex64).ravel() - np.fft.fft(x[0, :, 0].astype(float))).max()

    assert error(67) > 1e-5 > 2e-6 > error(64)


@pytest.mark.parametrize("body", ["y = Gather(x, i)", "y = Add(x, i)", "y = Neg(nowhere)"])
def test_a_real_error_stays_an_error(body, parse, capfd):
    model = parse(f"(float[1] x, int64[1] i) => (float[1] y) {{ {body} }}")
    with pytest.raises(BackendError):
        ENGINE.run(model, {"x": np.ones(1, np.float32), "i": np.array([5])})
    assert capfd.readouterr() == ("", "")


def test_weights_can_travel_beside_a_model_too_large_for_protobuf(parse, monkeypatch):
    monkeypatch.setattr(adapter, "HUGE_ELEMENTS", 1)
    monkeypatch.setattr(protocol, "HUGE_ELEMENTS", 1)
    model = parse(
        "(float[50, 40] x) => (float[2000] y) <int64[1] s = {-1}> { h = Add(x, w) y = Reshape(h, s) }"
    )
    weight = np.arange(2000, dtype=np.float32).reshape(50, 40)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    assert np.array_equal(ENGINE.run(model, {"x": weight})["y"], 2 * weight.ravel())

    message = {"attached": []}
    protocol.attach_model(message, model)
    assert len(message["attached"][0]) < weight.nbytes
    with open_backend("onnxruntime", isolated=True) as engine:
        assert np.array_equal(engine.run(model, {"x": weight})["y"], 2 * weight.ravel())
