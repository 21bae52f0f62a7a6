"""What the adapters share."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gradcheck.backends.values import RuntimeValue, RuntimeValues
from gradcheck.backends.weights import as_inputs
from gradcheck.protos import copy_of, required_inputs

# The ways in which engines say, in plain words, that they lack something.
_ADMISSIONS = (
    r"\bunsupported\b(?! operand type)",  # with those words it is Python reporting a plain bug
    r"\bunimplemented\b",
    r"(?:\bnot|n't|\bcannot)(?: yet| currently| be)? (?:support|implemented)",
    r"\bonly (?:\w+ )?(?:support|implemented)",
    r"\bsupports?\b[^.\n]{0,40}\bonly\b",
    r"\bonly\b[^.\n]*\b(?:is|are)(?: currently)? (?:supported|implemented)",
)
_BACKTRACE = re.compile(r"\n\s*Stack (?:back)?trace:.*", re.DOTALL)
# How much is kept of what precedes an admission on its line. More than this is a C++ signature.
_LEAD_CHARACTERS = 120
_PYTHON_BUG = re.compile(r"not supported between instances|object does not support|object doesn't support")


@dataclass(frozen=True)
class Prepared:
    """What `prepare` returns."""

    run: Callable[[Sequence[RuntimeValue]], Sequence[RuntimeValue]]


class Latest:
    """What was built for the last model and point, since forward mode asks about each many times."""

    def __init__(self) -> None:
        self._key: object = None

    def get(
        self, model: onnx.ModelProto, inputs: RuntimeValues, wrt: Iterable[str], build: Callable[[], Any]
    ) -> Any:
        require_tensors(model)
        point = [(name, array.dtype, array.shape, array.tobytes()) for name, array in inputs.items()]
        if (key := (model.SerializeToString(), point, list(wrt))) != self._key:
            self._built, self._key = build(), key
        return self._built


@contextmanager
def refusals(*idioms: str) -> Iterator[None]:
    """Turn exceptions in which the engine admits a gap into NotImplementedError.

    `idioms` are patterns for its own ways of saying so.
    """
    try:
        yield
    except NotImplementedError:
        raise
    except Exception as error:
        message = _BACKTRACE.sub("", str(error))
        found = re.search("|".join(_ADMISSIONS + idioms), message, re.IGNORECASE)
        if not found or _PYTHON_BUG.search(message):
            raise
        lead = message[: found.start()].rpartition("\n")[2]
        if len(lead) > _LEAD_CHARACTERS:
            lead = "... " + lead[-_LEAD_CHARACTERS:].partition(" ")[2]
        raise NotImplementedError(" ".join((lead + message[found.start() :]).split())) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Ignore an engine's warnings, which the caller's filters could turn into errors."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def model_file(model: onnx.ModelProto) -> Iterator[str]:
    """For engines that read only files. In a worker it goes where the supervisor clears up after a crash."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("GRADCHECK_SCRATCH")) as directory:
        path = os.path.join(directory, "model.onnx")
        onnx.save(model, path)
        yield path


def require_tensors(model: onnx.ModelProto) -> None:
    """For engines that have no way to be given, or to return, anything else."""
    for value in (*model.graph.input, *model.graph.output):
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            raise NotImplementedError(f"it exchanges only tensors, and {value.name!r} has a {kind}")


def require_numpy_tensors(model: onnx.ModelProto) -> None:
    require_tensors(model)
    for value in (*model.graph.input, *model.graph.output):
        if (elem_type := value.type.tensor_type.elem_type) >= onnx.TensorProto.BFLOAT16:
            name = onnx.TensorProto.DataType.Name(elem_type).lower()
            raise NotImplementedError(f"its Python API cannot exchange {name}")


def with_variables(
    model: onnx.ModelProto, inputs: RuntimeValues, wrt: Iterable[str]
) -> tuple[onnx.ModelProto, RuntimeValues]:
    """A copy in which everything in `wrt` is an input, and the values of all its inputs, in order."""
    require_tensors(model)
    model, weights = as_inputs(model, set(wrt))
    values = inputs | weights
    if inner := [name for name in wrt if name not in values]:
        raise NotImplementedError(f"it differentiates only by inputs and initializers, not by {inner[0]!r}")
    return model, {name: values[name] for name in required_inputs(model)}


def with_static_shapes(model: onnx.ModelProto, inputs: RuntimeValues) -> onnx.ModelProto:
    """A copy that declares the shapes of these inputs, for engines that compile for one set of shapes."""
    model = copy_of(model)
    for value in model.graph.input:
        if isinstance(array := inputs.get(value.name), np.ndarray) and value.type.HasField("tensor_type"):
            elem_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(elem_type, array.shape))
    for value in (*model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return model


def per_shape(
    model: onnx.ModelProto,
    build: Callable[[onnx.ModelProto], Callable[[Sequence[RuntimeValue]], Sequence[RuntimeValue]]],
) -> Prepared:
    """Build at the first run, for the shapes that it brings, and again whenever they change."""
    names = required_inputs(model)
    built: dict[object, Callable[[Sequence[RuntimeValue]], Sequence[RuntimeValue]]] = {}

    def run(inputs: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        shapes = tuple(value.shape for value in inputs)
        if shapes not in built:
            built.clear()
            built[shapes] = build(with_static_shapes(model, dict(zip(names, inputs, strict=True))))
        return built[shapes](inputs)

    return Prepared(run)
