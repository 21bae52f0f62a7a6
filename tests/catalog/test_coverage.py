"""The bundled cases leave no hole. What they must cover is derived from the operators' schemas."""

import itertools
import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import defs

from gradcheck.catalog import Case, bundled_cases, installed_opset, instantiate
from gradcheck.oracle import Evaluator
from gradcheck.protos import all_nodes
from gradcheck.rules import find_rule
from gradcheck.rules.registry import REVIEWED_OPSET

FACTS = tomllib.loads(Path(__file__).with_name("coverage.toml").read_text(encoding="utf-8"))
OLDEST_OPSET = 7
NEWEST_OPSET = min(installed_opset(), REVIEWED_OPSET)
OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
NON_DIFFERENTIABLE = defs.OpSchema.DifferentiationCategory.NonDifferentiable
TEXT = (defs.OpSchema.AttrType.STRING, defs.OpSchema.AttrType.STRINGS)

# Lists whose default the schemas give only in prose: this value along each axis.
FILLED_WITH = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}

# A relative step, and the least relative change that it must make: far above float64's rounding.
STEP, LEAST_CHANGE = 1e-3, 1e-10


@dataclass(frozen=True)
class Call:
    """One node of one case."""

    case: Case
    node: onnx.NodeProto

    @property
    def schema(self):
        return defs.get_schema(self.node.op_type, self.case.opset)

    def value(self, name):
        stated = [attribute for attribute in self.node.attribute if attribute.name == name]
        return plain(stated[0]) if stated else self.default(name)

    def default(self, name):
        return plain(self.schema.attributes[name].default_value) if name in self.schema.attributes else None

    def departs(self, name):
        """Whether an attribute is off its default."""
        value = self.value(name)
        if name in FILLED_WITH and value is not None:
            return any(item != FILLED_WITH[name] for item in value)
        return value != self.default(name)

    def uses(self, side, name):
        """Whether an input or output is present. None if this version has no such parameter."""
        formal = [parameter.name for parameter in getattr(self.schema, f"{side}s")]
        actual = getattr(self.node, side)
        return any(actual[formal.index(name) :][:1]) if name in formal else None

    def integers(self, name):
        """The literal values of an attribute or input."""
        if self.uses("input", name):
            fed = self.node.input[[parameter.name for parameter in self.schema.inputs].index(name)]
            tensor = {**self.case.inputs, **self.case.constants}.get(fed)
            found = tensor and (tensor.range if tensor.is_drawn else tensor.values)
        else:
            found = self.value(name)
        return np.ravel([] if found is None else found)


def plain(attribute):
    if not attribute.type or attribute.ref_attr_name:
        return None
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if isinstance(value, bytes) else value


@cache
def versions():
    """The definitions in force from the oldest opset on, of each operator that has a gradient."""
    found = defaultdict(dict)
    for name in {schema.name for schema in defs.get_all_schemas() if not schema.domain}:
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
            if defs.has(name, opset) and not (schema := defs.get_schema(name, opset)).deprecated:
                found[name][schema.since_version] = schema
    return {
        name: list(schemas.values())
        for name, schemas in sorted(found.items())
        if find_rule(name, NEWEST_OPSET).kind != "none"
    }


@cache
def drawn_cases(op):
    cases = [case for case in bundled_cases() if case.op == op and case.opset <= NEWEST_OPSET]
    return [instantiate(case, case.dtypes[0], avoid_kinks=False) for case in cases]


def calls_of(op):
    """Only an operator's own cases count, so that `--op` selects everything that tests it."""
    return [
        Call(drawn.case, node)
        for drawn in drawn_cases(op)
        for node in all_nodes(drawn.model.graph)
        if node.op_type == op and not node.domain
    ]


def choices(op, name):
    return FACTS["choices"].get(f"{op}.{name}", FACTS["choices"].get(name))


def signature(schema):
    attributes = {name: plain(entry.default_value) for name, entry in schema.attributes.items()}
    return attributes, [p.option for p in schema.inputs], [p.option for p in schema.outputs]


def attribute_demands(op, calls):
    attributes = {name: entry for schema in versions()[op] for name, entry in schema.attributes.items()}
    for name, entry in attributes.items():
        having = [call for call in calls if name in call.schema.attributes]
        yield f"{name} off its default", any(call.departs(name) for call in having)
        if not entry.required:
            yield f"{name} at its default", any(not call.departs(name) for call in having)
        if entry.type in TEXT:
            yield f"the choices of {name} in coverage.toml", choices(op, name) is not None
        taken = {item for call in having for item in np.ravel(call.value(name))} if choices(op, name) else ()
        for choice in choices(op, name) or ():
            if is_documented(op, name, choice):
                yield f"{name} = {choice}", choice in taken


def combination_demands(op, calls):
    """Attributes off their defaults in one node: any two, and any three of a window's."""
    size = 3 if op in FACTS["windows"] else 2
    idle = {hole.removeprefix(f"{op}: ").removesuffix(" off its default") for hole in FACTS["exempt"]}
    groups = {
        group
        for schema in versions()[op]
        for count in range(2, size + 1)
        for group in itertools.combinations(sorted(schema.attributes.keys() - idle), count)
    }
    departing = [{name for name in call.schema.attributes if call.departs(name)} for call in calls]
    excluded = [set(names.split()) for names in FACTS["exclusive"]]
    for group in sorted(groups):
        if not any(names <= set(group) for names in excluded):
            yield " with ".join(group), any(set(group) <= names for names in departing)


def is_documented(op, name, choice):
    texts = (f"{s.attributes[name].description} {s.doc}" for s in versions()[op] if name in s.attributes)
    return any(re.search(rf"\b{choice}\b", text) for text in texts)


def parameter_demands(op, calls):
    for side in ("input", "output"):
        parameters = [p for schema in versions()[op] for p in getattr(schema, f"{side}s")]
        for name in dict.fromkeys(p.name for p in parameters if p.option == OPTIONAL):
            seen = {call.uses(side, name) for call in calls}
            yield f"{side} {name} present", True in seen
            yield f"{side} {name} absent", False in seen
    newest = versions()[op][-1]
    for name in sorted({"axis", "axes", "indices"} & {*newest.attributes, *(p.name for p in newest.inputs)}):
        yield f"negative {name}", any((call.integers(name) < 0).any() for call in calls)


def opset_demands(op, calls):
    """A case in each stretch of opsets between two changes that are more than a new dtype."""
    starts = [max(OLDEST_OPSET, versions()[op][0].since_version)]
    for old, new in itertools.pairwise(versions()[op]):
        if signature(old) != signature(new) or op in FACTS["changes"].get(str(new.since_version), ()):
            starts.append(new.since_version)
    for start, end in itertools.pairwise([*starts, np.inf]):
        span = f"from {start} on" if end == np.inf else f"from {start} to {end - 1}"
        yield f"an opset {span}", any(start <= call.case.opset < end for call in calls)


def holes(op, calls):
    if not calls:
        return {f"{op}: any case"}
    demands = [*attribute_demands(op, calls), *parameter_demands(op, calls), *opset_demands(op, calls)]
    demands += combination_demands(op, calls)
    demands.append(("a symbolic pose", any("symbolic" in call.case.poses() for call in calls)))
    return {f"{op}: {what}" for what, met in demands if not met}


@pytest.mark.parametrize("op", versions())
def test_cases_cover_everything_that_the_schema_allows(op):
    found = holes(op, calls_of(op))
    exempt = {hole for hole in FACTS["exempt"] if hole.startswith(f"{op}:")}
    assert not found - exempt, f"no case has {sorted(found - exempt)}"
    assert not exempt - found, f"exempt, but no longer a hole: {sorted(exempt - found)}"


@pytest.mark.parametrize(
    ("op", "removed", "hole"),
    [
        ("Gemm", lambda call: call.departs("beta"), "beta off its default"),
        ("Gemm", lambda call: call.departs("transA") and call.departs("transB"), "transA with transB"),
        (
            "Conv",
            lambda call: call.departs("group") and call.departs("auto_pad"),
            "auto_pad with group with strides",
        ),
        ("Gemm", lambda call: len(call.node.input) == 2, "input C absent"),
        ("Gemm", lambda call: call.case.opset < 11, "an opset from 7 to 10"),
        ("Gelu", lambda call: call.departs("approximate"), "approximate = tanh"),
        ("Max", lambda call: call.case.opset == 7, "an opset from 7 to 7"),
        ("Concat", lambda call: call.value("axis") < 0, "negative axis"),
        ("Relu", lambda call: True, "any case"),
    ],
)
def test_removing_cases_opens_a_hole(op, removed, hole):
    assert f"{op}: {hole}" in holes(op, [call for call in calls_of(op) if not removed(call)])


@pytest.mark.skipif(installed_opset() < REVIEWED_OPSET, reason="this onnx lacks some of the operators")
def test_stated_facts_agree_with_the_schemas():
    for key, values in FACTS["choices"].items():
        owner, _, name = key.rpartition(".")
        for value in values:
            assert any(is_documented(op, name, value) for op in ([owner] if owner else versions())), key
    for opset, operators in FACTS["changes"].items():
        assert all(defs.get_schema(op, int(opset)).since_version == int(opset) for op in operators)
    for hole, reason in FACTS["exempt"].items():
        assert hole.partition(":")[0] in versions() and reason.endswith(".")


def untagged_beyond_spec(drawn):
    """The scored inputs that only non-differentiable parameters read."""
    categories = defaultdict(set)
    if drawn.case.scored(native=True):
        for node in all_nodes(drawn.model.graph):
            formal = [] if node.domain else defs.get_schema(node.op_type, drawn.case.opset).inputs
            newest = [] if node.domain else defs.get_schema(node.op_type).inputs
            marked = {p.name for p in (*formal, *newest) if p.differentiation_category == NON_DIFFERENTIABLE}
            for index, name in enumerate(node.input):
                categories[name].add(index < len(formal) and formal[index].name in marked)
    return [name for name in drawn.case.scored(native=True) if categories[name] == {True}]


def responds(drawn):
    """Whether any float output changes along a random direction in the values that are differentiated."""
    evaluator, wrt = Evaluator(drawn.model), drawn.case.wrt
    rng = np.random.default_rng(0)
    outputs = [info.name for info in drawn.model.graph.output]
    point = evaluator.run(drawn.inputs, [*wrt, *outputs])
    moved = []
    for name in wrt:
        x = np.asarray(point[name])
        step = STEP * rng.uniform(0.5, 1, x.shape) * np.where((x == 0) | ~np.isfinite(x), 1, x)
        moved.append(np.stack([step, -step]) + (x if name in drawn.inputs else 0))
    floats = [y for y in outputs if isinstance(point[y], np.ndarray) and point[y].dtype.kind == "f"]
    with np.errstate(invalid="ignore"):
        results = evaluator.bind(drawn.inputs, wrt, floats)(moved)
        return any((abs(up - down) > LEAST_CHANGE * abs(up)).any() for up, down in results)


@pytest.mark.parametrize("op", sorted({case.op for case in bundled_cases()}))
def test_tags_tell_the_truth(op):
    for drawn in drawn_cases(op):
        case = drawn.case
        assert "zero" in case.tags or responds(drawn), f"{case.name} has no gradient, and no tag zero"
        assert not untagged_beyond_spec(drawn), f"{case.name} scores what the schema calls non-differentiable"


def test_a_flat_case_and_an_untagged_bound_are_noticed():
    flat, bounded = drawn_cases("Floor")[0], drawn_cases("Clip")[0]
    assert not responds(flat) and responds(bounded)
    inputs = {name: replace(tensor, beyond_spec=False) for name, tensor in bounded.case.inputs.items()}
    assert untagged_beyond_spec(replace(bounded, case=replace(bounded.case, inputs=inputs))) == [
        "low",
        "high",
    ]
