"""What a drop-in makes of a verdict. It accuses of a confirmed fault, and leaves doubt to its peer."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import walk_stack
from typing import Any

from gradcheck import stand_in
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.subject import CheckOptions
from gradcheck.errors import FunctionRaisedError, UnconfirmedWarning
from gradcheck.numeric import FLOAT64, Accepted, Effort
from gradcheck.phrases import bounded
from gradcheck.result import Condition, Result

Examine = Callable[[FlatFunction, CheckOptions], Result]

# A backward that raises under these would do so in any training run, as behind `.sum()`.
_EVERYDAY: tuple[Condition, ...] = ("strided", "broadcast", "one-sign", "partly-zero")

_IMPRECISE = "the gradient is imprecise: further off than rounding explains, but perhaps tolerable"

# A framework's checkers call each other, under names that may by now be ours.
is_deferring = ContextVar("is_deferring", default=False)


@dataclass(frozen=True)
class DropInCall:
    """One call of a drop-in."""

    peer_name: str
    peer: Callable[[], Any]
    """The framework's own checker, with the caller's arguments."""
    flat: Callable[[], FlatFunction]
    examine: Examine
    written: Callable[[FlatFunction], Accepted]
    """The tolerances that the caller wrote."""
    passed: Any
    """What the peer returns for a pass."""
    failed: Callable[[Result], Any]
    """Raises as the peer does, or returns what it would."""
    effort: Effort = Effort.FRUGAL

    def settle(self) -> Any:
        __tracebackhide__ = True
        if is_deferring.get():
            return self.peer()
        try:
            flat = self.flat()
            result = self._verdict(flat, is_exact=False)
        except FunctionRaisedError:
            result = None
        except Exception as error:
            result = Result("unsupported", message=f"{type(error).__name__}: {bounded(str(error))}")
        if result is None:
            return self.ask_peer()
        if result.status == "fail" and result.reason != "imprecise":
            return self._wrong(result)
        if result.status == "error" and result.condition in _EVERYDAY:
            return self._wrong(result)
        if result and not result.tolerated:
            _repeat(flat.warned)
            return self._confirmed(result)
        why = _IMPRECISE if result else f"gradcheck's verdict is {result}"
        return self._left(why, may_be_right=result.status in ("pass", "inconclusive"))

    def _verdict(self, flat: FlatFunction, *, is_exact: bool) -> Result:
        options = CheckOptions(may_be_empty=True, doubts_nan=True)
        with flat.session():
            if flat.refuses_own:
                raise FunctionRaisedError
            if not is_exact:  # Mere imprecision is the peer's to decide, so no work goes into proving it.
                written = self.written(flat)
                accepted = replace(written, rtol=max(written.rtol, FLOAT64.imprecise))
                options = replace(options, accepted=accepted, effort=self.effort)
            return self.examine(flat, options)

    def _confirmed(self, result: Result) -> Any:
        if result.unjudged > result.judged:
            _tell("mostly unjudged", result.message, f"most elements were not judged: {result.message}")
        else:
            _tell("confirmed", "")
        return self.passed

    def _wrong(self, result: Result) -> Any:
        __tracebackhide__ = True
        _tell("found wrong", str(result))
        return self.failed(result)

    def _left(self, why: str, *, may_be_right: bool) -> Any:
        """The peer decides. If it objects, we first spend the effort that we saved, which may clear it."""
        __tracebackhide__ = True
        objection = None
        try:
            answer = self.ask_peer()
        except Exception as error:
            answer, objection = False, error
        if answer is False and may_be_right and (result := self._verdict(self.flat(), is_exact=True)):
            return self._confirmed(result)
        _tell("left to the old checker", why, f"{self.peer_name} decided, because {why}")
        if objection:
            raise objection
        return answer

    def ask_peer(self) -> Any:
        __tracebackhide__ = True
        token = is_deferring.set(True)
        try:
            return self.peer()
        finally:
            is_deferring.reset(token)


def _repeat(caught: Sequence[warnings.WarningMessage]) -> None:
    """A test may expect the function's own warnings, which the peer would have let through."""
    package = Path(stand_in.__file__).parent
    for warning in {(str(warning.message), warning.category): warning for warning in caught}.values():
        if not Path(warning.filename).is_relative_to(package):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _tell(outcome: stand_in.Confirmation, why: str, warning: str = "") -> None:
    for listener in stand_in.listeners:
        listener(outcome, why)
    if warning and not stand_in.listeners:
        warnings.warn(warning, UnconfirmedWarning, stacklevel=_depth())


def _depth() -> int:
    """The stack level of the code that called the drop-in."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    return next((level for level, module in enumerate(modules, 1) if not module.startswith("gradcheck.")), 1)
