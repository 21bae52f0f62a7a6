from collections import Counter

import pytest

from gradcheck.catalog.reader import bundled_operators
from gradcheck.errors import InputError
from gradcheck.suite import Config, Expectation, Selection
from gradcheck.suite.selection import BEYOND_SPEC

CASES = """
[[case]]
name = "plain"
opset = [13, 20, 999]
graph = "y = Mul(a, b)"
inputs = { a = [2], b = [2] }

[[case]]
name = "extra"
graph = "y = Mul(a, a)"
inputs = { a = [2] }
dtypes = ["float64", "float16"]
tags = ["beyond-spec"]
"""


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "Mul.toml").write_text(CASES)

    def plan(mode="lowered", **settings):
        tasks, skipped = Selection(Config(cases=tmp_path, **settings)).plan(mode)
        return [name for task in tasks for name in task.ids], Counter(item.why for item in skipped)

    return plan


def test_quick_takes_one_dtype_and_pose_of_every_case(plan):
    assert plan(quick=True)[0] == [
        "Mul/plain-opset13/float32",
        "Mul/plain-opset20/float32",
        "Mul/extra/float64",
    ]


def test_poses_are_chosen_by_kind(plan):
    ids, _ = plan(poses=("only", "static"), include=("*opset13/float32*",))
    assert ids == [f"Mul/plain-opset13/float32{pose}" for pose in ("", "/only-a", "/only-b")]


def test_quick_with_a_pose_takes_it_from_each_case_that_has_it(plan):
    assert plan(quick=True, poses=("weights",))[0] == [
        "Mul/plain-opset13/float32/weights",
        "Mul/plain-opset20/float32/weights",
    ]


def test_shards_hold_every_id_once(plan):
    shards = [plan(shard=(index, 3))[0] for index in (1, 2, 3)]
    assert all(shards)
    assert sorted(name for shard in shards for name in shard) == sorted(plan()[0])


def test_filters_combine(plan):
    ids, _ = plan(ops=("mUL",), include=("*opset13*",), exclude=("*/only-*",), dtypes=("float16",))
    assert ids == [f"Mul/plain-opset13/float16{pose}" for pose in ("", "/symbolic", "/weights")]


def test_a_pasted_id_brings_its_dtype(plan):
    assert plan(include=("Mul/extra/float16",))[0] == ["Mul/extra/float16"]


def test_what_cannot_run_is_skipped_and_counted(plan):
    ids, skipped = plan("native", quick=True, max_opset=17)
    assert ids == ["Mul/plain-opset13/float32"]
    assert sorted(skipped.values()) == [1, 2]
    assert plan("native", quick=True)[1][BEYOND_SPEC] == 1
    assert plan("lowered", max_opset=17)[0] == []


def test_an_expectation_may_concern_cases_that_this_run_leaves_out(plan):
    assert plan(quick=True, expect=(Expectation(("*/float16/symbolic",), "fail"),))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ops": ("Mull",)}, "Did you mean 'Mul'"),
        ({"include": ("Mul",)}, r"matches no case. Did you mean 'Mul/\*'"),
        ({"exclude": ("Mul/extr/*",)}, "Did you mean 'extra'"),
        ({"expect": (Expectation(("Mul/gone/*",), "fail"),)}, "pattern 'Mul/gone/.' matches no case"),
        ({"exclude": ("*",)}, "no case is selected"),
        ({"include": ("*/extra/*",), "poses": ("weights",)}, "no case is selected by .* with pose weights"),
    ],
)
def test_a_name_or_pattern_that_selects_nothing_is_an_error(plan, settings, message):
    with pytest.raises(InputError, match=message):
        plan(**settings)


def test_a_case_that_needs_a_newer_onnx_is_skipped_and_counted(plan, tmp_path):
    text = CASES.replace('name = "extra"', 'name = "extra"\nmin_onnx = "99.0"')
    (tmp_path / "Mul.toml").write_text(text.replace('name = "plain"', 'name = "plain"\nmin_onnx = "1.9"'))
    ids, skipped = plan(quick=True)
    assert ids == ["Mul/plain-opset13/float32", "Mul/plain-opset20/float32"]
    assert skipped["needs onnx 99.0 or later"] == 1


def test_naming_operators_reads_only_their_cases_and_selects_the_same_ids():
    whole = Selection(Config()).plan("lowered")[0]
    assert sorted({task.case.op for task in whole} - {"Training"}) == bundled_operators()
    wanted = [task.ids for task in whole if task.case.op in ("Gelu", "com.microsoft.Gelu")]
    for config in (
        Config(ops=("gelu", "com.microsoft.Gelu")),
        Config(include=("Gelu/*", "com.microsoft.Gelu/*")),
    ):
        selection = Selection(config)
        assert [task.ids for task in selection.plan("lowered")[0]] == wanted
        assert len({case.op for case in selection.cases}) == 2
        assert selection.knows("Conv/*") and not selection.knows("Conv/no-such-case/*")
