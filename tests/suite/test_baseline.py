import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck.result import Result
from gradcheck.suite import BackendInfo, Config, Record
from gradcheck.suite.baseline import Baseline
from gradcheck.suite.config import read_expectation
from gradcheck.suite.config_writer import refresh
from gradcheck.suite.expectations import Expectations
from gradcheck.suite.patterns import IdIndex

IDS = [
    f"{op}/{name}/{dtype}{pose}"
    for op in ("Conv", "Gemm")
    for name in ("a", "b")
    for dtype in ("float32", "float64")
    for pose in ("", "/symbolic")
]
INDEX = IdIndex(IDS)
PASS, WRONG, CRASH = Result("pass"), Result("fail", "wrong-value", "x is off\nmore"), Result("error", "crash")
UNSUPPORTED = Result("unsupported", message='no "kernel"\x1b')
HEAD = 'backend = "b"\n'


def results_with(faults):
    return dict.fromkeys(IDS, PASS) | {
        name: r for pattern, r in faults.items() for name in INDEX.find(pattern)
    }


def refreshed(text, results, retries=None, **changes):
    records = [Record(name, *name.split("/")[:3:2], result) for name, result in results.items()]
    return refresh(
        text, changes, {"native": Baseline(records, retries or {})}, lambda p: bool(INDEX.find(p))
    ).text


def entries(text):
    return tomllib.loads(text).get("expect", [])


def refreshed_modes(text, **results_by_mode):
    baselines = {
        mode: Baseline([Record(name, *name.split("/")[:3:2], result) for name, result in results.items()], {})
        for mode, results in results_by_mode.items()
    }
    return refresh(text, {}, baselines, lambda pattern: bool(INDEX.find(pattern))).text


def unexpected(text, results, mode="native"):
    config = Config(unsupported="fail", expect=tuple(read_expectation(table, 0) for table in entries(text)))
    book = Expectations(config, BackendInfo("b", "1", mode), INDEX)
    return {name for name, result in results.items() if not book.rule(name, 1, result).expected}


def test_failures_are_merged_into_few_patterns():
    text = refreshed(
        HEAD, results_with({"Conv/*/symbolic": CRASH, "Gemm/b/*": WRONG, "*/float64*": UNSUPPORTED})
    )
    assert [(entry["cases"], entry["status"]) for entry in entries(text)] == [
        ("*/float64*", "unsupported"),
        ("Conv/*/float32/symbolic", "error"),
        ("Gemm/b/float32*", "fail"),
    ]


_RESULTS = st.lists(st.sampled_from([PASS, PASS, WRONG, CRASH, UNSUPPORTED]), min_size=16, max_size=16).map(
    lambda results: dict(zip(IDS, results, strict=True))
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(_RESULTS, _RESULTS)
def test_a_config_accepts_today_flags_every_change_and_accepts_again_once_updated(today, later):
    text = refreshed(HEAD, today)
    assert not unexpected(text, today)
    assert refreshed(text, today) == text
    assert unexpected(text, later) == {name for name in IDS if later[name] != today[name]}
    assert not unexpected(refreshed(text, later), later)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(_RESULTS, _RESULTS, _RESULTS)
def test_a_config_of_two_modes_is_exact_for_each_as_they_drift_apart(both, native, forward):
    text = refreshed_modes(HEAD, native=both, forward=both)
    assert text == refreshed(HEAD, both)
    for results in ({"native": both, "forward": forward}, {"native": native, "forward": forward}):
        text = refreshed_modes(text, **results)
        assert refreshed_modes(text, **results) == text
        for mode, today in results.items():
            assert not unexpected(text, today, mode)
            assert unexpected(text, results_with({}), mode) == {name for name in IDS if not today[name]}


def test_an_expectation_that_modes_no_longer_share_is_split_with_its_words():
    text = HEAD + '\n# Ticket 12.\n[[expect]]\ncases = "Conv/*"\nstatus = "fail"\nwhy = "mine"\n'
    text = refreshed_modes(
        text, native=results_with({"Conv/*": WRONG}), forward=results_with({"Conv/a/*": WRONG})
    )
    assert [(entry["cases"], entry["modes"], entry["why"]) for entry in entries(text)] == [
        ("Conv/*", ["native"], "mine"),
        ("Conv/a/*", ["forward"], "mine"),
    ]


def test_a_mode_that_does_not_run_a_case_keeps_no_expectation_of_it_alive():
    forward = dict.fromkeys(INDEX.find("Gemm/*"), PASS)
    text = refreshed_modes(HEAD, native=results_with({"Conv/*": WRONG}), forward=forward)
    assert entries(refreshed_modes(text, forward=forward, native=results_with({}))) == []


def test_an_operator_that_arrives_leaves_the_list_of_absent_ones():
    text = refreshed(HEAD, results_with({"*": UNSUPPORTED}))
    assert len(entries(text)) == 1
    later = results_with({"Conv/*": UNSUPPORTED, "Gemm/b/*": UNSUPPORTED})
    text = refreshed(text, later)
    assert not unexpected(text, later)
    assert not any("Gemm" in str(entry["cases"]) for entry in entries(text) if "no case" in entry["why"])


def test_a_fault_that_comes_and_goes_is_not_strict_and_survives_a_good_day():
    text = refreshed(HEAD, results_with({"Conv/a/float32": WRONG}), {"Conv/a/float32": PASS})
    assert [entry["strict"] for entry in entries(text)] == [False]
    assert refreshed(text, results_with({})) == text


def test_our_own_why_follows_the_status_until_it_is_reworded():
    wrong, crashing = results_with({"Gemm/b/*": WRONG}), results_with({"Gemm/b/*": CRASH})
    text = refreshed(HEAD, wrong)
    assert entries(refreshed(text, crashing))[0]["why"] == entries(refreshed(HEAD, crashing))[0]["why"]
    assert entries(refreshed(refreshed(text, crashing), wrong)) == entries(text)
    reworded = text.replace('why = "', 'why = "Ticket 12: ')
    assert entries(refreshed(reworded, crashing))[0]["why"] == entries(reworded)[0]["why"]


def test_cases_that_now_have_two_causes_get_a_why_each():
    text = refreshed(HEAD, results_with({"*/float64*": UNSUPPORTED}))
    wrong = results_with({"*/float64*": WRONG})
    assert len(entries(text)) == 1
    assert entries(refreshed(text, wrong)) == entries(refreshed(HEAD, wrong))


def test_an_update_keeps_the_owners_words():
    before = '''# Our engine.
backend = "b"   # see the wiki
suite = 1

# Fixed by now.
[[expect]]
cases = "Conv/a/*"
status = "fail"
why = """The docs write
[[expect]]
at the start of a line."""

# ---- Dense layers ----

# Ticket 12.
[[expect]]
cases = [
    "Gemm/a/*",  # the hard one
    "Gemm/b/*",
    "Gemm/deleted/*",
]
status = "fail"  # for now
why = "transposé"

[[expect]]
why = 'mine'
cases = "Conv/b/*"
status = "fail"
reason = "nan"
'''
    after = """# Our engine.
backend = "b"   # see the wiki
suite = 2

# ---- Dense layers ----

# Ticket 12.
[[expect]]
cases = [
    "Gemm/a/*",  # the hard one
    "Gemm/b/float64*",
]
status = "fail"  # for now
why = "transposé"

[[expect]]
why = 'mine'
cases = "Conv/b/*"
status = "error"
reason = "crash"
"""
    results = results_with({"Gemm/a/*": WRONG, "Gemm/b/float64*": WRONG, "Conv/b/*": CRASH})
    assert refreshed(before, results, suite=2) == after
