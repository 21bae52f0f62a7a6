"""One call to a backend, as the lines that make it in the engine's own API.

An adapter offers them as `excerpt(call)`. It is asked in its own process, since only there can it tell how it
would change the model, or record what a table's rows do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx

from gradcheck.backends.values import RuntimeValues

Role = Literal["output", "gradient", "tangent"]


class ResultTensor(NamedTuple):
    """One of a call's results. `item` is its place in a sequence."""

    role: Role
    name: str
    item: tuple[int, ...] = ()

    def __str__(self) -> str:
        name = self.name + "".join(f"[{index}]" for index in self.item)
        return name if self.role == "output" else f"{self.role} of {name}"


@dataclass(frozen=True)
class EngineCall:
    kind: Literal["run", "vjp", "jvp"]
    model: onnx.ModelProto
    inputs: RuntimeValues
    seeds: RuntimeValues = field(default_factory=dict)
    """The cotangents or the tangents."""
    wrt: Sequence[str] = ()
    wanted: Sequence[ResultTensor] = ()
    """The results that the script looks at."""
    is_about_dtypes: bool = False
    """Whether these must keep their types on the way to NumPy."""
    is_fatal: bool = False
    """Whether it ends or stalls the process."""

    @property
    def is_about_outputs(self) -> bool:
        """Whether the forward pass shows the fault."""
        return bool(self.wanted) and all(tensor.role == "output" for tensor in self.wanted)


@dataclass(frozen=True)
class Excerpt:
    """With a `model`, the lines find that, `inputs`, and `cotangents` and `wrt` or `tangents` defined.

    For `run` they define `run(inputs)`, which lists the outputs. Else they leave dicts by name: `outputs`,
    and `gradients` or `output_tangents`. Without a model they stand alone.
    """

    source: str
    """It starts with its imports and a blank line, and may use `np`."""
    model: onnx.ModelProto | None = None
    inputs: RuntimeValues = field(default_factory=dict)
    """The model's. Without one, the large arrays that the lines read from `data`."""
    results: Sequence[str] = ()
    """Without a model: the name of each wanted tensor."""
    model_text: str = ""
    """As the backend's own onnx prints it, if that also reads it."""


ExcerptWriter = Callable[[Excerpt], None]
"""Keeps the lines so far, in case the next of them is the end of the process."""
