"""Files as onnxruntime's optimiser, its quantisers and skl2onnx write them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import CutGradientWarning, differentiate, gradcheck, jacobian

pytestmark = pytest.mark.skipif(not hasattr(onnxruntime, "get_ep_devices"), reason="an older onnxruntime")


def outputs(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.optimised.onnx"
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


@pytest.mark.parametrize(
    ("network", "fused"),
    [
        ("image_model", {"FusedConv", "FusedGemm"}),
        ("language_model", {"SimplifiedLayerNormalization", "QuickGelu", "FusedMatMul"}),
    ],
)
def test_an_optimised_file_passes_and_has_the_plain_files_gradients(network, fused, exported, request):
    module, x = request.getfixturevalue(network)
    plain = exported(module, x)
    fast = optimised(plain)
    assert fused <= {node.op_type for node in onnx.load(fast).graph.node}
    assert gradcheck(fast, weights=True)
    feeds = {"x": x.numpy(), "y_grad": np.cos(module(x).detach().numpy())}
    ours, theirs = (outputs(differentiate(path, weights=True), feeds) for path in (fast, plain))
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 8
    for name in shared:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-3, 1e-5 * np.abs(theirs[name]).max())


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "per-channel", "dynamic", "dynamic, optimised"])
def test_a_quantised_networks_estimate_points_where_the_float_gradient_does(kind, image_model, exported):
    from onnxruntime import quantization

    plain, x = exported(*image_model), image_model[1].numpy()
    path = f"{plain}.quantised.onnx"

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    unsigned = quantization.QuantType.QUInt8
    if kind.startswith("dynamic"):
        quantization.quantize_dynamic(plain, path, weight_type=unsigned)
    else:
        form = quantization.QuantFormat["QOperator" if kind == "QOperator" else "QDQ"]
        quantization.quantize_static(
            plain, path, Reader(), form, per_channel=kind == "per-channel", activation_type=unsigned
        )
    path = optimised(path) if "optimised" in kind else path
    with pytest.warns(CutGradientWarning, match="QuantizeLinear"):
        differentiate(path)
    feeds = {"x": x, "y_grad": np.random.default_rng(0).standard_normal((8, 5), np.float32)}
    exact, estimate = (
        outputs(differentiate(variant, straight_through=True), feeds)["x_grad"] for variant in (plain, path)
    )
    assert np.vdot(exact, estimate) > 0.9 * np.linalg.norm(exact) * np.linalg.norm(estimate)
    assert np.linalg.norm(estimate) == pytest.approx(np.linalg.norm(exact), rel=0.1)


def estimators():
    from sklearn import ensemble, impute, linear_model, neural_network, pipeline, preprocessing, svm, tree

    scaled = impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer()
    return {
        "logistic": linear_model.LogisticRegression(),
        "ridge": linear_model.Ridge(),
        "SVR": svm.SVR(),
        "SVC": svm.SVC(),
        "SVC probabilities": svm.SVC(probability=True, random_state=0),
        "linear SVC": svm.LinearSVC(),
        "MLP": neural_network.MLPClassifier((8,), max_iter=30, random_state=0),
        "pipeline": pipeline.make_pipeline(*scaled, linear_model.LogisticRegression()),
        "tree": tree.DecisionTreeRegressor(max_depth=3),
        "forest": ensemble.RandomForestClassifier(3, max_depth=3, random_state=0),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "name",
    [
        "logistic",
        "ridge",
        "SVR",
        "SVC",
        "SVC probabilities",
        "linear SVC",
        "MLP",
        "pipeline",
        "tree",
        "forest",
    ],
)
def test_skl2onnxs_default_exports_pass_and_keep_their_outputs(name, classes):
    skl2onnx = pytest.importorskip("skl2onnx")
    x = np.random.default_rng(0).standard_normal((90, 4), np.float32)
    model = skl2onnx.to_onnx(estimators()[name].fit(x, x[:, :classes].argmax(1)), x[:1])
    result = gradcheck(model)
    assert ("cut at the TreeEnsemble" in result.message) == (name in ("tree", "forest"))
    before, after = outputs(model, {"X": x[:9]}), outputs(jacobian(model), {"X": x[:9]})
    assert len(after) == len(before) + 1
    for key, old in before.items():
        old, new = (
            [list(row.values()) for row in output] if isinstance(output, list) else output
            for output in (old, after[key])
        )
        np.testing.assert_allclose(new, old, 1e-4, 1e-5)


def test_a_zipmap_stands_for_its_scores():
    skl2onnx = pytest.importorskip("skl2onnx")
    x = np.random.default_rng(0).standard_normal((60, 4), np.float32)
    fitted = estimators()["logistic"].fit(x, np.array(list("abc"))[x[:, :3].argmax(1)])
    g = np.float32([[0, 1, 0]])
    found = outputs(
        differentiate(skl2onnx.to_onnx(fitted, x[:1])), {"X": x[:1], "output_probability_grad": g}
    )
    p = fitted.predict_proba(x[:1])[0]
    assert found["output_label"].tolist() == fitted.predict(x[:1]).tolist()
    np.testing.assert_allclose(found["X_grad"][0], p[1] * (fitted.coef_[1] - p @ fitted.coef_), 1e-3)
