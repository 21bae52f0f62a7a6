"""A `[[sizes]]` table gives its case at other lengths."""

import pytest

from gradcheck.catalog import bundled_cases, instantiate
from gradcheck.catalog.sizes.growth import grow
from gradcheck.catalog.sizes.table import read_sizes
from gradcheck.errors import InputError

CASES = {case.name: case for case in bundled_cases("GatherElements")}
TABLE = {
    "case": "repeated-axis1",
    "axes": {"rows": 2, "width": 3},
    "tensors": {"x": ["rows", "2 * width"], "indices": {"shape": ["rows", 2], "values": ["i", "width - 1"]}},
}


def test_formulas_give_shapes_and_values():
    case = read_sizes(TABLE, CASES).at({"rows": 3})
    inputs = instantiate(case, "float32", avoid_kinks=False).inputs
    assert inputs["x"].shape == (3, 6)
    assert inputs["indices"].tolist() == [[0, 2], [1, 2], [2, 2]]


def test_a_graph_takes_lengths_and_keeps_its_other_variables():
    sizes = read_sizes(TABLE | {"graph": "y = Op<size = $width, to = $T>(x)"}, CASES)
    assert sizes.at({"width": 67}).graph == "y = Op<size = 67, to = $T>(x)"


def test_each_axis_grows_alone_and_then_all_just_past_the_large_size():
    cases = {case.name: case for case in grow(read_sizes(TABLE | {"longest": {"rows": 67}}, CASES))}
    assert list(cases) == [
        "sized-rows-67",
        "sized-width-67",
        "sized-width-131",
        "sized-width-1025",
        "sized-large",
    ]
    assert cases["sized-large"].inputs["x"].shape == (67, 490)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"case": "repeated-axes1"}, "Did you mean 'repeated-axis1'"),
        ({"longets": {}}, "Did you mean 'longest'"),
        ({"longest": {"row": 67}}, "Did you mean 'rows'"),
        ({"tensors": {"indexes": [2]}}, "Did you mean 'indices'"),
        ({"tensors": {"x": ["widht + 1"]}}, "unknown axis 'widht'. Did you mean 'width'"),
        ({"tensors": {"x": ["width +"]}}, "is not a formula"),
        ({"tensors": {"x": ["width.real"]}}, "and not 'width.real'"),
    ],
)
def test_a_mistake_in_a_table_is_named(change, message):
    with pytest.raises(InputError, match=message):
        read_sizes(TABLE | change, CASES).at({})
