"""`OperatorTable`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import metadata
from typing import Any, TypeVar

import numpy as np
import onnx

from gradcheck.backends.adapters.common import quietly, refusals
from gradcheck.backends.builtin import Mode, Scope
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.loading import UNKNOWN_VERSION
from gradcheck.backends.tables.framework import Framework, Idiom, Transform
from gradcheck.backends.tables.graph import TableGraph, normalised
from gradcheck.backends.tables.program import TableProgram
from gradcheck.backends.tables.rows import Row, check_rows
from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.protos import FLOAT_CODES, FLOATS

_Kept = TypeVar("_Kept")
# A case is asked about many times in a row, at two points and two orders.
_MOST_KEPT = 4


class OperatorTable:
    """A backend for an engine that does not read ONNX.

    `rows` has the engine's function for each operator. `array` turns a NumPy array into the engine's, and
    `to_numpy` turns it back. `vjp(f, inputs, cotangents)` returns (outputs, gradients), where `f(*inputs)`
    returns a list, and `jvp(f, inputs, tangents)` is alike. Only the float types in `dtypes` are asked for.

    `nests=False` says that `vjp` cannot be called inside a function that is differentiated. The exceptions
    in `refuses` mean `unsupported` if a row raises them with no derivative asked for. `context()` is
    entered around each call.
    """

    def __init__(
        self,
        rows: Mapping[str, Row],
        *,
        array: Callable[[np.ndarray], Any],
        vjp: Transform | None = None,
        jvp: Transform | None = None,
        to_numpy: Callable[[Any], Any] = np.asarray,
        dtypes: Iterable[Any] | None = None,
        nests: bool = True,
        refuses: type[Exception] | tuple[type[Exception], ...] = (),
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
        version: str | None = None,
    ) -> None:
        if not (vjp or jvp):
            raise InputError("a table needs the engine's vjp(f, inputs, cotangents), its jvp, or both")
        given = {"array": array, "to_numpy": to_numpy, "vjp": vjp, "jvp": jvp, "context": context}
        for name, function in given.items():
            if not callable(function) and not (function is None and name in ("vjp", "jvp")):
                raise InputError(f"the table's {name} must be a function, not {type(function).__name__}")
        self.rows = check_rows(rows)
        self.framework = Framework(array, to_numpy, vjp, jvp, context)
        self.scope = Scope(tuple(self.rows), None if dtypes is None else _names(dtypes), nests and bool(vjp))
        modes: dict[Mode, object] = {"native": vjp, "forward": jvp}
        self.default_modes = tuple(mode for mode, transform in modes.items() if transform)
        self.vjp = self._vjp if vjp else None
        self.jvp = self._jvp if jvp else None
        self.idioms: Sequence[Idiom] = ()
        """A reproducer takes the first that gives the table's answer, and otherwise the table's own calls."""
        self._refuses, self._version = refuses, version
        self._graphs: dict[object, TableGraph] = {}
        self._programs: dict[object, TableProgram] = {}
        self._tried: set[np.dtype[Any]] = set()

    @cached_property
    def version(self) -> str:
        """Unless it was given, that of the package whose arrays these are."""
        if self._version is not None:
            return str(self._version)
        with suppress(Exception), self.framework.context():
            package = type(self.framework.array(np.zeros(1, np.float32))).__module__.partition(".")[0]
            if package != "numpy":
                return str(getattr(sys.modules[package], "__version__", None) or metadata.version(package))
        return UNKNOWN_VERSION

    def program(
        self,
        model: onnx.ModelProto,
        inputs: RuntimeValues,
        wrt: Sequence[str],
        of: Iterable[str] | None = None,
    ) -> tuple[TableGraph, TableProgram]:
        """The model at a point, and as a function of `wrt`. `of` defaults to its float outputs."""
        try:
            key = model.SerializeToString(), _fingerprint(inputs), tuple(wrt)
            graph = _kept(self._graphs, key, lambda: normalised(model, inputs, wrt, self.scope))
        except UnsupportedError as error:
            raise NotImplementedError(str(error)) from None
        wanted = graph.outputs if of is None else of
        outputs = [name for name in wanted if graph.outputs.get(name) in FLOATS]
        constants = {name: value for name, value in graph.inputs.items() if name not in wrt}
        forms = [(name, graph.inputs[name].shape, graph.inputs[name].dtype) for name in wrt]
        same = repr((graph.nodes, graph.inner, forms, outputs)), _fingerprint(constants)
        return graph, _kept(
            self._programs, same, lambda: TableProgram(graph, self.rows, self.framework, wrt, outputs)
        )

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        from gradcheck.backends.tables.recording.script import recorded

        return recorded(self, call, draft)

    def _vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        graph, program = self.program(model, inputs, wrt, cotangents)
        outputs, gradients = self._derive("vjp", graph, program, [cotangents[name] for name in program.of])
        return outputs, _or_zeros(gradients, {name: graph.inputs[name] for name in wrt})

    def _jvp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, tangents: RuntimeValues
    ) -> tuple[RuntimeValues, RuntimeValues]:
        graph, program = self.program(model, inputs, list(tangents))
        outputs, moved = self._derive("jvp", graph, program, list(tangents.values()))
        still = {name: np.zeros_like(y) for name, y in graph.known.items()}
        return outputs, still | _or_zeros(moved, {name: outputs[name] for name in program.of})

    def _derive(
        self, kind: str, graph: TableGraph, program: TableProgram, seeds: Sequence[np.ndarray]
    ) -> tuple[RuntimeValues, list[np.ndarray | None] | None]:
        """All outputs, and the derivatives unless the outputs do not even fit their cotangents."""
        if not program.of:
            raise NotImplementedError("no gradient flows through any of its operators")
        read, others = self.framework.read, [name for name in graph.outputs if name not in program.of]
        self._require_types(graph, program)
        try:
            with self._calling():
                variables = [program.tensor(graph.inputs[name]) for name in program.wrt]
                ends, found = self.framework.derive(
                    kind, program.function, variables, list(map(program.tensor, seeds))
                )
                outputs = dict(zip(program.of, map(read, ends), strict=True))
                derivatives = [None if tensor is None else read(tensor) for tensor in found]
                if graph.is_random:
                    outputs |= zip(others, map(read, program.pick(program.latest, others)), strict=True)
        except Exception:
            outputs = self._forward(graph, program)
            shapes = zip(program.of, seeds, strict=True) if kind == "vjp" else ()
            if all(outputs[name].shape == seed.shape for name, seed in shapes if name in outputs):
                raise
            derivatives = None
        if any(name not in outputs for name in others):
            outputs = self._forward(graph, program) | outputs
        return graph.completed(outputs), derivatives

    def _forward(self, graph: TableGraph, program: TableProgram) -> RuntimeValues:
        """The outputs with no derivative asked for. What goes wrong here is no fault of a gradient."""
        gradients = graph.inner.gradients.values() if graph.inner else ()
        names = [name for name in graph.outputs if name not in gradients]
        try:
            with self._calling():
                values = program.forward({name: program.tensor(graph.inputs[name]) for name in program.wrt})
                return dict(zip(names, map(self.framework.read, program.pick(values, names)), strict=True))
        except Exception as error:
            place = f"{program.node.op}: " if program.node else ""
            if isinstance(error, (NotImplementedError, self._refuses)):
                raise NotImplementedError(f"{place}{error}") from error
            error.add_note(f"{place}the forward pass raises this, with no derivative asked for")
            raise

    def _require_types(self, graph: TableGraph, program: TableProgram) -> None:
        """Integers may narrow, but with another float type it would be another case."""
        for dtype in FLOATS.intersection(x.dtype for x in graph.inputs.values()) - self._tried:
            with self._calling():
                tensor = program.tensor(np.zeros(1, dtype))
                try:
                    back = self.framework.read(tensor).dtype
                except (TypeError, ValueError, RuntimeError) as error:
                    raise NotImplementedError(f"its {dtype} needs a to_numpy: {error}") from None
            if back != dtype:
                raise NotImplementedError(f"an array of {dtype} comes back from it as {back}")
            self._tried.add(dtype)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with quietly(), refusals("is not differentiable"), self.framework.context():
            yield


def _names(dtypes: Iterable[Any]) -> tuple[str, ...]:
    """Of names, or of NumPy's or the engine's own types."""
    given = [dtypes] if isinstance(dtypes, str) else list(dtypes)
    names = tuple(str(getattr(dtype, "__name__", dtype)).rpartition(".")[2] for dtype in given)
    if not names or not FLOAT_CODES.keys() >= set(names):
        raise InputError(f"the table's dtypes must be some of {', '.join(FLOAT_CODES)}, not {given!r}")
    return names


def _or_zeros(found: Sequence[np.ndarray | None] | None, like: RuntimeValues) -> RuntimeValues:
    pairs = zip(like.items(), found, strict=True) if found is not None else ()
    return {name: np.zeros_like(value) if given is None else given for (name, value), given in pairs}


def _fingerprint(values: RuntimeValues) -> tuple[object, ...]:
    return tuple(
        (name, value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else object()
        for name, value in values.items()
    )


def _kept(cache: dict[object, _Kept], key: object, build: Callable[[], _Kept]) -> _Kept:
    """The least recently used entry goes."""
    cache[key] = value = cache.pop(key) if key in cache else build()
    if len(cache) > _MOST_KEPT:
        del cache[next(iter(cache))]
    return value
