"""IREE: its ONNX importer and its compiler, for this processor and the shapes of each run."""

from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np
import onnx
from iree import compiler, runtime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from gradcheck.backends.adapters.common import (
    Prepared,
    per_shape,
    refusals,
    require_numpy_tensors,
    with_static_shapes,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import copy_of

_FLAGS = ("--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false")
_MISSING = ("failed to legalize operation 'torch.operator'",)  # an ONNX node for which it has no pattern

_SCRIPT = """\
from iree import compiler, runtime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
module = info.create_module(context=ir.Context()).operation
onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
flags = {flags}
text = module.get_asm()
code = compiler.compile_str(text, target_backends=["llvm-cpu"], input_type="onnx", extra_args=flags)
loaded = runtime.load_vm_flatbuffer(code, driver="local-sync")


def run(inputs):
    results = loaded["main"](*inputs.values())
    return [np.array(y.to_host()) for y in (results if isinstance(results, tuple) else [results])]
"""


class Iree:
    version = version("iree-base-compiler")

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        require_numpy_tensors(model)
        return per_shape(model, _build)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model = with_static_shapes(call.model, call.inputs)
        model.graph.name = "main"
        return Excerpt(_SCRIPT.format(flags=list(_FLAGS)), model, call.inputs)


def _build(model: onnx.ModelProto) -> Callable[[Sequence[RuntimeValue]], list[RuntimeValue]]:
    model = copy_of(model)
    model.graph.name = "main"
    with refusals(*_MISSING):
        info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
        module = info.create_module(context=ir.Context()).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        try:
            code = compiler.compile_str(
                module.get_asm(), target_backends=["llvm-cpu"], input_type="onnx", extra_args=list(_FLAGS)
            )
        except compiler.CompilerToolError as error:  # The rest is the command line, with paths.
            raise RuntimeError(
                str(error).partition("Diagnostics:")[2].partition("Invoked with")[0].strip()
            ) from None
    loaded = runtime.load_vm_flatbuffer(code, driver="local-sync")

    def run(inputs: Sequence[RuntimeValue]) -> list[RuntimeValue]:
        results = loaded["main"](*inputs)
        return [
            np.array(result.to_host()) for result in (results if isinstance(results, tuple) else [results])
        ]

    return run
