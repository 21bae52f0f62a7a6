"""A config that is pinned to an edition fails on nothing that came later."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from gradcheck.catalog import EDITION, case_id
from gradcheck.suite import Config, Expectation, Selection, Suite
from gradcheck.suite.selection import all_bundled_cases

FIRST_IDS = Path(__file__).parents[1] / "released" / "0.1.0" / "ids.txt"


def test_exactly_the_ids_of_the_first_release_have_edition_1():
    released = set()
    for line in FIRST_IDS.read_text().splitlines():
        parts = product(*(field.split() for field in line.split("|")))
        released |= {f"{op}/{name}/{dtype}/{pose}".removesuffix("/static") for op, dtype, pose, name in parts}
    first = {
        case_id(case, dtype, pose)
        for case in all_bundled_cases()
        for dtype, pose in product(case.dtypes, case.poses())
        if case.edition(pose) == 1
    }
    assert first - released == set(), f"a new case needs `added = {EDITION}`"
    assert released - first == set(), "a released id keeps its name and its edition"


@pytest.mark.parametrize(
    "settings",
    [
        {"unsupported": "fail", "expect": (Expectation(("Conv/*/float64",), "unsupported"),)},
        {"dtypes": ("float32",), "expect": (Expectation(("Conv/*/weights",), "fail"),)},
    ],
    ids=["a new pose does not pass", "a new pose passes against a strict pattern"],
)
def test_a_new_pose_of_an_old_case_fails_only_the_unpinned(settings):
    old = next(e for e in all_bundled_cases() if e.op == "Conv" and e.poses() == ("static", "weights"))
    config = Config(include=(f"Conv/{old.name}/*",), **settings)
    with Suite(replace(config, suite=1)) as pinned, Suite(config) as unpinned:
        assert pinned.run().ok
        assert [r.id.rpartition("/")[2] for r in unpinned.run().records if not r.expected] == ["weights"]


def test_quick_keeps_the_id_that_it_chose_before_a_new_pose_came(tmp_path):
    case = 'name = "c"\ngraph = "y = Mul(x, w)"\ninputs = { x = [2], w = [2] }\nposes = ["only"]'
    (tmp_path / "Mul.toml").write_text(f'weights = {{ inputs = "w", added = 2 }}\n[[case]]\n{case}')
    tasks, _ = Selection(Config(cases=tmp_path, quick=True, exclude=("*/float32",))).plan("lowered")
    assert [task.ids for task in tasks] == [["Mul/c/float32/only-x"]]
