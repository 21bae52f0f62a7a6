"""A slice of the random programs, and that their truth and their properties have teeth."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from gradcheck import Result

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import_module("programs.properties")
    return import_module("programs")


@pytest.mark.parametrize(("form", "seeds"), [("onnx", 200), ("numpy", 200), ("torch", 150), ("jax", 100)])
def test_no_verdict_on_a_random_program_is_wrong(form, seeds):
    pytest.importorskip(form)
    command = [sys.executable, SCRIPTS / "random_programs.py", "--count", str(seeds), "--form", form]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"| {form} | " in done.stdout


def test_functions_that_round_out_of_sight_are_not_accused():
    seeds = "2197", "2391", "6219", "7831", "8034", "8865", "9382", "9432"
    done = subprocess.run(
        [sys.executable, SCRIPTS / "random_programs.py", "--only", *seeds], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("    right, ") == len(seeds), done.stdout + done.stderr


def truth_of(programs, x, build, cotangent):
    program = programs.program.Program()
    program.outputs = [build(program.add, program.input(x, x.dtype))]
    return programs.truth.true_gradients(program, [cotangent])["x0"]


def test_the_truth_keeps_digits_that_float64_loses(programs):
    x = np.array([[1e8, 3e10]])
    truth = truth_of(
        programs,
        x,
        lambda add, x: add("sub", add("sqrt", add("add", add("mul", x, x), 1)), x),
        np.ones((1, 2)),
    )
    np.testing.assert_allclose(truth.value, -0.5 / x**2, rtol=1e-14)
    np.testing.assert_allclose(truth.terms, 2)


def test_the_truth_of_a_solve_is_its_closed_form(programs):
    a, b, g = np.split(np.random.default_rng(0).normal(size=(3, 5)), [3, 4], axis=1)
    truth = truth_of(programs, a, lambda add, a: add("solve", a, b), g)
    np.testing.assert_allclose(truth.value, -np.linalg.solve(a.T, g) @ np.linalg.solve(a, b).T, rtol=1e-12)


def test_the_truth_of_a_fixed_point_is_the_implicit_slope(programs):
    y = np.linspace(-7, 7, 15)[None]
    truth = truth_of(
        programs, y - np.sin(y) / 4, lambda add, a: add("fixed_point", a, tolerance=1), np.ones_like(y)
    )
    np.testing.assert_allclose(truth.value, 1 / (1 - np.cos(y) / 4), rtol=1e-14)


def test_only_tied_elements_are_at_a_kink(programs):
    truth = truth_of(programs, np.array([[2.0, 1.0, 2.0]]), lambda add, x: add("max", x), np.ones((1, 1)))
    assert truth.at_kink.tolist() == [[True, False, True]]


@pytest.mark.parametrize(
    ("factors", "is_right"), [([1, 1, 1], True), ([2, 1, 0], True), ([3, 1, 1], False), ([1, 1.01, 1], False)]
)
def test_a_subgradient_is_right_and_no_other_gradient_is(programs, factors, is_right):
    program = programs.program.Program()
    x = program.input(np.array([[2.0, 1.0, 2.0]]), np.dtype(float))
    program.outputs = [program.add("add", program.add("max", x), program.add("mul", x, [0.0, 1.0, 0.0]))]
    form = programs.forms.as_numpy(program, programs.forms.Fault(x, np.array([factors], float)))
    assert (programs.rightness.Answer(program, form, np.random.default_rng(0)).flaw() is None) == is_right


def wrong_questions(programs, judge):
    trials = (trial for trial in map(programs.properties.drawn, range(150)) if trial.form == "numpy")
    verdicts = [verdict for trial in trials for verdict in programs.properties.tried(trial, judge).verdicts]
    return {verdict.question for verdict in verdicts if verdict.is_wrong}


def test_a_judge_that_passes_everything_is_caught(programs):
    assert wrong_questions(programs, lambda *_, **__: Result("pass", judged=1)) == {"twin"}


def test_a_judge_that_fails_everything_is_caught(programs):
    assert wrong_questions(programs, lambda *_, **__: Result("fail", "wrong-value")) == {"right"}


def test_a_judge_that_accuses_only_models_is_caught(programs):
    def judge(subject, *_, **__):
        return Result("pass") if callable(subject) else Result("fail", "wrong-value")

    assert wrong_questions(programs, judge) == {"twin", "as a model"}
