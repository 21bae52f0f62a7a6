"""The edits of a node's attributes and whole-number inputs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gradcheck.backends.tables import sliding
from gradcheck.catalog import Array, bundled_cases
from gradcheck.protos import default_attributes, find_schema, plain_attribute, remove_attribute, used_names
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.candidate import Candidate, Edit, edited, without_outputs
from gradcheck.suite.causes.requirements import Kind, Requirement

_PLAINLY_ONE = ("strides", "dilations", "group", "steps")
_PLAINLY_ZERO = ("pads", "output_padding", "starts")
_PER_SPATIAL_AXIS = ("strides", "dilations", "kernel_shape")
# The values to try for a flag or an axis.
_SMALL_INTEGERS = (0, 1, -1)


def edits(candidate: Candidate) -> Iterator[Edit]:
    for index in candidate.subjects:
        yield from _attributes(candidate, index)
    yield from _integers(candidate)


def rewrites(candidate: Candidate) -> Iterator[Candidate]:
    """The same function with its pads written out, so that both spellings of a fault meet."""
    for index, node in candidate.subjects.items():
        given = {attribute.name: plain_attribute(attribute) for attribute in node.attribute}
        if given.get("auto_pad", "").startswith("SAME") and node.op_type != "ConvTranspose":
            geometry = {name: given[name] for name in ("auto_pad", *_PER_SPATIAL_AXIS) if name in given}
            with suppress(KeyError, IndexError, NotImplementedError):  # Its inputs are computed.
                geometry.setdefault("kernel_shape", candidate.values[node.input[:2][-1]].shape[2:])
                windows = sliding(candidate.values[node.input[0]], **geometry)
                copy, changed = edited(candidate, index)
                remove_attribute(changed, "auto_pad")
                changed.attribute.append(helper.make_attribute("pads", windows.before + windows.after))
                yield copy


def choices(candidate: Candidate, *, at_default: bool) -> Iterator[Edit]:
    """Other values for each flag, axis or word: those that are at their default, or else the others."""
    for index, node in candidate.subjects.items():
        defaults = default_attributes(node.op_type, candidate.opset, node.domain)
        given = {attribute.name: plain_attribute(attribute) for attribute in node.attribute}
        for name, value in {**defaults, **given}.items():
            if (
                (value == defaults.get(name)) == at_default
                and isinstance(value, int | str)
                and name != "auto_pad"
            ):
                known = _SMALL_INTEGERS if isinstance(value, int) else _words_for(node.op_type, name)
                others = [other for other in known if other != value and (other != -1 or "axis" in name)]
                requirement = Requirement(Kind.SETTING, name, spelled(value))
                yield Edit(requirement, partial(_with_attribute, candidate, index, name, others))


def omissions(candidate: Candidate) -> Iterator[Edit]:
    """Each absent attribute with its default written out, for an engine that assumes another."""
    for index, node in candidate.subjects.items():
        given = {attribute.name for attribute in node.attribute}
        for name, value in default_attributes(node.op_type, candidate.opset, node.domain).items():
            if name not in given:
                written = partial(_with_attribute, candidate, index, name, [value])
                yield Edit(Requirement(Kind.LEFT_OUT, name), written)


@cache
def _words_for(op: str, attribute: str) -> list[str]:
    """The schemas list them only in prose, and the bundled cases use them all."""
    graphs = " ".join(case.graph or "" for case in bundled_cases() if case.op == op)
    return list(dict.fromkeys(re.findall(rf'\b{attribute} = "(\w+)"', graphs)))


def _attributes(candidate: Candidate, index: int) -> Iterator[Edit]:
    node = candidate.nodes[index]
    schema = find_schema(node.op_type, candidate.opset, node.domain)
    defaults = default_attributes(node.op_type, candidate.opset, node.domain)
    for attribute in node.attribute:
        name, value = attribute.name, plain_attribute(attribute)
        if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            continue
        if not (schema and name in schema.attributes and schema.attributes[name].required):
            is_default = value == defaults.get(name)
            requirement = Requirement(Kind.WRITTEN_OUT, name) if is_default else presence(name, value)
            yield Edit(requirement, partial(_with_attribute, candidate, index, name, [None]), refit=True)
        if attribute.type in (attribute.INT, attribute.INTS):
            for requirement, others in _plainer(candidate, name, np.array(value, np.int64)):
                values = [other.tolist() for other in others]
                yield Edit(requirement, partial(_with_attribute, candidate, index, name, values), refit=True)


def presence(name: str, value: Any) -> Requirement:
    """That an optional attribute or setting is given."""
    if not np.size(value):
        return Requirement(Kind.EMPTY_SETTING, name)
    if name in _PLAINLY_ONE and np.min(value) > 0:
        return Requirement(Kind.ABOVE_ONE if np.max(value) > 1 else Kind.WRITTEN_OUT, name)
    if name in _PLAINLY_ZERO:
        return Requirement(Kind.NONZERO if np.any(value) else Kind.WRITTEN_OUT, name)
    return Requirement(Kind.SETTING, name, spelled(value))


def _integers(candidate: Candidate) -> Iterator[Edit]:
    for name, value in candidate.values.items():
        if value.dtype.kind != "i":
            continue
        formal = candidate.formal_name(name)
        found = list(_plainer(candidate, formal, value))
        if formal.lower().endswith(("indices", "ids")):
            found += _distinct(candidate, name, formal)
        if formal in _PLAINLY_ONE and np.abs(value).max(initial=0) > 1:
            found.append((Requirement(Kind.ABOVE_ONE, formal), [np.sign(value)]))
        for requirement, others in found:
            changes = [{name: other} for other in others]
            if requirement == Requirement(Kind.NEGATIVE, "steps"):
                changes = [_forwards(candidate, name)]
            yield Edit(requirement, partial(map, partial(shapes.with_values, candidate), changes), refit=True)
        if name not in candidate.constants:
            fixed = replace(
                candidate, constants=candidate.constants | {name}, stored=candidate.stored - {name}
            )
            yield Edit(Requirement(Kind.RUN_TIME, formal), partial(list, [fixed]))


def _distinct(candidate: Candidate, name: str, formal: str) -> Iterator[tuple[Requirement, list[Array]]]:
    """If some indices name one place twice: others that do not."""
    indices, node = candidate.values[name], next(node for node in candidate.nodes if name in used_names(node))
    counted = np.arange(indices.size).reshape(indices.shape)
    if node.op_type.endswith("Elements") and indices.ndim:
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        is_repeated = (np.diff(np.sort(indices, axis), axis=axis) == 0).any()
        others = [np.indices(indices.shape)[axis]]
    elif node.op_type.endswith("ND") and indices.size:
        rows = indices.reshape(-1, indices.shape[-1])
        is_repeated = len(np.unique(rows, axis=0)) < len(rows)
        others = [np.where(counted % rows.shape[1], 0, counted // rows.shape[1])]
    else:
        is_repeated, others = len(np.unique(indices)) < indices.size, [counted, np.unique(indices)]
    if is_repeated:
        yield Requirement(Kind.REPEATED, formal), others


def _forwards(candidate: Candidate, steps: str) -> dict[str, Array]:
    """A Slice that runs from the second element to the last wherever it ran backwards."""
    ends = {"starts": 1, "ends": np.iinfo(np.int32).max}
    backwards = candidate.values[steps] < 0
    return {steps: np.abs(candidate.values[steps])} | {
        name: np.where(backwards, ends[formal], candidate.values[name])
        for name, formal in candidate.settings.items()
        if formal in ends
    }


def _plainer(candidate: Candidate, name: str, value: Array) -> Iterator[tuple[Requirement, list[Array]]]:
    """What is special about some whole numbers, each with values that lack just that."""
    if (value < 0).any():
        yield Requirement(Kind.NEGATIVE, name), _from_the_start(candidate, name, value)
        return
    if name == "pads" and value.ndim == 1 and value.size % 2 == 0:
        starts, ends = value.reshape(2, -1)
        if (starts != ends).any():
            even = [np.tile(pick(starts, ends), 2) for pick in (np.maximum, np.minimum)]
            yield Requirement(Kind.ASYMMETRIC, name), even
    if name in _PER_SPATIAL_AXIS and len(set(value.ravel())) > 1:
        yield Requirement(Kind.UNEQUAL, name), [np.full_like(value, pick(value)) for pick in (np.max, np.min)]
    if name == "axes" and value.ndim == 1:
        if value.size > 1:
            yield Requirement(Kind.SEVERAL, name), [value[:1]]
        if (np.sort(value) != value).any():
            yield Requirement(Kind.UNSORTED, name), [np.sort(value)]
        if (value != np.arange(value.size)).any():
            yield Requirement(Kind.NOT_LEADING, name), [np.arange(value.size)]


def _from_the_start(candidate: Candidate, name: str, value: Array) -> list[Array]:
    """Negative numbers as they would count from the start of the axes, or of an axis."""
    lengths: Sequence[int] = sorted(set(shapes.axes_of(candidate).values()), reverse=True)
    if name.startswith("ax") or name.endswith(("axis", "axes")):
        lengths = [x.ndim + more for x in list(candidate.values.values())[:1] for more in (0, value.size)]
    elif name == "pads":
        lengths = []
    shifted = [np.where(value < 0, value + length, value) for length in lengths]
    return [*(other for other in shifted if (other >= 0).all()), np.maximum(value, 0), np.abs(value)]


def spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(spelled, value))}]"
    if isinstance(value, onnx.TensorProto):
        return "a tensor"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _with_attribute(
    candidate: Candidate, index: int, name: str, values: Sequence[Any]
) -> Iterator[Candidate]:
    for value in values:
        copy, node = edited(candidate, index)
        remove_attribute(node, name)
        if value is not None:
            node.attribute.append(helper.make_attribute(name, value))
        yield copy
        if len(node.output) > 1 and not copy.check:  # Some outputs exist only in one mode.
            copy, node = edited(without_outputs(copy, set(node.output[1:])), index)
            del node.output[1:]
            yield copy
