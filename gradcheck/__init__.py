"""The conformance suite for gradients of ONNX operators.

pytest imports this package on every run in an environment that has it, so the names that need numpy
or onnx load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcheck.autodiff import differentiate as differentiate
    from gradcheck.autodiff import hessian as hessian
    from gradcheck.autodiff import jacobian as jacobian
    from gradcheck.autodiff import jvp as jvp
    from gradcheck.autodiff import lower as lower
    from gradcheck.backends.tables import OperatorTable as OperatorTable
    from gradcheck.check.api import gradcheck as gradcheck
    from gradcheck.check.partition import check_partition as check_partition
    from gradcheck.errors import CutGradientWarning as CutGradientWarning
    from gradcheck.errors import GradcheckError as GradcheckError
    from gradcheck.errors import GuessedWeightsWarning as GuessedWeightsWarning
    from gradcheck.errors import InputError as InputError
    from gradcheck.errors import UnconfirmedWarning as UnconfirmedWarning
    from gradcheck.oracle import forward as forward
    from gradcheck.result import Result as Result
    from gradcheck.rules import rule as rule
    from gradcheck.training import Trainer as Trainer
    from gradcheck.training import training_model as training_model

__version__ = "0.3.0"

_HOMES = {
    "CutGradientWarning": "errors",
    "GradcheckError": "errors",
    "GuessedWeightsWarning": "errors",
    "InputError": "errors",
    "OperatorTable": "backends.tables",
    "Result": "result",
    "Trainer": "training",
    "UnconfirmedWarning": "errors",
    "check_partition": "check.partition",
    "differentiate": "autodiff",
    "forward": "oracle",
    "gradcheck": "check.api",
    "hessian": "autodiff",
    "jacobian": "autodiff",
    "jvp": "autodiff",
    "lower": "autodiff",
    "rule": "rules",
    "training_model": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradcheck' has no attribute {name!r}")
    return getattr(import_module(f"gradcheck.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
