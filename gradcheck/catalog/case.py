"""A case as plain data. docs/cases.md describes the file format that these records mirror."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from gradcheck.protos import FLOAT_CODES

EDITION = 3
"""The catalogue's edition. It rises with each release that adds cases."""

DEFAULT_OPSET = 18
"""Fixed for good by the format: changing it would change what existing case files mean."""

FLOAT_TYPES = tuple(FLOAT_CODES)
"""The dtypes under test, in the order in which `--quick` prefers them."""

INTEGER_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SIZED, DERIVED = "sized", "derived"
TAGS = ("kink", "edge", "zero", "second-order", "beyond-spec", SIZED, DERIVED)
STATIC, BEYOND = "static", "beyond"
POSE_KINDS = (STATIC, "symbolic", "weights", "only", BEYOND)

BEYOND_ADDED = 3
"""The edition that first asked an engine for its own gradients of `beyond-spec` inputs."""

Wiring = Literal["shared", "summed", "twice"]
"""What `wiring.py` puts around the graph of a derived case."""


class AnyCase(Protocol):
    """What the suite needs to list and select a case, of whatever kind, without building it."""

    @property
    def op(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def opset(self) -> int: ...
    @property
    def added(self) -> int: ...
    @property
    def dtypes(self) -> tuple[str, ...]: ...
    @property
    def imports(self) -> tuple[str, ...]: ...

    def poses(self, native: bool = False) -> tuple[str, ...]:
        """The poses to run. `native` asks for those on which an engine's own gradients are scored."""

    def edition(self, pose: str) -> int:
        """The catalogue's edition that first had this pose of the case."""


def case_id(case: AnyCase, dtype: str, pose: str = STATIC) -> str:
    """`Op/name/dtype`, then the pose unless it is the static one."""
    stem = f"{case.op}/{case.name}/{dtype}"
    return stem if pose == STATIC else f"{stem}/{pose}"


def pose_kind(pose: str) -> str:
    """Which of `POSE_KINDS` a pose is."""
    return pose.partition("-")[0]


@dataclass(frozen=True)
class TensorSpec:
    """How to get one input or constant: from `values`, from `file`, or else by drawing it."""

    shape: tuple[int, ...] | None = None
    type: str | None = None
    """None stands for the dtype under test."""
    domain: str | None = None
    range: tuple[float, float] | None = None
    scale: float = 1.0
    values: Any = None
    """A number, nested lists of numbers, or an array."""
    file: Path | None = None
    frozen: bool = False
    beyond_spec: bool = False
    symbolic: tuple[int | str, ...] | bool | None = None

    @property
    def is_float(self) -> bool:
        return self.type is None or self.type in FLOAT_TYPES

    @property
    def is_drawn(self) -> bool:
        return self.values is None and self.file is None

    @property
    def varies_in_shape(self) -> bool:
        """Whether the symbolic pose hides any of its sizes."""
        if isinstance(self.symbolic, tuple):
            return any(isinstance(size, str) for size in self.symbolic)
        if self.shape == ():
            return False
        if self.symbolic is not None:
            return self.symbolic
        # An integer vector is often a shape or a list of axes, whose length decides a rank.
        return not (self.type in INTEGER_TYPES and len(self.shape or ()) == 1)


@dataclass(frozen=True)
class Case:
    """One graph with its inputs, before it is expanded over dtypes and poses."""

    op: str
    name: str
    inputs: Mapping[str, TensorSpec]
    wrt: tuple[str, ...]
    graph: str | None = None
    """Nodes in ONNX text syntax. A case has either this or `model`."""
    model: str | Path | bytes | None = field(default=None, repr=False)
    """A whole model: as text, as the path of a file, or serialized."""
    constants: Mapping[str, TensorSpec] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    opset: int = DEFAULT_OPSET
    dtypes: tuple[str, ...] = FLOAT_TYPES
    pose_kinds: tuple[str, ...] = POSE_KINDS
    tags: frozenset[str] = frozenset()
    why: str = ""
    added: int = 1
    stored: tuple[str, ...] = ()
    """The inputs that its file names as weights."""
    weights_added: int = 1
    """The edition that gave it the `weights` pose, if that came later than the case."""
    min_onnx: str | None = None
    """The first release of onnx that accepts the graph, where its opset does not tell."""
    imports: tuple[str, ...] = ()
    """Modules that register the case's own operators: names, or paths of files beside the case file."""
    wiring: Wiring | None = None
    path: Path | None = field(default=None, compare=False)

    @property
    def order(self) -> int:
        return 2 if "second-order" in self.tags else 1

    @property
    def weights(self) -> tuple[str, ...]:
        """The inputs that the `weights` pose turns into initializers: unless named, all but the first."""
        return self.stored or tuple(self.inputs)[1:]

    @property
    def beyond_spec(self) -> tuple[str, ...]:
        """The values in `wrt` whose gradients ONNX does not ask of an engine."""
        if "beyond-spec" in self.tags:
            return self.wrt
        return tuple(name for name in self.wrt if name in self.inputs and self.inputs[name].beyond_spec)

    @property
    def shared(self) -> tuple[str, ...]:
        """The inputs that its wiring gives other readers: those that ONNX asks about, if there are any."""
        return (self.scored(native=True) or self.wrt) if self.wiring == "shared" else ()

    def edition(self, pose: str) -> int:
        return max(self.added, {"weights": self.weights_added, BEYOND: BEYOND_ADDED}.get(pose_kind(pose), 1))

    def order_in(self, pose: str) -> int:
        """The highest derivative that a pose asks for."""
        return 1 if pose_kind(pose) == BEYOND else self.order

    def optional(self, pose: str) -> tuple[str, ...]:
        """The values whose gradients this pose asks for, and an engine need not have."""
        asked = self.scored(pose) if pose_kind(pose) == BEYOND else ()
        return tuple(name for name in asked if name in self.beyond_spec)

    def scored(self, pose: str = STATIC, native: bool = False) -> tuple[str, ...]:
        """The values whose gradients are judged in this pose."""
        kind, _, alone = pose.partition("-")
        names = (alone,) if alone else self.wrt
        if not native or kind == BEYOND:
            return names
        return tuple(name for name in names if name not in self.beyond_spec)

    def poses(self, native: bool = False) -> tuple[str, ...]:
        """The poses to run, without any that would repeat the static one."""
        scored = self.scored(STATIC, native)
        if not scored:
            return ()
        poses = [STATIC]
        if "symbolic" in self.pose_kinds and any(t.varies_in_shape for t in self.inputs.values()):
            poses.append("symbolic")
        if "weights" in self.pose_kinds and self.weights:
            poses.append("weights")
        if "only" in self.pose_kinds and len(scored) > 1:
            poses.extend(f"only-{name}" for name in scored)
        return tuple(poses)

    def beyond_poses(self) -> tuple[str, ...]:
        """The further poses of native and forward mode: every gradient at once, then each optional one."""
        names = self.beyond_spec
        # Beside another reader's gradient, one that is absent would look wrong.
        if not names or not set(names).isdisjoint(self.shared):
            return ()
        return (BEYOND, *(f"{BEYOND}-{name}" for name in names)) if len(self.wrt) > 1 else (BEYOND,)
