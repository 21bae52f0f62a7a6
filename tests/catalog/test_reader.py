import re
from pathlib import Path

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck.catalog import installed_opset, instantiate, read_cases
from gradcheck.catalog.reader import read_case_file
from gradcheck.errors import InputError

TANH = 'graph = "y = Tanh(x)"\n'
X = "inputs = { x = [2] }\n"
DOCS = Path(__file__).parents[2] / "docs" / "cases.md"


def test_every_example_in_the_docs_builds_in_every_pose(tmp_path):
    examples = re.findall(r"```toml\n(.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "Doc.toml").write_text("\n".join(examples), encoding="utf-8")
    cases = read_cases(tmp_path)
    assert {"pad-reflect-before", "softmax-axis-1-opset13", "function"} <= {case.name for case in cases}
    for case in cases:
        for dtype in case.dtypes:
            drawn = instantiate(case, dtype)
            for pose in case.poses():
                onnx.checker.check_model(drawn.posed(pose), full_check=True)


def test_listing_cases_parses_no_graph(read):
    (case,) = read('graph = "y = Gemm(x, w) ) ("\ninputs = { x = [2, 3], w = [3, 4] }')
    assert case.poses() == ("static", "symbolic", "weights", "only-x", "only-w")
    with pytest.raises(InputError, match=r"Op.toml: case 'c': the graph is not ONNX text"):
        instantiate(case, "float32")


@pytest.mark.parametrize(
    ("inputs", "poses"),
    [
        ("x = []", ("static",)),
        ("x = [2]", ("static", "symbolic")),
        ("x = [], i = { values = [1, 2] }", ("static", "weights")),
        ("x = [], w = { shape = [2], frozen = true }", ("static", "symbolic", "weights")),
    ],
)
def test_poses_that_would_repeat_the_static_one_are_left_out(read, inputs, poses):
    assert read(f"{TANH}inputs = {{ {inputs} }}")[0].poses() == poses


def test_other_engines_are_not_scored_on_inputs_beyond_the_spec(read):
    (case,) = read(
        'graph = "y = Clip(x, low)"\ninputs = { x = [3], low = { shape = [], tags = "beyond-spec" } }'
    )
    assert case.scored() == ("x", "low")
    assert case.scored(native=True) == ("x",)
    assert case.poses(native=True) == ("static", "symbolic", "weights")
    assert read(f'{TANH}{X}tags = ["beyond-spec"]')[0].poses(native=True) == ()


@pytest.mark.parametrize(
    ("body", "opset", "dtypes"),
    [
        (f'graph = "y = Celu(x)"\n{X}', 18, {"float32"}),
        (f'graph = "y = Gelu(x)"\n{X}', 20, {"float16", "bfloat16", "float32", "float64"}),
        (f"{TANH}{X}opset = 7", 7, {"float16", "float32", "float64"}),
        (f"{TANH}inputs.x.values = [1e30]", 18, {"bfloat16", "float32", "float64"}),
        (f"{TANH}inputs.x.values = [1e-200, inf]", 18, {"float64"}),
        (f'{TANH}{X}dtypes = ["FP32", "double"]', 18, {"float32", "float64"}),
    ],
)
def test_opset_and_dtypes_follow_from_the_schemas_and_the_numbers(read, body, opset, dtypes):
    (case,) = read(body)
    assert (case.opset, set(case.dtypes)) == (opset, dtypes)


def test_adding_a_variant_renames_no_other(read):
    body = 'graph = "y = Softmax<axis = $axis>(x)"\ninputs.x = [2, 3]\neach.axis = '
    before, after = ({case.name: case for case in read(body + axes)} for axes in ("[1]", "[-2, 1]"))
    assert list(after) == ["c-axis-2", "c-axis1"]
    assert after["c-axis1"] == before["c-axis1"]


def test_a_bundled_case_of_an_operator_newer_than_onnx_needs_a_newer_opset(tmp_path):
    (tmp_path / "Future.toml").write_text(f'[[case]]\nname = "c"\ngraph = "y = Future(x)"\n{X}')
    assert read_case_file(tmp_path / "Future.toml", trusted=True)[0].opset > installed_opset()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(tmp_path, encoding):
    text = f'[[case]]\nname = "c"\nwhy = "größer als π"\ngraph = """\nt = Tanh(x)\ny = Exp(t)\n"""\n{X}'
    path = tmp_path / "my cases" / "Op.toml"
    path.parent.mkdir()
    path.write_bytes(text.encode())
    plain = read_cases(path.parent)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_cases(path.parent) == plain
    assert plain[0].why == "größer als π"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{TANH}input = {{ x = [2] }}", "unknown key 'input'. Did you mean 'inputs'"),
        (f'graph = "y = Tahn(x)"\n{X}', "unknown operator 'Tahn'. Did you mean"),
        (X, "needs either graph"),
        (f"{TANH}inputs.x = [0.5, 1.5]", r"inputs.x: .* is not a shape. For literal values"),
        (f"{TANH}inputs.x.values = [1, 2]", "Literal floats need a decimal point"),
        (f"{TANH}inputs.x.values = [[1.0], [1.0, 2.0]]", "differ in length"),
        (f"{TANH}inputs.x = {{ values = [1.0, 2.0], shape = [3] }}", "2 values do not fill"),
        (f'{TANH}inputs.x = {{ shape = [2], domain = "postive" }}', "Did you mean 'positive'"),
        (f"{TANH}inputs.x = [100000, 100000]", "past the limit"),
        (f'{TANH}inputs.x.file = "../x.npy"', "outside the folder"),
        (f'{TANH}{X}constants.k = {{ values = [300], type = "uint8" }}', "300 is not a value of uint8"),
        (f'{TANH}{X}tags = ["kinks"]', "Did you mean 'kink'"),
        (f"{TANH}{X}each.axis = [0]", r"never uses \$axis"),
        (f'{TANH}{X}[[case]]\nname = "c"\n{TANH}{X}', "Op/c is defined twice"),
        (f'{TANH}{X}[[case]]\nname = "a/b"\n{TANH}{X}', "name must be letters"),
        (f"{TANH}{X}why = unquoted", "not valid TOML.*line 6"),
    ],
)
def test_a_mistake_is_named(read, body, message):
    with pytest.raises(InputError, match=message):
        read(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f'graph = "y = Add(x, z)"\n{X}', r"\bz\b"),
        (f'graph = "y = tanh(x)"\n{X}', "unknown operator 'tanh'. Did you mean 'Tanh'"),
        (f'{TANH}{X}outputs = ["z"]', "no value named z"),
        ('graph = "y = MatMul(x, w)"\ninputs = { x = [2, 3], w = [2, 3] }', "not valid in float32"),
        (f'graph = "y = {"If(x) <then_branch = g () => (y) { y = " * 5000}"\n{X}', "nested"),
    ],
    ids=["undefined", "lower-case", "output", "shapes", "nesting"],
)
def test_a_mistake_in_the_graph_is_named_when_it_is_built(read, body, message):
    with pytest.raises(InputError, match=message):
        instantiate(read(body)[0], "float32")


_ATOMS = [
    "0",
    "-1",
    "3",
    "2.5",
    "nan",
    "true",
    '""',
    '"x"',
    '"$T"',
    '"int8"',
    '"bool"',
    '"positive"',
    "9" * 25,
]
_TENSOR_KEYS = ["shape", "type", "domain", "range", "scale", "values", "file", "frozen", "tags", "symbolic"]
_VALUES = st.recursive(
    st.sampled_from(_ATOMS),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(st.sampled_from(_TENSOR_KEYS), inner, max_size=3).map(
            lambda table: f"{{ {', '.join(f'{k} = {v}' for k, v in table.items())} }}"
        )
    ),
    max_leaves=6,
)
_KEYS = [
    "graph",
    "inputs.x",
    "inputs.w",
    "constants.k",
    "outputs",
    "wrt",
    "opset",
    "dtypes",
    "each.T",
    "tags",
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(_KEYS), _VALUES, min_size=1, max_size=2))
def test_any_case_either_builds_or_is_refused_as_bad_input(tmp_path_factory, changes):
    keys = {"name": '"c"', "graph": '"y = Tanh(x)"', "inputs.x": "[2]", **changes}
    path = tmp_path_factory.getbasetemp() / "Fuzz.toml"
    path.write_text("[[case]]\n" + "\n".join(f"{key} = {value}" for key, value in keys.items()))
    try:
        for case in read_cases(path):
            onnx.checker.check_model(instantiate(case, case.dtypes[0]).posed("symbolic"))
    except InputError as error:
        assert "Fuzz.toml" in str(error)
