"""An engine's gradient is a linear map without state, however it is asked for."""

from dataclasses import replace

import numpy as np
import pytest

from gradcheck import gradcheck
from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases
from gradcheck.suite import CaseCheck, Config
from gradcheck.suite.expectations import Expectations
from gradcheck.suite.patterns import IdIndex
from gradcheck.suite.records import BackendInfo

COSINE = "g (float[6] x) => (float[6] y) { y = Cos(x) }"
CHANGES = {
    "huge": lambda g: np.clip(g, -100, 100),
    "tiny": lambda g: np.where(np.abs(g) < 1e-4, 0 * g, g),
    "partly-zero": lambda g: np.where(g == 0, np.ones_like(g), g),
    "one-sign": lambda g: g if (g < 0).any() else 3 * g,
}


class Cosine:
    def __init__(self, change=np.copy):
        self.change = change

    def vjp(self, model, inputs, cotangents, wrt):
        ((name, g),), x = cotangents.items(), inputs[wrt[0]]
        return {name: np.cos(x)}, {wrt[0]: -self.change(g) * np.sin(x)}


def in_the_suite(backend):
    case = next(case for case in bundled_cases() if case.op == "Cos")
    with open_backend(backend) as engine:
        return CaseCheck(case, "float32", 0).examine("static", engine)


def as_a_model(backend):
    return gradcheck(COSINE, backend=backend, raise_exception=False)


def as_a_function(backend):
    x = np.linspace(-2, 3, 7, dtype=np.float32)
    return gradcheck(np.cos, (x,), vjp=lambda g, x: -backend.change(g) * np.sin(x), raise_exception=False)


@pytest.mark.parametrize("ask", [in_the_suite, as_a_model, as_a_function])
@pytest.mark.parametrize("condition", CHANGES)
def test_every_subject_gets_the_same_cotangents(ask, condition):
    result = ask(Cosine(CHANGES[condition]))
    assert (result.status, result.condition) == ("fail", condition)


@pytest.mark.parametrize("ask", [in_the_suite, as_a_model, as_a_function])
def test_a_linear_map_passes(ask):
    assert ask(Cosine()).status == "pass"


def test_a_config_pinned_to_the_second_edition_stays_green():
    result, name = in_the_suite(Cosine(CHANGES["huge"])), "Cos/any/float32"

    def is_expected(edition, result):
        rules = Expectations(Config(suite=edition), BackendInfo("mine", "1", "native"), IdIndex([name]))
        return rules.rule(name, 1, result).expected

    assert is_expected(2, result) and not is_expected(3, result)
    assert not is_expected(2, replace(result, condition=None))
