"""Reading case files. Nothing here builds a model, so listing the whole catalogue is quick."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import onnx

from gradcheck.catalog import schemas
from gradcheck.catalog.case import DEFAULT_OPSET, FLOAT_TYPES, POSE_KINDS, TAGS, Case, TensorSpec
from gradcheck.catalog.reading import parse_dtype, read_toml
from gradcheck.catalog.tensors import fits, read_constant, read_input, side_file
from gradcheck.catalog.variants import variants
from gradcheck.errors import InputError
from gradcheck.graph import load_model
from gradcheck.phrases import suggestion
from gradcheck.validation import Table, Words, check_keys, choose, convert, located, words

FORMAT = 1

_NAME = re.compile(r"\w[\w.+-]*")
_STATED_OP = re.compile(r'^op = "(.*)"$', re.MULTILINE)
_HEADER_OPSET = re.compile(r'opset_import\s*:\s*\[[^\]]*?"(?:ai\.onnx)?"\s*:\s*(\d+)')


class _Weights(Table, frozen=True):
    inputs: Words = []
    added: int = 1


class _CaseFile(Table, frozen=True):
    case: list[dict[str, Any]]
    """Each is a `_CaseTable` once its variables have their values."""
    sizes: list[dict[str, Any]] = []
    op: str | None = None
    imports: Words = []
    weights: Words | dict[str, Any] = []
    format: int = FORMAT


class _CaseTable(Table, frozen=True):
    name: str
    why: str = ""
    graph: str | None = None
    model: str | None = None
    inputs: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    outputs: Words = []
    wrt: Words | None = None
    opset: int | None = None
    dtypes: Words | None = None
    poses: Words | None = None
    tags: Words = []
    added: int = 1
    min_onnx: str | None = None
    each: dict[str, Any] = {}


@cache
def bundled_cases(op: str | None = None) -> tuple[Case, ...]:
    """The catalogue that ships with gradcheck, or its cases for one of the `bundled_operators()`."""
    if op is None:
        return tuple(case for name in bundled_operators() for case in bundled_cases(name))
    documents = bundled_documents(op).items()
    return _distinct(case for path, document in documents for case in _cases_in(document, path, trusted=True))


@cache
def bundled_documents(op: str) -> dict[Path, dict[str, Any]]:
    """An operator's case files, parsed once for its cases and its sizes."""
    return {path: read_toml(path) for path in _bundled_files()[op]}


def bundled_operators() -> list[str]:
    """Those that have bundled cases, found without parsing any."""
    return sorted(_bundled_files())


@cache
def _bundled_files() -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in _case_files(Path(str(resources.files("gradcheck.cases")))):
        stated = _STATED_OP.search(path.read_text("utf-8"))
        files.setdefault(stated[1] if stated else path.stem, []).append(path)
    return files


def read_cases(path: Path | str) -> tuple[Case, ...]:
    """The cases of one file, or of every case file in and below a folder."""
    path = Path(path)
    files = _case_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"there are no case files (*.toml) in {path}")
    return _distinct(case for file in files for case in read_case_file(file))


def read_case_file(path: Path, *, trusted: bool = False) -> list[Case]:
    """In a `trusted` file, an operator that the installed onnx lacks is a newer one, not a typo."""
    return _cases_in(read_toml(path), path, trusted)


def _cases_in(document: dict[str, Any], path: Path, trusted: bool) -> list[Case]:
    with located(path):
        if (version := convert(document.get("format", FORMAT), int, "format")) != FORMAT:
            raise InputError(f"this gradcheck reads case format {FORMAT}, not {version}. Upgrade it.")
        tables = document.get("case")
        file = convert(document | {"case": tables if isinstance(tables, list) else []}, _CaseFile)
        op = _name(path.stem if file.op is None else file.op, "op, which defaults to the file's name,")
        imports = tuple(_module(name, path.parent) for name in words(file.imports))
        if not file.case:
            raise InputError("there are no cases: start each with the line [[case]]")
        cases = []
        for number, table in enumerate(file.case, 1):
            with located(f"case {table.get('name', number)!r}"):
                check_keys(table, _CaseTable.__struct_fields__)
                _name(table.get("name"), "name")
                for variant in variants(table):
                    cases.append(_case(convert(variant, _CaseTable), op, imports, path, trusted))
        with located("weights"):
            weights = file.weights if isinstance(file.weights, dict) else {"inputs": file.weights}
            return _with_weights(cases, convert(weights, _Weights))


def _with_weights(cases: list[Case], weights: _Weights) -> list[Case]:
    """Give the `weights` pose to each case that has one of the named inputs, and another left to feed."""
    names, added = words(weights.inputs), weights.added
    present = dict.fromkeys(name for case in cases for name in case.inputs)
    if unknown := [name for name in names if name not in present]:
        raise InputError(f"no case has an input {unknown[0]!r}.{suggestion(unknown[0], present)}")

    def posed(case: Case) -> Case:
        stored = tuple(name for name in case.inputs if name in names)
        had_the_pose = case.added < added and "weights" in case.pose_kinds  # so its id keeps its meaning
        if had_the_pose or len(stored) in (0, len(case.inputs)):
            return case
        kinds = tuple(dict.fromkeys((*case.pose_kinds, "weights")))
        return replace(case, pose_kinds=kinds, stored=stored, weights_added=added)

    return [posed(case) for case in cases]


def _case(table: _CaseTable, op: str, imports: tuple[str, ...], path: Path, trusted: bool) -> Case:
    if (table.graph is None) == (table.model is None):
        raise InputError("needs either graph (nodes only) or model (a whole model)")
    inputs = _tensors(table.inputs, "inputs", read_input, path.parent)
    constants = _tensors(table.constants, "constants", read_constant, path.parent)
    if both := inputs.keys() & constants.keys():
        raise InputError(f"{min(both)} is both an input and a constant")
    floats = [name for name, tensor in inputs.items() if tensor.is_float and not tensor.frozen]
    wrt = words(floats if table.wrt is None else table.wrt)
    if not wrt:
        raise InputError("has no float input to differentiate. Literal floats need a decimal point.")
    for name in wrt:
        if name in constants or (name in inputs and name not in floats):
            raise InputError(f"wrt names {name}, which is constant, frozen or not a float")

    text = table.graph or table.model or ""
    file = side_file(text, path.parent) if table.model and text.endswith(".onnx") else None
    if file:
        text = _outline(load_model(file))
    operators = schemas.operators_in(text)
    header = _HEADER_OPSET.search(text) if table.model else None
    opset = _opset(int(header[1]) if header and table.opset is None else table.opset, operators, trusted)
    if header and opset != int(header[1]):
        raise InputError(f"opset is {opset}, but the model imports {header[1]}. Write $opset in its header.")
    if table.dtypes is not None:
        chosen = {parse_dtype(word) for word in words(table.dtypes)}
    else:
        tensors = (*inputs.values(), *constants.values())
        chosen = {t for t in schemas.allowed_dtypes(operators, opset) if all(fits(x, t) for x in tensors)}
    if not chosen:
        raise InputError("no dtype is left to test: name some in dtypes")
    return Case(
        op=op,
        name=_name(table.name, "name"),
        inputs=inputs,
        wrt=wrt,
        graph=table.graph,
        model=file or table.model,
        constants=constants,
        outputs=words(table.outputs),
        opset=opset,
        dtypes=tuple(dtype for dtype in FLOAT_TYPES if dtype in chosen),
        pose_kinds=POSE_KINDS if table.poses is None else _choices(table.poses, POSE_KINDS, "pose"),
        tags=frozenset(_choices(table.tags, TAGS, "tag")),
        why=table.why,
        added=table.added,
        min_onnx=None if table.min_onnx is None else _release(table.min_onnx),
        imports=imports,
        path=path,
    )


def _opset(opset: int | None, operators: frozenset[str], trusted: bool) -> int:
    if opset is not None and not 0 < opset < 1000:
        raise InputError(f"there is no opset {opset}")
    if opset is not None and opset > schemas.installed_opset():
        return opset
    firsts = {operator: schemas.first_opset(operator) for operator in sorted(operators)}
    for operator, first in firsts.items():
        if first is None and trusted and opset is None:
            return schemas.installed_opset() + 1
        if first is None:
            raise InputError(
                f"unknown operator {operator!r}.{suggestion(operator, schemas.standard_operators())}"
            )
    return opset or max(filter(None, firsts.values()), default=DEFAULT_OPSET)


def _release(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", text):
        raise InputError(f'min_onnx must be a version such as "1.21", not {text!r}')
    return text


def _outline(model: onnx.ModelProto) -> str:
    """A model's header and nodes as text, without its weights."""
    imports = ", ".join(f'"{entry.domain}" : {entry.version}' for entry in model.opset_import)
    calls = "".join(f"_ = {node.op_type}()\n" for node in model.graph.node if not node.domain)
    return f"<opset_import: [{imports}]>\n{calls}"


def _tensors(
    entries: dict[str, Any], key: str, read: Callable[[object, Path], TensorSpec], folder: Path
) -> dict[str, TensorSpec]:
    tensors = {}
    for name, entry in entries.items():
        with located(f"{key}.{name}"):
            tensors[name] = read(entry, folder)
    return tensors


def _choices(written: Words, known: tuple[str, ...], what: str) -> tuple[str, ...]:
    return tuple(choose(word, known, what) for word in words(written))


def _name(value: object, what: str) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        found = "it is missing" if value is None else f"found {value!r}"
        raise InputError(
            f"{what} must be letters, digits and - _ . + without spaces, as it is part of ids; {found}"
        )
    return value


def _module(name: str, folder: Path) -> str:
    """The path of the module if it lies beside the case file, otherwise its name."""
    if name.endswith(".py"):
        return str(side_file(name, folder))
    beside = folder / f"{name}.py"
    return str(beside.resolve()) if beside.is_file() else name


def _case_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() == ".toml"
        and path.is_file()
        and not path.name.endswith(("gradcheck.toml", "pyproject.toml"))
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _distinct(cases: Iterable[Case]) -> tuple[Case, ...]:
    found: dict[tuple[str, str], Case] = {}
    for case in cases:
        if (first := found.setdefault((case.op, case.name), case)) is not case:
            also = "" if first.path == case.path else f", first in {first.path}"
            raise InputError(f"{case.path}: the case {case.op}/{case.name} is defined twice{also}")
    return tuple(sorted(found.values(), key=lambda case: case.op))
