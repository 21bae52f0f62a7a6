import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from gradcheck import lower
from gradcheck.backends import import_module, open_backend
from gradcheck.errors import BackendCrashError, BackendError, InputError, MissingRuleError, UnsupportedError

SQUARE = "(float[2] x) => (float[2] y) { y = Mul(x, x) }"
SCALED = "(float[2] x) => (float[2] y) <float[2] w = {2, 3}> { h = Mul(x, w) y = Mul(h, h) }"
X = {"x": np.array([1, 2], np.float32)}
DY = {"y": np.array([3, -1], np.float32)}


def returning(result):
    return SimpleNamespace(prepare=lambda model: SimpleNamespace(run=lambda inputs: result))


def lists(values):
    return {name: value.tolist() for name, value in values.items()}


class RunsGradient:
    """Has no vjp, but runs the Gradient operator, and multiplies its results by `factor`."""

    def __init__(self, factor=1):
        self.factor = factor
        self.models = []

    def prepare(self, model):
        onnx.checker.check_model(model, full_check=True)
        self.models.append(model)
        session = open_backend("reference").prepare(lower(model))
        gradients = {name for node in model.graph.node if node.op_type == "Gradient" for name in node.output}

        def run(inputs):
            results = session.run(dict(zip((value.name for value in model.graph.input), inputs, strict=True)))
            return {
                name: value * (self.factor if name in gradients else 1) for name, value in results.items()
            }

        return SimpleNamespace(run=run)


@pytest.mark.parametrize("name", ["onnxruntime", "onnxruntime-noopt", "reference", "precise"])
def test_lowered_mode_gives_gradients_of_inputs_weights_and_intermediates(name, parse):
    with open_backend(name) as engine:
        outputs, gradients = engine.vjp(parse(SCALED), X, DY, ["w", "x", "h"])
    assert (engine.name, engine.mode) == (name, "lowered")
    assert lists(outputs) == {"y": [4, 36]}
    assert lists(gradients) == {"h": [12, -12], "x": [24, -36], "w": [12, -24]}
    assert gradients["x"].dtype == np.float32


def test_native_mode_without_a_vjp_uses_a_gradient_node_and_checks_the_wrapper_once(parse):
    backend = RunsGradient()
    engine = open_backend(backend, "native")
    for _ in range(2):
        outputs, gradients = engine.vjp(parse(SCALED), X, DY, ["w", "x", "h"])
        assert lists(outputs) == {"y": [4, 36]}
        assert lists(gradients) == {"h": [12, -12], "x": [24, -36], "w": [12, -24]}
    assert [model.graph.name for model in backend.models] == ["wrapper", "g", "g"]
    assert [node.op_type for node in backend.models[0].graph.node] == ["Mul", "ReduceSum", "Gradient"]


def test_the_wrapper_sums_outputs_of_different_types_and_avoids_taken_names(parse):
    model = parse("(float[2] x) => (float[2] y, double[2] x_grad) { y = Neg(x) x_grad = Cast<to = 11>(x) }")
    _, gradients = open_backend(RunsGradient(), "native").vjp(model, X, DY | {"x_grad": np.ones(2)}, ["x"])
    assert lists(gradients) == {"x": [-2, 2]}


def test_a_wrong_wrapper_is_not_blamed_on_the_model(parse):
    with pytest.raises(BackendError, match=r"wrapper.*gives 1\.5 where the cotangent is 3"):
        open_backend(RunsGradient(factor=0.5), "native").vjp(parse(SQUARE), X, DY, ["x"])


def test_native_mode_never_falls_back_on_our_rules(parse):
    with pytest.raises(UnsupportedError, match="Gradient"):
        open_backend("onnxruntime", "native").vjp(parse(SQUARE), X, DY, ["x"])


def test_our_missing_rule_is_not_blamed_on_the_backend(parse):
    model = parse(SQUARE)
    model.graph.node[0].domain = "custom"
    model.opset_import.append(helper.make_opsetid("custom", 1))
    with pytest.raises(MissingRuleError):
        open_backend("onnxruntime").vjp(model, X, DY, ["x"])


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("spec", ["squares:Native", "squares:Both", "squares:nested.instance"])
def test_a_backend_with_a_vjp_is_found_in_the_current_directory_and_defaults_to_native(spec, parse):
    engine = open_backend(spec)
    assert (engine.name, engine.version, engine.mode) == (spec, "1.2", "native")
    assert lists(engine.vjp(parse(SQUARE), X, DY, ["x"])[1]) == {"x": [6, -4]}
    assert lists(DY) == {"y": [3, -1]}


@pytest.mark.usefixtures("samples")
def test_a_package_can_register_a_name(tmp_path, monkeypatch):
    record = tmp_path / "acme-4.5.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: acme\nVersion: 4.5\n")
    (record / "entry_points.txt").write_text("[gradcheck.backends]\nacme-npu = onnxruntime.backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    engine = open_backend("acme-npu")
    assert (engine.name, engine.version, engine.mode) == ("acme-npu", "4.5", "lowered")


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ("onnxrunime", {}, "Did you mean 'onnxruntime'"),
        ("", {}, "unknown backend"),
        ("squares", {}, "neither prepare"),
        ("squares.py", {}, "Name its module, 'squares'"),
        ("squares:Absent", {}, "no attribute 'Absent'"),
        ("squares:Broken", {}, "no device"),
        ("squares:Native", {"mode": "lowered"}, "only mode is 'native'"),
        ("reference", {"mode": "fast"}, "unknown mode"),
        ("reference", {"timeout": 0}, "positive"),
        ("reference", {"imports": ["absent"]}, "cannot import 'absent'"),
        (42, {}, "neither prepare"),
    ],
)
def test_a_bad_backend_is_refused_with_its_cause(spec, options, cause):
    with pytest.raises(InputError, match=cause):
        open_backend(spec, **options)


def test_an_absent_engine_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tract", None)
    monkeypatch.delitem(sys.modules, "gradcheck.backends.adapters.tract", raising=False)
    with pytest.raises(InputError, match=r'pip install "\.\[tract\]"'):
        open_backend("tract")


def test_files_of_one_name_are_each_imported_once(tmp_path):
    paths = [tmp_path / directory / "twin_operators.py" for directory in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(f"home = {path.parent.name!r}")
    first, second, again = (import_module(str(path)) for path in (*paths, paths[0]))
    assert (first.home, second.home) == ("a", "b")
    assert again is first


@pytest.mark.usefixtures("samples")
def test_a_backend_can_spoil_neither_its_arguments_nor_earlier_results(parse):
    model = parse(SQUARE)
    model.graph.name = "behave"
    session = open_backend("unruly").prepare(model)
    first = session.run(X)
    session.run({"x": np.zeros(2, np.float32)})
    assert (lists(first), lists(X), len(model.graph.node)) == ({"y": [2, 4]}, {"x": [1, 2]}, 1)


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize(
    ("deed", "error"),
    [
        ("fail", BackendError),
        ("panic", BackendError),
        ("skip", UnsupportedError),
        ("soft_exit", BackendCrashError),
    ],
)
def test_exceptions_are_translated(deed, error, parse):
    model = parse(SQUARE)
    model.graph.name = deed
    with pytest.raises(error) as caught:
        open_backend("unruly").run(model, X)
    assert caught.type is error


HALF = np.array([1, 4], np.float16)


@pytest.mark.parametrize(
    "result",
    [
        [HALF],
        (HALF,),
        {"y": HALF, "extra": 1},
        HALF,
        [SimpleNamespace(numpy=lambda: HALF)],
        [memoryview(HALF)],
    ],
)
def test_results_are_taken_in_any_container_with_their_own_dtype(result, parse):
    outputs = open_backend(returning(result)).run(parse(SQUARE), X)
    assert lists(outputs) == {"y": [1, 4]}
    assert outputs["y"].dtype == np.float16


def test_a_torch_result_may_be_bfloat16_and_on_a_tape(parse):
    torch = pytest.importorskip("torch")
    result = torch.nn.Parameter(torch.tensor([1.5, 4], dtype=torch.bfloat16))
    y = open_backend(returning([result])).run(parse(SQUARE), X)["y"]
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [1.5, 4])


@pytest.mark.parametrize(
    ("result", "cause"), [(None, "got None"), ([], "got 0 outputs"), ([object()], "expected a tensor")]
)
def test_a_malformed_result_is_the_backends_error(result, cause, parse):
    with pytest.raises(BackendError, match=cause):
        open_backend(returning(result)).run(parse(SQUARE), X)


@pytest.mark.parametrize("gradients", [{}, {"x": None}])
def test_a_gradient_not_given_is_absent(gradients, parse):
    backend = SimpleNamespace(vjp=lambda *_: (DY, gradients))
    assert open_backend(backend).vjp(parse(SQUARE), X, DY, ["x"])[1] == {}


def test_feeds_may_override_initializers_and_must_fit_the_model(parse):
    engine, model = open_backend("onnxruntime"), parse(SCALED)
    feeds = X | {"w": np.ones(2, np.float32)}
    session = engine.prepare(model)
    assert lists(engine.run(model, feeds)) == lists(session.run(feeds)) == {"y": [1, 4]}
    assert lists(session.run(X)) == {"y": [4, 36]}
    with pytest.raises(InputError, match=r"no value for .* 'x'"):
        session.run({})
    with pytest.raises(InputError, match="no input or initializer 'z'"):
        engine.run(model, X | {"z": X["x"]})


@pytest.mark.parametrize("call", ["Invented(x)", "DequantizeLinear(q, x)"])
def test_an_operator_or_version_that_the_reference_lacks_is_unsupported(call, parse):
    model = parse(f"(float[2] x) => (float[1, 2] y) <int8[1, 2] q = {{1, 2}}> {{ y = {call} }}")
    with pytest.raises(UnsupportedError):
        open_backend("reference").run(model, X)


def test_a_backend_may_name_the_modes_that_run_by_default():
    def both(**more):
        return SimpleNamespace(vjp=lambda *_: None, jvp=lambda *_: None, **more)

    assert open_backend(both()).default_modes == ("native",)
    engine = open_backend(both(default_modes=("forward", "native")))
    assert (engine.mode, engine.default_modes) == ("forward", ("forward", "native"))
    for wrong in ("native", (), ("lowered",)):
        with pytest.raises(InputError, match="must be a tuple of some of its modes"):
            open_backend(both(default_modes=wrong))
