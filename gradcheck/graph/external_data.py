"""Loading the weights that a model keeps in other files.

onnx's own loader overlooks `training_info` and sparse tensors, and refuses every link.
"""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo

from gradcheck import ledger
from gradcheck.errors import InputError
from gradcheck.protos import all_nodes, subgraphs


def load_external_data(model: ModelProto, path: Path) -> None:
    """Put into the model, which was read from `path`, the data of each of its external tensors."""
    locate = cache(lambda location: _data_file(path, location))
    try:
        for tensor in _tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                info = ExternalDataInfo(tensor)
                tensor.raw_data = _read(locate(info.location), info, tensor.name)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot load the external data of {path}: {error}") from None


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    graphs = [model.graph]
    graphs += [graph for info in model.training_info for graph in (info.algorithm, info.initialization)]
    nodes = list(all_nodes(*graphs, *model.functions))
    graphs += [graph for node in nodes for graph in subgraphs(node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _data_file(model: Path, location: str) -> Path:
    """A model from a stranger must not be able to read just any file, by its name or through a link."""
    if Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == (os.pardir,):
        raise ValueError(f"{location!r} is outside the model's folder")
    file = model.parent / location
    real = Path(os.path.realpath(file))
    if not any(real.is_relative_to(folder) for folder in _own_folders(model)):
        raise ValueError(f"{file} is a link to {real}, which is outside the model's folder")
    if not real.is_file():
        raise ValueError(f"there is no file {file}")
    ledger.enter_input(file)
    return file


def _own_folders(model: Path) -> list[Path]:
    """The model's folder and, if the model is itself a link, the store that it leads to."""
    folders = [model.parent.resolve()]
    if model.is_symlink():
        store = (model.parent / model.readlink()).parent.resolve()
        folders += [store, model.resolve().parent]
        if store.name == "blobs":  # The Hugging Face cache links a repository's blobs on to shared ones.
            folders.append(store.parent.parent / "blobs")
    return folders


def _read(file: Path, info: ExternalDataInfo, name: str) -> bytes:
    size, start = file.stat().st_size, info.offset or 0
    end = size if info.length is None else start + info.length
    if not 0 <= start <= end <= size:
        raise ValueError(f"{name!r} is at bytes {start:,} to {end:,} of {file}, which has {size:,}")
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(end - start)
