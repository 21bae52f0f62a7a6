"""What is known about one answer, before anything is decided."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx

from gradcheck.check.problem import Problem
from gradcheck.numeric import Array, Comparison, Discrepancy, Excuse, State
from gradcheck.result import Condition, Result, SecondRun

Role = Literal["output", "gradient", "tangent", "state"]


@dataclass(frozen=True)
class Malformed:
    """A tensor of the answer that is missing, or has the wrong shape or type."""

    role: Role
    name: str
    reason: Literal["missing", "shape", "dtype"]
    expected: object = None
    given: object = None
    """A shape as a tuple, a dtype, or words."""


@dataclass(frozen=True)
class Culprit:
    """A node with a wrong gradient."""

    node: onnx.NodeProto
    result: Result
    reproduced: bool
    """Whether it fails as a model of its own, as opposed to only inside its graph."""
    within: tuple[onnx.NodeProto, ...] = ()
    """The nodes whose subgraphs or functions hold it, innermost first."""
    alone: Problem | None = None
    """If it was reproduced: that model, at the node's real inputs."""


@dataclass(frozen=True)
class NodeEvidence:
    """What the nodes showed, each at its real inputs."""

    culprit: Culprit | None = None
    chain: Comparison | None = None
    """If every link of the backend's own chain rule was seen to be right: the counts of the last ones."""
    links_hold: bool = False
    """Whether none of those links was seen to be wrong, so that the chain rule itself loses the gradient."""
    branches_explain: bool = False
    """Whether each node passes alone, and branches that rounding or ties decide may explain the whole."""


@dataclass(frozen=True)
class Evidence:
    invalid: str | None = None
    """Why the question has no fixed answer, or the oracle has none."""
    refusal: Exception | None = None
    """What the backend raised in place of an answer."""
    malformed: Malformed | None = None
    outputs: tuple[Discrepancy, ...] = ()
    """The outputs that differ."""
    unrelated: tuple[Discrepancy, ...] = ()
    """Those that differ for a cause, and that no gradient in question flows through."""
    gradients: Comparison = field(default_factory=Comparison)
    coarser: Mapping[str, str] = field(default_factory=dict)
    """The gradients that flow through a coarser type than their own, each with that type."""
    may_be_empty: bool = False
    """Whether the question is the shape of a gradient, should it have no elements."""
    nodes: NodeEvidence = field(default_factory=NodeEvidence)
    statistic: Discrepancy | None = None
    """In training: a running statistic that differs."""
    update: Discrepancy | None = None
    """In training: a variable that is not the update by the backend's own gradient."""
    disputed_shape: Excuse | None = None
    """Why the backend's outputs may rightly have other shapes, which the cotangents do not fit."""
    second_run: SecondRun | None = None
    """If the model had run before, and a new one is right: how the earlier inputs differed."""
    refused_other: SecondRun | None = None
    """If the backend refused the other inputs, so that no model ran twice: how those differed."""
    condition: Condition | None = None
    """The way of asking that this is about, if not the ordinary one."""
    order: int = 1
    place: tuple[str, ...] = ()
    """Where in a longer examination it was found, such as `second order`."""
    remark: str = ""
    """What a pass should say of how far it goes."""
    at_unseen_kink: bool = False
    """For a function: whether the fault is at a kink, inside which the chain rule may be at work."""
    arguments: Collection[Literal["rtol", "reference"]] = ()
    """The arguments of `gradcheck()` that a message may advise."""
    outputs_against: Literal["oracle", "reference", "function"] = "oracle"
    """What the outputs that came with the answer were held against."""
    overwritten: str | None = None
    """The words for the cotangent or the argument that the backward wrote into."""
    withheld: tuple[str, ...] = ()
    """The optional gradients that are wrongly absent or all zeros. The rest is about the others."""

    def leaving_out(self, sizes: Mapping[str, int], state: State) -> "Evidence":
        """With further variables of these sizes, all of whose elements are in one state."""
        more = {name: size * (np.arange(len(State)) == state) for name, size in sizes.items()}
        return replace(self, gradients=replace(self.gradients, counts={**self.gradients.counts, **more}))


def wrong_form(role: Role, name: str, like: Array, given: object, dtype: object = None) -> Malformed | None:
    """How a value falls short of being a tensor shaped like another, and of `dtype` if there is one."""
    if not isinstance(given, np.ndarray):
        return Malformed(role, name, "missing")
    if dtype is not None and given.dtype != dtype:
        return Malformed(role, name, "dtype", dtype, given.dtype)
    return None if given.shape == like.shape else Malformed(role, name, "shape", like.shape, given.shape)
