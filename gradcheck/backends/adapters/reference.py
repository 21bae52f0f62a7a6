"""onnx.reference, the standard's own evaluator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import RuntimeImplementationError

from gradcheck.backends.adapters.common import Prepared, quietly, refusals
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import required_inputs

_SCRIPT = """\
from onnx.reference import ReferenceEvaluator

evaluator = ReferenceEvaluator(model)


def run(inputs):
    return evaluator.run(None, inputs)
"""


class Reference:
    version = onnx.__version__

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        with _calling():
            evaluator = ReferenceEvaluator(model)
        names = required_inputs(model)

        def run(inputs: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
            with _calling():
                return list(evaluator.run(None, dict(zip(names, inputs, strict=True))))

        return Prepared(run)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        return Excerpt(_SCRIPT, call.model, call.inputs)


@contextmanager
def _calling() -> Iterator[None]:
    with quietly(), refusals("No implementation for operator"):
        try:
            yield
        except TypeError as error:
            # It wraps what an operator raises in a TypeError that lists only the operands' types.
            cause: BaseException = error
            while str(cause).startswith("Issues with types") and cause.__cause__:
                cause = cause.__cause__
            raise cause from None
        except RuntimeImplementationError as error:
            # Its message goes on to list every operator that it does have.
            raise NotImplementedError(str(error).partition(", found")[0].partition("\n")[0]) from error
