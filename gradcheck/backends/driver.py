"""Calling a backend object: guarded arguments in, plain arrays and our own exceptions out."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

import onnx
import onnx.parser

from gradcheck.backends.builtin import Mode, Scope
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.loading import import_module, load, offers
from gradcheck.backends.values import RuntimeValue, RuntimeValues, by_name, to_value
from gradcheck.errors import BackendCrashError, BackendError, InputError, UnsupportedError
from gradcheck.phrases import bounded
from gradcheck.protos import copy_of, output_names

Runner = Callable[[Sequence[RuntimeValue]], RuntimeValues]
"""A prepared model: the required inputs in order, to outputs by name."""


class Driver(Protocol):
    """A backend's methods, in this process, in a worker or behind a command."""

    name: str
    version: str
    modes: tuple[Mode, ...]
    """The default first."""
    default_modes: tuple[Mode, ...]
    """Those that the suite runs if none is stated."""
    can_prepare: bool
    can_vjp: bool
    scope: Scope

    def prepare(self, model: onnx.ModelProto) -> Runner: ...

    def run(self, model: onnx.ModelProto, inputs: RuntimeValues) -> RuntimeValues:
        """`inputs` has the required ones, in order."""

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]: ...

    def jvp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, tangents: RuntimeValues
    ) -> tuple[RuntimeValues, RuntimeValues]: ...

    def excerpt(self, call: EngineCall) -> Excerpt | None:
        """`None` if the backend writes none. `UnsupportedError` says why it cannot for this call."""

    def close(self) -> None: ...


class LocalDriver:
    """Calls the backend in this process.

    It gets copies of the model and the arrays, and its results are copied, so that it may write into
    the former and reuse the latter. A backend that does neither says so with `pure = True`.
    """

    def __init__(self, spec: object, imports: Sequence[str] = (), *, copy: bool = True) -> None:
        for module in imports:
            import_module(module)
        self._backend, self.name, self.version = load(spec)
        self._copy = copy and getattr(self._backend, "pure", False) is not True
        self.can_prepare = offers(self._backend, "prepare")
        self.can_vjp = offers(self._backend, "vjp")
        scope = getattr(self._backend, "scope", None)
        self.scope = scope if isinstance(scope, Scope) else Scope()
        # Without a vjp, native mode goes through a Gradient node, which few engines have.
        served: list[tuple[Mode, bool]] = [
            ("native", self.can_vjp),
            ("lowered", self.can_prepare),
            ("native", self.can_prepare),
            ("forward", offers(self._backend, "jvp")),
        ]
        self.modes: tuple[Mode, ...] = tuple(dict.fromkeys(mode for mode, offered in served if offered))
        wanted = getattr(self._backend, "default_modes", self.modes[:1])
        if not (isinstance(wanted, tuple | list) and wanted and all(mode in self.modes for mode in wanted)):
            raise InputError(
                f"the default_modes of backend {self.name!r} must be a tuple of some of its modes "
                f"({', '.join(self.modes)}), not {bounded(repr(wanted))}"
            )
        self.default_modes: tuple[Mode, ...] = tuple(dict.fromkeys(wanted))

    def prepare(self, model: onnx.ModelProto) -> Runner:
        names = output_names(model)
        with _translated():
            prepared = self._backend.prepare(copy_of(model) if self._copy else model)

        def run(inputs: Sequence[RuntimeValue]) -> RuntimeValues:
            arguments = [to_value(value, copy=self._copy) for value in inputs]
            with _translated():
                return by_name(prepared.run(arguments), names, "outputs", copy=self._copy)

        return run

    def run(self, model: onnx.ModelProto, inputs: RuntimeValues) -> RuntimeValues:
        return self.prepare(model)(list(inputs.values()))

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        names = output_names(model)
        inputs, cotangents = to_value(inputs, copy=self._copy), to_value(cotangents, copy=self._copy)
        with _translated():
            pair = self._backend.vjp(copy_of(model) if self._copy else model, inputs, cotangents, list(wrt))
            return self._read(pair, names, "vjp", "gradients", wrt)

    def jvp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, tangents: RuntimeValues
    ) -> tuple[RuntimeValues, RuntimeValues]:
        names = output_names(model)
        inputs, tangents = to_value(inputs, copy=self._copy), to_value(tangents, copy=self._copy)
        with _translated():
            pair = self._backend.jvp(copy_of(model) if self._copy else model, inputs, tangents)
            return self._read(pair, names, "jvp", "tangents", names)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter = lambda excerpt: None) -> Excerpt | None:
        if not offers(self._backend, "excerpt"):
            return None
        with _translated():
            excerpt = self._backend.excerpt(replace(call, model=copy_of(call.model)), draft)
        if excerpt.model is not None:
            with suppress(Exception):  # An old onnx cannot read all that it prints.
                onnx.parser.parse_model(text := onnx.printer.to_text(excerpt.model))
                return replace(excerpt, model_text=text)
        return excerpt

    def close(self) -> None:
        """Nothing to release: the backend object may be the caller's."""

    def _read(
        self, pair: object, outputs: Sequence[str], method: str, what: str, names: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        if isinstance(pair, Mapping) or not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{method} must return (outputs, {what}), got {type(pair).__name__}")
        return (
            by_name(pair[0], outputs, "outputs", copy=self._copy),
            by_name(pair[1], names, what, copy=self._copy),
        )


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise
    except SystemExit as error:
        raise BackendCrashError(f"the backend called exit({bounded(repr(error.code))})") from error
    except BaseException as error:  # a Rust panic and pytest.skip() are not Exceptions
        if _means_unsupported(error):
            raise UnsupportedError(_text(error) or type(error).__name__) from error
        lines = f"{type(error).__name__}: {_text(error)}{_place(error)}", *getattr(error, "__notes__", ())
        raise BackendError(bounded("\n".join(map(str, lines)))) from error


def _means_unsupported(error: BaseException) -> bool:
    # Nobody can raise SkipTest before unittest is loaded, and loading it takes longer than a check.
    unittest = sys.modules.get("unittest")
    return isinstance(error, NotImplementedError) or bool(unittest and isinstance(error, unittest.SkipTest))


def _text(error: BaseException) -> str:
    return bounded(str(error).strip())


def _place(error: BaseException) -> str:
    """Where in the backend's own Python code the exception arose."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("gradcheck.backends"):
            break
        if module and not module.startswith(("numpy", "onnxruntime.capi")):
            return f" (in {module}.{frame.f_code.co_name}, line {line})"
    return ""
