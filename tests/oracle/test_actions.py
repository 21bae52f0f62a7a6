"""What the kernels say that their operators do."""

from typing import get_args

import pytest

from gradcheck.oracle import forward, operators_that
from gradcheck.oracle.registry import KERNELS, Action


@pytest.mark.parametrize("action", get_args(Action))
def test_each_action_has_operators_of_its_own(action):
    others = operators_that(*set(get_args(Action)) - {action})
    assert operators_that(action) and operators_that(action).isdisjoint(others)


def test_an_operator_keeps_its_action_when_its_forward_is_replaced(monkeypatch):
    monkeypatch.setitem(KERNELS, ("", "Identity"), KERNELS["", "Identity"])
    forward("Identity")(lambda x: x)
    assert "Identity" in operators_that("reshape")
