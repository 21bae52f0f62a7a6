"""Writing case files, so that a failure found by fuzzing or inside a real model can be run again."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gradcheck.backends.weights import as_inputs
from gradcheck.catalog.case import DEFAULT_OPSET, FLOAT_TYPES, POSE_KINDS, TAGS, Case, TensorSpec
from gradcheck.catalog.values import Array
from gradcheck.errors import InputError
from gradcheck.graph import check_room_beside, write_together
from gradcheck.protos import opsets_of

MAX_LITERAL_ELEMENTS = 256
"""About a screen of numbers. Larger tensors go in a file beside the case file."""

MAX_TEXT_BYTES = 8192
"""A model larger than this, serialized, is no longer read by eye, and goes in a file too."""

_SideFiles = dict[Path, bytes]


def case_from_model(
    model: onnx.ModelProto,
    inputs: Mapping[str, Array],
    wrt: Sequence[str],
    *,
    op: str,
    name: str,
    why: str = "",
    tags: Iterable[str] = (),
) -> Case:
    """A case that holds exactly this model at exactly these inputs. `wrt` may name initializers."""
    if others := [key for key, value in inputs.items() if value is None or isinstance(value, list)]:
        raise InputError(f"a case's inputs are arrays, and {others[0]} is a sequence or an empty optional")
    copy, stored = as_inputs(model, {*wrt, *inputs})
    arrays = {key: np.asarray(value) for key, value in inputs.items()}
    arrays |= {key: value for key, value in stored.items() if key not in inputs}
    types = [arrays[key].dtype.name for key in (*wrt, *arrays) if key in arrays]
    dtype = next((kind for kind in types if kind in FLOAT_TYPES), None)
    if dtype is None:
        raise InputError("a case needs a float input")
    tensors = {
        key: TensorSpec(value.shape, None if value.dtype.name == dtype else value.dtype.name, values=value)
        for key, value in arrays.items()
    }
    return Case(
        op=op,
        name=name,
        inputs=tensors,
        wrt=tuple(wrt),
        model=copy.SerializeToString(),
        opset=opsets_of(copy).get("", DEFAULT_OPSET),
        dtypes=(dtype,),
        tags=frozenset(tags),
        why=why,
    )


def write_cases(path: Path | str, cases: Sequence[Case]) -> None:
    """Write cases of one operator to `path`, and their large tensors and models to files beside it."""
    path = Path(path)
    if len({case.op for case in cases}) != 1:
        raise InputError("a case file holds one or more cases of a single operator")
    import tomlkit  # Every run imports this module, and few write a case.

    document = tomlkit.document()
    sides: _SideFiles = {}
    if cases[0].op != path.stem:
        document["op"] = cases[0].op
    if imports := list(dict.fromkeys(module for case in cases for module in case.imports)):
        document["imports"] = [
            _bring(Path(m), path.parent, sides) if m.endswith(".py") else m for m in imports
        ]
    if stored := list(dict.fromkeys(name for case in cases for name in case.stored)):
        document["weights"] = stored
    document["case"] = [_table(case, path.with_name(f"{path.stem}.{case.name}"), sides) for case in cases]
    if sides:
        check_room_beside(path, "its large tensors and models")
    write_together({**sides, path: tomlkit.dumps(document)})


def _table(case: Case, stem: Path, sides: _SideFiles) -> dict[str, Any]:
    table: dict[str, Any] = {"name": case.name, "why": case.why}
    if case.graph is not None:
        table["graph"] = _text(case.graph)
    else:
        table["model"] = _model(case, stem, sides)
    floats = tuple(name for name, tensor in case.inputs.items() if tensor.is_float and not tensor.frozen)
    table |= {
        "opset": case.opset,
        "dtypes": list(case.dtypes),
        "outputs": list(case.outputs),
        "wrt": list(case.wrt) if case.wrt != floats else None,
        "poses": [*case.pose_kinds] or ["static"] if case.pose_kinds != POSE_KINDS else None,
        "tags": [tag for tag in TAGS if tag in case.tags],
        "added": case.added if case.added != 1 else None,
        "min_onnx": case.min_onnx,
    }
    for key, tensors in (("inputs", case.inputs), ("constants", case.constants)):
        table[key] = {
            name: _tensor(tensor, stem.with_name(f"{stem.name}.{key}{position}.npy"), sides)
            for position, (name, tensor) in enumerate(tensors.items())
        }
    return {key: value for key, value in table.items() if value}


def _model(case: Case, stem: Path, sides: _SideFiles) -> Any:
    if isinstance(case.model, str):
        return _text(case.model)
    if isinstance(case.model, Path):
        return _bring(case.model, stem.parent, sides)
    assert case.model is not None
    text = len(case.model) <= MAX_TEXT_BYTES and faithful_text(onnx.load_from_string(case.model))
    if text and "$" not in text:
        return _text(text)
    file = stem.with_name(f"{stem.name}.onnx")
    sides[file] = case.model
    return file.name


def faithful_text(model: onnx.ModelProto, text: str = "") -> str | None:
    """The model as text, unless reading that back would lose digits or trip over a name.

    `text` is what another version of onnx has printed.
    """
    try:
        own = onnx.printer.to_text(model)
        again = onnx.parser.parse_model(text or own)
    except (onnx.parser.ParseError, ValueError, TypeError, RuntimeError):
        return None
    return text or own if onnx.printer.to_text(again) == own and _numbers(again) == _numbers(model) else None


def _numbers(message: Any) -> list[Any]:
    """Every float attribute and stored tensor below a protobuf message, however the tensor is stored."""
    if isinstance(message, onnx.TensorProto):
        return [onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(message)).SerializeToString()]
    found = [message.f, *message.floats] if isinstance(message, onnx.AttributeProto) else []
    for descriptor, value in message.ListFields():
        if descriptor.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                found += _numbers(child)
    return found


def _tensor(tensor: TensorSpec, side: Path, sides: _SideFiles) -> Any:
    fields: dict[str, Any] = {"shape": None if tensor.shape is None else list(tensor.shape)}
    if tensor.file:
        fields["file"] = _bring(tensor.file, side.parent, sides)
    elif tensor.values is not None:
        values = np.asarray(tensor.values)
        exact = values.astype(np.float64) if tensor.is_float else values
        if values.size > MAX_LITERAL_ELEMENTS:
            buffer = io.BytesIO()
            np.save(buffer, values.astype(np.float32) if values.dtype.name == "bfloat16" else values)
            sides[side] = buffer.getvalue()
            fields["file"] = side.name
        else:
            fields["values"] = exact.tolist()
            if values.size and values.shape == tensor.shape:
                del fields["shape"]
    fields |= {
        "type": tensor.type,
        "domain": tensor.domain,
        "range": tensor.range and list(tensor.range),
        "scale": tensor.scale if tensor.scale != 1 else None,
        "frozen": tensor.frozen or None,
        "tags": ["beyond-spec"] if tensor.beyond_spec else None,
        "symbolic": list(tensor.symbolic) if isinstance(tensor.symbolic, tuple) else tensor.symbolic,
    }
    import tomlkit

    table = tomlkit.inline_table()
    table.update({key: value for key, value in fields.items() if value is not None})
    return table


def _text(text: str) -> Any:
    import tomlkit

    return tomlkit.string(text, multiline="\n" in text, literal=text.isascii() and "'" not in text)


def _bring(file: Path, folder: Path, sides: _SideFiles) -> str:
    """Copy a file that a case needs into the folder that the case is written to."""
    if (folder / file.name).resolve() != file.resolve():
        sides[folder / file.name] = file.read_bytes()
    return file.name
