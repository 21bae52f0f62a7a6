"""A prepared model runs more than once, and must keep nothing from one run to the next."""

from dataclasses import replace

import numpy as np
import pytest

from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases
from gradcheck.oracle import Evaluator
from gradcheck.protos import required_inputs
from gradcheck.suite import CaseCheck, Config
from gradcheck.suite.expectations import Expectations
from gradcheck.suite.patterns import IdIndex
from gradcheck.suite.records import BackendInfo


class Sound:
    def __init__(self, model=None):
        self.model, self.runs = model, []

    def prepare(self, model):
        return type(self)(model)

    def run(self, values):
        feeds = dict(zip(required_inputs(self.model), values, strict=True))
        self.runs.append(list(Evaluator(self.model, rounded=True).run(feeds).values()))
        return self.answer()

    def answer(self):
        return self.runs[-1]


class RepeatsItself(Sound):
    def answer(self):
        return self.runs[0]


class NeverClearsAGradient(Sound):
    def answer(self):
        alike = [run[-1] for run in self.runs if run[-1].shape == self.runs[-1][-1].shape]
        return [*self.runs[-1][:-1], sum(alike)]


class KeepsItsFirstSizes(Sound):
    def answer(self):
        return [np.resize(now, first.shape) for now, first in zip(self.runs[-1], self.runs[0], strict=True)]


class WearsOut(Sound):
    def answer(self):
        return [*self.runs[-1][:-1], self.runs[-1][-1] * (1 + (len(self.runs) > 2))]


class AlwaysWrong(Sound):
    def answer(self):
        return [*self.runs[-1][:-1], -self.runs[-1][-1]]


class TakesOnlyOneSize(Sound):
    def answer(self):
        assert self.runs[-1][0].shape == (5, 3)
        return self.runs[-1]


def verdict(backend, pose="static", name="Gemm/transB"):
    case = next(case for case in bundled_cases() if f"{case.op}/{case.name}" == name)
    with open_backend(backend) as engine:
        return CaseCheck(case, "float32", 0).examine(pose, engine)


@pytest.mark.parametrize(
    ("backend", "pose", "differs_in"),
    [
        (RepeatsItself, "static", "values"),
        (RepeatsItself, "weights", "values"),
        (NeverClearsAGradient, "static", "values"),
        (WearsOut, "static", "values"),
        (KeepsItsFirstSizes, "symbolic", "sizes"),
    ],
)
def test_an_engine_that_is_wrong_only_on_a_later_run_fails(backend, pose, differs_in):
    result = verdict(backend, pose)
    assert (result.status, result.second_run) == ("fail", differs_in)
    assert f"had run before, with other {differs_in}" in result.message


@pytest.mark.parametrize("pose", ["static", "symbolic", "weights", "only-w"])
def test_a_sound_engine_passes_without_a_note(pose):
    result = verdict(Sound, pose)
    assert (result.status, result.message) == ("pass", "")


def test_a_fault_of_every_run_is_not_put_down_to_the_second():
    result = verdict(AlwaysWrong)
    assert (result.status, result.second_run) == ("fail", None)


def test_a_second_run_that_could_not_be_made_is_noted():
    result = verdict(TakesOnlyOneSize, "symbolic")
    assert result and "a second run was not tried" in result.message


def test_a_config_pinned_to_the_first_edition_stays_green():
    result, name = verdict(RepeatsItself), "Gemm/transB/float32"

    def is_expected(edition, result):
        rules = Expectations(Config(suite=edition), BackendInfo("mine", "1", "lowered"), IdIndex([name]))
        return rules.rule(name, 1, result).expected

    assert is_expected(1, result) and not is_expected(2, result)
    assert not is_expected(1, replace(result, second_run=None))
