"""Exceptions."""

from gradcheck.result import Result


class GradcheckError(AssertionError):
    """A check did not pass. `result` holds the verdict."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


class InputError(ValueError):
    """An argument, model or file is not usable. The message names the cause."""


class FunctionRaisedError(InputError):
    """A function under test raises at the very point at which it was to be checked."""


class MissingRuleError(InputError):
    """A gradient has to pass through operators that have no rule. The message names them all."""


class NotFiniteError(InputError, FloatingPointError):
    """A step of training gave a loss or a weight that is not finite, and so was not taken."""


class CutGradientWarning(UserWarning):
    """An operator that is constant between its jumps stops the gradient. The message names it."""


class GuessedWeightsWarning(UserWarning):
    """A model does not say whether some tensors are parameters. The message names them, and what was done."""


class UnconfirmedWarning(UserWarning):
    """A drop-in has left a gradient to the framework's own checker, or judged few of its elements."""


class UnsupportedError(NotImplementedError):
    """A backend, or the oracle, says that it cannot run this model."""


class BackendError(RuntimeError):
    """A backend raised an exception."""


class BackendCrashError(BackendError):
    """A backend's process died."""


class BackendTimeoutError(BackendError):
    """A backend did not answer in time."""


class GarbledError(Exception):
    """What a process sent is no answer. The message completes "the worker sent ..."."""
