"""Failures are grouped by what they need, and `gradcheck reduce` shrinks one to that."""

import json
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from gradcheck.catalog import read_cases
from gradcheck.suite import Config, Suite

ENGINES = Path(__file__).with_name("planted_engines.py")
FIVE_OPERATORS = [
    f"--op={op}" for op in ("AveragePool", "Concat", "Conv", "Exp", "Gemm", "Pad", "Sin", "Softmax", "Tanh")
]


@pytest.fixture(autouse=True)
def _engines(project):
    (project / "planted.py").write_text(ENGINES.read_text())


@pytest.fixture
def causes(cli):
    def run(engine, *arguments):
        flags = "--dtype", "float32", "--jobs", "1", "--reduce-seconds", "inf", "--json", "run.json"
        ran = cli("run", "--backend", f"planted:{engine}", *flags, *arguments)
        return ran, json.loads(Path("run.json").read_text())

    return run


def test_five_planted_faults_get_five_causes_that_name_their_triggers(causes):
    flags = (
        "--pose",
        "static",
        "--exclude",
        "*/sized-*-1025/*",
        "--exclude",
        "*/derived-*",
        "--exclude",
        "*-65537/*",
        "--exclude",
        "*/sized-*large/*",
        "--markdown",
        "run.md",
        "--html",
        "run.html",
    )
    ran, report = causes("Five", *FIVE_OPERATORS, *flags)
    found = {cause["title"].partition(":")[0]: cause["kind"] for cause in report["causes"]}
    assert found == {
        "AveragePool and Conv with strides above 1": "wrong-gradient",
        "Exp, Sin and Tanh with more than 64 elements": "wrong-gradient",
        "Gemm with transB = 1": "wrong-gradient",
        "Pad with mode = reflect": "crash",
        "Concat and Softmax with negative axis": "exception",
    }
    failed = [result["id"] for result in report["results"] if result["status"] in ("fail", "error")]
    assert sorted(name for cause in report["causes"] for name in cause["ids"]) == sorted(failed)
    assert len(failed) > 60 > len(ran.out.splitlines())
    assert all(cause["example"] in cause["ids"] for cause in report["causes"])
    for text in (ran.out, Path("run.md").read_text(), Path("run.html").read_text()):
        assert text.index("with strides above 1") < text.index("is out of range")
    assert "Why this case: " in ran.out


def test_verbose_lists_every_failure_and_no_time_still_gives_causes(cli):
    flags = "run", "--backend", "planted:Five", "--op", "Gemm", "--quick", "--reduce-seconds", "0"
    short, long = cli(*flags).out, cli(*flags, "--verbose").out
    assert "not reduced" in short
    assert short.count(": fail (wrong-value)") == 1 < long.count(": fail (wrong-value)")


def test_an_engine_that_is_wrong_only_past_a_size_fails_but_not_under_quick(causes):
    ran, report = causes("LongAxis", "--op", "Relu")
    assert ran.status == 1
    assert [cause["title"].partition(":")[0] for cause in report["causes"]] == [
        "Relu with an axis longer than 20"
    ]
    assert causes("LongAxis", "--op", "Relu", "--quick")[0].status == 0


def test_an_engine_that_is_wrong_only_with_stored_weights_fails(causes):
    _, report = causes("StoredWeights", "--include", "Conv/bias/*", "--include", "Conv/depthwise/*")
    (cause,) = report["causes"]
    assert cause["title"].startswith("Conv with stored weights")
    assert cause["ids"] == ["Conv/bias/float32/weights", "Conv/depthwise/float32/weights"]


def test_a_run_says_when_only_fed_weights_fail(causes):
    ran, report = causes("FedWeights", "--include", "Conv/bias/*", "--include", "Gemm/transB/*")
    assert report["causes"][0]["title"].startswith("Gemm with fed weights")
    assert "only where weights are fed" in ran.out and "--pose weights" in ran.out


def test_init_writes_one_expectation_for_each_cause_and_is_then_green(cli):
    flags = "--backend", "planted:Five", "--op", "Gemm", "--op", "Softmax", "--op", "Concat", "--quick"
    assert cli("init", "five.gradcheck.toml", *flags, "--reduce-seconds", "inf").status == 0
    expect = tomllib.loads(Path("five.gradcheck.toml").read_text())["expect"]
    whys = sorted(entry["why"] for entry in expect if entry["status"] in ("fail", "error"))
    assert len(whys) == 2 and "negative axis" in whys[0] and "Gemm with transB = 1" in whys[1]
    assert cli("run", "five.gradcheck.toml").status == 0


@pytest.mark.parametrize(("versions", "status"), [("<3", 0), ("<2", 1), ("two", 2)])
def test_an_expectation_holds_for_its_versions_only(cli, versions, status):
    Path("a.gradcheck.toml").write_text(
        'backend = "planted:Five"\ninclude = ["Gemm/transB/float32", "Exp/matrix/float32"]\n'
        f'[[expect]]\ncases = "Gemm/transB/*"\nstatus = "fail"\nversions = "{versions}"'
    )
    assert cli("run", "a.gradcheck.toml", "--reduce-seconds", "0").status == status


def test_reduce_leaves_the_trigger_and_writes_a_case_and_a_script_that_fail(cli):
    reduced = cli("reduce", "Conv/all-attributes/float64/weights", "--backend", "planted:Five", "-o", "out")
    assert reduced.status == 0
    assert "Trigger: Conv with strides above 1\n" in reduced.out
    (case,) = read_cases("out")
    assert case.dtypes == ("float32",) and case.poses() == ("static",)
    assert "strides" in case.model and not any(
        attribute in case.model for attribute in ("group", "pads", "dilations")
    )
    assert all(set(tensor.shape) == {1} for tensor in case.inputs.values())
    rerun = reduced.out.partition("Run it with: gradcheck")[2].splitlines()[0]
    assert cli(*shlex.split(rerun)).status == 1
    (script,) = Path("out").glob("*.py")
    assert b"AssertionError" in subprocess.run([sys.executable, script], capture_output=True).stderr


@pytest.mark.parametrize(
    ("backend", "name", "trigger"),
    [
        ("torch", "Det/singular", "Det with a singular matrix"),
        ("onnxsim", "Softmax/default-axis-opset7", "Softmax with axis = 1, rank 3 or more and opset 7"),
    ],
)
def test_reduce_does_not_blame_a_size_for_what_the_values_or_the_opset_do(cli, backend, name, trigger):
    pytest.importorskip(backend)
    assert f"Trigger: {trigger}\n" in cli("reduce", f"{name}/float32", "--backend", backend, "-o", "out").out


@pytest.mark.parametrize(
    ("backend", "mode", "name", "trigger", "reason"),
    [
        ("onnx2torch", "native", "CumSum/square-axis0", "CumSum with reverse left out", "forward"),
        ("mlx", "forward", "ReduceL2/empty-axis", "ReduceL2 with an empty tensor", "nan"),
        ("tvm", "native", "ReduceSumSquare/no-axes", "ReduceSumSquare with noop_with_empty_axes", "forward"),
        ("openvino", "lowered", "Resize/aspect-negative-axes", "Resize with keep_aspect_ratio", "forward"),
    ],
)
def test_reduce_keeps_to_the_fault_that_it_was_given(cli, backend, mode, name, trigger, reason):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    out = cli("reduce", f"{name}/float32", "--backend", backend, "--mode", mode, "-o", "out").out
    assert f"Trigger: {trigger}" in out and f"  fail ({reason}):" in out
    assert "in the gradient graph" not in out


def reduced(cli, name, backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    assert cli("reduce", f"{name}/float32", "--backend", backend, "-o", "out").status == 0
    (case,) = read_cases("out")
    return case


def test_reduce_stays_out_of_an_opset_in_which_the_engine_may_be_right(cli):
    assert reduced(cli, "MaxPool/ceil-mode-dropped-window", "openvino").opset == 22


def test_reduce_leaves_scalars_that_the_operator_asks_for(cli):
    assert {tensor.shape for tensor in reduced(cli, "Range/steps", "onnx2torch").inputs.values()} == {()}


def test_reduce_does_not_trade_a_plain_error_for_a_slight_one(cli):
    reduced(cli, "LRN/window-size4", "onnx2torch")
    cli("run", "--backend", "onnx2torch", "--cases", "out", "--reduce-seconds", "0", "--json", "run.json")
    found = json.loads(Path("run.json").read_text())["results"][0]["mismatch"]
    assert abs(found["actual"] - found["expected"]) > 10 * found["allowed"]


def test_reduce_finds_a_node_inside_a_subgraph(cli):
    Path("cases/If.toml").write_text(
        '[[case]]\nname = "c"\ninputs = { x = [3, 4], w = [2, 4], flag = { values = true } }\ngraph = """\n'
        "y = If(flag) <then_branch = a () => (t) { u = Cos(x) "
        "v = Gemm<transB = 1, alpha = 2.0>(u, w)  t = Neg(v) },"
        ' else_branch = b () => (e) { k = Transpose(w)  e = MatMul(x, k) }>"""'
    )
    reduced = cli("reduce", "If/c/float32/symbolic", "--backend", "planted:Five", "--cases", "cases")
    assert "Trigger: Gemm with transB = 1\n" in reduced.out


def test_reduce_finds_a_node_of_our_gradient_graph(cli):
    reduced = cli("reduce", "Sin/c/float32", "--backend", "planted:Runtime", "--cases", "cases")
    assert "Trigger: Cos, in gradcheck's gradient graphs\n" in reduced.out


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("Exp/c/float32", 1, "nothing to reduce"),
        ("Exp/*", 2, "Name one, such as"),
        ("Exq/c/float32", 2, "matches no case"),
    ],
)
def test_reduce_says_why_it_cannot(cli, name, status, words):
    reduced = cli("reduce", name, "--backend", "toy:Right", "--cases", "cases")
    assert reduced.status == status and words in reduced.out + reduced.err
    assert not Path("reduced").exists()


def test_fuzzing_steps_over_what_a_config_expects(cli):
    config = 'backend = "planted:Five"\ndtypes = ["float32"]\ninclude = ["Gemm/*"]\n'
    Path("a.gradcheck.toml").write_text(config)
    assert cli("fuzz", "a.gradcheck.toml", "--examples", "30").status == 1
    Path("a.gradcheck.toml").write_text(
        f'{config}[[expect]]\ncases = "Gemm/transB/*"\nstatus = "fail"\nwhy = "ours"'
    )
    fuzzed = cli("fuzz", "a.gradcheck.toml", "--examples", "30")
    assert fuzzed.status == 0 and "30 examples" in fuzzed.out and "of Gemm: ours" in fuzzed.out


def test_keep_going_reports_each_new_cause_once(cli):
    flags = "--op", "Gemm", "--op", "Softmax", "--dtype", "float32", "--examples", "60", "--keep-going"
    fuzzed = cli("fuzz", "--backend", "planted:Five", *flags)
    assert fuzzed.status == 1 and "60 examples" in fuzzed.out and "2 new causes" in fuzzed.out
    assert sorted(path.name for path in Path().glob("*.fuzz*.toml")) == [
        "Gemm.fuzz.toml",
        "Softmax.fuzz.toml",
    ]


def test_a_smaller_case_whose_axis_is_gone_is_passed_over():
    """OpenVINO's fault needs repeated indices, which are looked for along the axis of each smaller case."""
    pytest.importorskip("openvino")
    with Suite(Config(backend="openvino", include=("ScatterElements/zeros/float32",))) as suite:
        run = suite.reduced(suite.run())
    assert all(record.trigger.operators == ("ScatterElements",) for record in run.unexpected)


def test_a_wrong_gradient_is_not_reduced_to_a_wrong_output_of_its_neighbour(cli):
    """MLX's float16 mean stalls too, at other sizes than the gradient of its `take`."""
    pytest.importorskip("mlx")
    out = cli("reduce", "Gather/sized-mean-of-many-rows/float16", "--backend", "mlx", "-o", "out").out
    assert "  fail (wrong-value): gradient of" in out
