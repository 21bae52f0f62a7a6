import pytest

from gradcheck.result import Blame, Mismatch, Result
from gradcheck.suite import BackendInfo, Record, Run, Skipped

GRAPH = '<ir_version: 8, opset_import: ["" : 18]> g (float[2,2] x) => (float[2,2] y) { y = Sin(x) }'


@pytest.fixture
def markup():
    """Text that means something in each of the formats."""
    return "</script><b id=bold>a|b</b> ``` `c` [d](e) *f* &amp; ]]> $g$ $data \x1b[2J\x00\ud800\uffff\n# h"


@pytest.fixture
def make_run():
    """A run from `{id: status or Result}`."""

    def make(results, name="engine", version="1.0", mode="lowered", **more):
        records = []
        for case, result in results.items():
            result = Result(result) if isinstance(result, str) else result
            op, *_, dtype = case.split("/")
            fine = result.status in ("pass", "unsupported")
            shown = {} if fine else {"graph": GRAPH, "rerun": f"gradcheck run --include {case}"}
            records.append(Record(case, op, dtype, result, fine, **shown))
        return Run(BackendInfo(name, version, mode), tuple(records), **more)

    return make


@pytest.fixture
def wrong():
    values = (1, 2, float("nan"), 4), (1e-6,) * 4, (1, -2, 3, 4)
    message = "gradient of x[0, 1]\nthe backend computes a wrong Cos in the gradient graph (output 'c')"
    mismatch = Mismatch("x", (0, 1), 2, 1e-6, -2, None, (2, 2), *values)
    return Result("fail", "wrong-value", message, mismatch, tensor="x", blame=Blame("Cos", "c", True))


@pytest.fixture
def marked_up(markup):
    """A run with that text in every place that text can be."""
    mismatch = Mismatch(markup, (0,), 1, 0, 2, markup, (1,), (1,), (0,), (2,))
    result = Result("fail", "wrong-value", markup, mismatch, node=markup)
    records = (
        Record(markup, markup, markup, result, False, False, markup, markup, markup),
        Record("known", markup, markup, result, True, True, markup),
    )
    return Run(BackendInfo(markup, markup, markup), records, (Skipped(markup, markup),))
