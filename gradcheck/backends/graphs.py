"""For engines that build a gradient graph and run nothing themselves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx

from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import UnsupportedError
from gradcheck.oracle import Evaluator

EVALUATE_SCRIPT = """\
def evaluate(graph, feeds):
    onnx.checker.check_model(graph, full_check=True)
    try:
        results = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, feeds)
    except Exception:  # It lacks some operators and types.
        results = ReferenceEvaluator(graph).run(None, feeds)
    return dict(zip([y.name for y in graph.graph.output], results))


"""
"""What runs an engine's graph in a reproducer."""
EVALUATE_IMPORTS = "import onnxruntime\nfrom onnx.reference import ReferenceEvaluator\n"


def run_on_precise(
    graph: onnx.ModelProto, feeds: RuntimeValues, *, source: onnx.ModelProto | None = None
) -> RuntimeValues:
    """The outputs of an engine's graph by name, so that no runtime's gap or fault counts against the engine.

    The graph must first pass ONNX's checker, since a runtime would have to accept it. Shape inference
    rejects a few valid models, and is left out if it rejects `source`, the model that was differentiated.
    """
    return prepare_on_precise(graph, source)(feeds)


def prepare_on_precise(
    graph: onnx.ModelProto, source: onnx.ModelProto | None
) -> Callable[[RuntimeValues], RuntimeValues]:
    """`run_on_precise` for many runs of one graph."""
    onnx.checker.check_model(graph, full_check=source is None or _infers(source))
    with _own_gaps():
        evaluator = Evaluator(graph, rounded=True)

    def run(feeds: RuntimeValues) -> RuntimeValues:
        with _own_gaps():
            return evaluator.run(feeds)

    return run


@contextmanager
def _own_gaps() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise NotImplementedError(f"gradcheck cannot run the graph that it built: {error}") from error


def _infers(model: onnx.ModelProto) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True
