"""The plainest script that gives the same answer as a table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from gradcheck.backends.adapters.common import quietly
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter, ResultTensor
from gradcheck.backends.literals import is_exotic, is_uniform
from gradcheck.backends.tables.framework import Framework, Idiom
from gradcheck.backends.tables.graph import TableGraph
from gradcheck.backends.tables.program import TableProgram
from gradcheck.backends.tables.recording.copies import Copier, Origins
from gradcheck.backends.tables.recording.listing import UnrecordableError
from gradcheck.backends.tables.recording.recorder import Recorder, ScriptFunction, is_stand_in

if TYPE_CHECKING:
    from gradcheck.backends.tables.table import OperatorTable

ScriptOutcome = list[np.ndarray] | Exception
"""The wanted tensors, or what was raised in their place."""

# A script's answer is the table's if they differ by so many roundings at most, as with and without a jit.
_ROUNDINGS = 8


def recorded(table: "OperatorTable", call: EngineCall, draft: ExcerptWriter) -> Excerpt:
    """Each script is run before it is believed. `NotImplementedError` says why there is none."""
    graph, program = table.program(
        call.model, call.inputs, call.wrt, call.seeds if call.kind == "vjp" else None
    )
    answer = None if call.is_fatal else _outcome(lambda: _answer(table, call))
    is_about_outputs = call.is_about_outputs and not graph.inner
    # Without the derivative a script is shorter, and whole even if the forward pass does not come to its end.
    depths = (True,) if isinstance(answer, list) and not is_about_outputs else (False, True)
    origins, why = Origins(), "its calls give another answer when they stand alone"
    for idiom in (*table.idioms, Idiom(**vars(table.framework))):
        for derives in depths:
            recording = _Recording(table, idiom, origins, call, graph, program, draft)
            try:
                with quietly():
                    excerpt = recording.excerpt(derives)
            except UnrecordableError as error:
                why = str(error)
                continue
            draft(excerpt)
            if _agree(_outcome(lambda excerpt=excerpt: _run(excerpt)), answer, call):  # type: ignore[misc]
                return excerpt
    raise NotImplementedError(why)


class _Recording:
    def __init__(
        self,
        table: "OperatorTable",
        idiom: Idiom,
        origins: Origins,
        call: EngineCall,
        graph: TableGraph,
        program: TableProgram,
        draft: ExcerptWriter,
    ) -> None:
        self._call, self._graph, self._draft = call, graph, draft
        self._recorder = Recorder(self._keep_draft, idiom.unapplied)
        self._copy = copy = Copier(self._recorder, origins).copy
        self._idiom = idiom
        rows = {node.op: _like(table.rows[node.op], copy(table.rows[node.op])) for node in graph.nodes}
        self._program = TableProgram(graph, rows, Framework(self._array), program.wrt, program.of)

    def excerpt(self, derives: bool) -> Excerpt:
        results: list[str] = []
        try:
            with self._copy(self._idiom.context)():
                found = self._derivative() if derives else self._outputs()
                wanted = [tensor for tensor in self._call.wanted if tensor in found]
                if derives and len(wanted) < len(self._call.wanted):
                    raise UnrecordableError("the engine leaves out the result that is in question")
                results = [self._read(tensor, found[tensor]) for tensor in wanted or found]
        except UnrecordableError:
            raise
        except Exception:  # The call that raised is the last of the listing.
            pass
        return self._written(results)

    def _written(self, results: Sequence[str] = ()) -> Excerpt:
        source, names = self._recorder.listing.source(results)
        return Excerpt(source, inputs=dict(self._recorder.literals.data), results=names)

    def _keep_draft(self) -> None:
        if self._call.is_fatal:
            with suppress(UnrecordableError):
                self._draft(self._written())

    def _outputs(self) -> dict[ResultTensor, Any]:
        graph = self._graph
        variables = list(graph.inner.gradients) if graph.inner else self._program.wrt
        gradients = graph.inner.gradients.values() if graph.inner else ()
        names = [name for name in graph.outputs if name not in gradients]
        outputs = self._forward(variables, names)(*map(self._variable, variables))
        return {ResultTensor("output", name): y for name, y in zip(names, outputs, strict=True)}

    def _derivative(self) -> dict[ResultTensor, Any]:
        call, wrt, of = self._call, self._program.wrt, self._program.of
        variables = {name: self._variable(name) for name in wrt}
        seeds = []
        for name in of if call.kind == "vjp" else wrt:
            seeds.append(self._array(call.seeds[name]))
            suffix = "cotangent" if call.kind == "vjp" else "tangent"
            self._recorder.hint(seeds[-1], f"{name}_{suffix}", pinned=not is_uniform(call.seeds[name]))
        samples = {name: self._sample(name) for name in wrt}
        function = (
            ScriptFunction("gradients", self._nested(samples), samples)
            if self._graph.inner
            else ScriptFunction("f", self._forward(wrt, of), samples)
        )
        transform = self._copy(getattr(self._idiom, call.kind))
        outputs, derivatives = transform(function, list(variables.values()), seeds)
        results = [
            *(ResultTensor("output", name) for name in of),
            *(ResultTensor("gradient", name) for name in wrt if call.kind == "vjp"),
            *(ResultTensor("tangent", name) for name in of if call.kind == "jvp"),
        ]
        pairs = zip(results, [*outputs, *derivatives], strict=True)
        return {tensor: value for tensor, value in pairs if value is not None}

    def _forward(self, wrt: Sequence[str], of: Sequence[str]) -> Callable[..., list[Any]]:
        def function(*variables: Any) -> list[Any]:
            values = self._program.forward(dict(zip(wrt, variables, strict=True)))
            for name, value in values.items():
                self._recorder.hint(value, name)
            return self._program.pick(values, of)

        return function

    def _nested(self, samples: dict[str, Any]) -> Callable[..., list[Any]]:
        """The function whose outputs include the engine's own gradients."""
        inner, idiom = self._graph.inner, self._idiom
        assert inner
        vjp = self._copy((self._call.kind == "jvp" and idiom.vjp_within_jvp) or idiom.vjp)
        wrt, of = list(inner.gradients), list(inner.cotangents)
        forward = ScriptFunction("f", self._forward(wrt, of), {name: samples[name] for name in wrt})

        def function(*variables: Any) -> list[Any]:
            values = dict(zip(samples, variables, strict=True))
            seeds = self._program.pick(values, list(inner.cotangents.values()))
            outputs, gradients = vjp(forward, self._program.pick(values, wrt), seeds)
            if any(gradient is None for gradient in gradients):
                raise UnrecordableError("the engine leaves out one of the first derivatives")
            values = dict(zip([*of, *inner.gradients.values()], [*outputs, *gradients], strict=True))
            for name, value in values.items():
                self._recorder.hint(value, name)
            return [values[name] for name in self._program.of]

        return function

    def _variable(self, name: str) -> Any:
        tensor = self._array(self._graph.inputs[name])
        self._recorder.hint(tensor, name, pinned=True)
        return tensor

    def _sample(self, name: str) -> Any:
        return self._idiom.array(np.array(self._graph.inputs[name]))

    def _array(self, values: np.ndarray) -> Any:
        tensor = self._copy(self._idiom.array)(np.array(values))
        if not (is_stand_in(tensor) or isinstance(tensor, np.ndarray)):
            raise UnrecordableError("its arrays are of a class of the table's own module")
        return tensor if is_stand_in(tensor) else self._recorder.bound(tensor)

    def _read(self, tensor: ResultTensor, value: Any) -> str:
        """The symbol of a result as a NumPy array."""
        name = tensor.name + {"output": "", "gradient": "_grad", "tangent": "_tangent"}[tensor.role]
        self._recorder.hint(value, name if tensor.role == "output" else f"d{tensor.name}")
        array = self._copy(self._idiom.to_numpy)(value) if is_stand_in(value) else None
        if not is_stand_in(array):
            raise UnrecordableError("the way of a result to NumPy cannot be followed")
        if not isinstance(array.real_, np.ndarray | np.generic):  # type: ignore[union-attr]
            array = self._copy(np.array)(array)
        if is_exotic(array.dtype) and not self._call.is_about_dtypes:  # type: ignore[union-attr]
            array = array.astype(np.float32)  # type: ignore[union-attr]
        result = self._recorder.bound(array)
        self._recorder.hint(result, "actual" if len(self._call.wanted) == 1 else name)
        return result.code_


def _like(row: Callable[..., Any], copy: Callable[..., Any]) -> Callable[..., Any]:
    """The copy, with the signature of the row."""

    def call(*inputs: Any, **attributes: Any) -> Any:
        return copy(*inputs, **attributes)

    vars(call)["__wrapped__"] = row
    return call


def _answer(table: "OperatorTable", call: EngineCall) -> list[np.ndarray]:
    if call.kind == "vjp":
        assert table.vjp
        outputs, derivatives = table.vjp(call.model, call.inputs, call.seeds, call.wrt)
    else:
        assert table.jvp
        outputs, derivatives = table.jvp(call.model, call.inputs, call.seeds)
    return [(outputs if tensor.role == "output" else derivatives)[tensor.name] for tensor in call.wanted]


def _run(excerpt: Excerpt) -> list[np.ndarray]:
    names: dict[str, Any] = {"np": np, "ml_dtypes": ml_dtypes, "data": excerpt.inputs, "__name__": "script"}
    with quietly():
        exec(excerpt.source, names)
    return [np.asarray(names[name]) for name in excerpt.results]


def _outcome(run: Callable[[], list[np.ndarray]]) -> ScriptOutcome:
    try:
        return run()
    except Exception as error:
        return error


def _agree(outcome: ScriptOutcome, answer: ScriptOutcome | None, call: EngineCall) -> bool:
    """No script agrees with a call that is fatal: the right one does not return."""
    if not (isinstance(outcome, list) and isinstance(answer, list)):
        return type(outcome) is type(answer) and _words(outcome) == _words(answer)
    return len(outcome) == len(answer) and all(_alike(outcome, answer, call))


def _words(error: object) -> list[str]:
    """The start of a message. Its end may name a line or an address."""
    return str(error).split()[:3]


def _alike(outcome: list[np.ndarray], answer: list[np.ndarray], call: EngineCall) -> Iterator[bool]:
    for own, right in zip(outcome, answer, strict=True):
        rtol = 0 if right.dtype.kind in "biu" else _ROUNDINGS * float(np.spacing(right.dtype.type(1)))
        is_widened = is_exotic(right.dtype) and not call.is_about_dtypes
        yield own.shape == right.shape and (own.dtype == right.dtype or is_widened)
        yield np.allclose(own.astype(np.float64), right.astype(np.float64), rtol, 0, equal_nan=True)
