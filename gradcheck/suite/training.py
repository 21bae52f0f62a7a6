"""Putting a `Training/*` case to a backend."""

from typing import TYPE_CHECKING

import onnx

from gradcheck.backends import Engine
from gradcheck.catalog.training import TrainingCase
from gradcheck.result import Result

if TYPE_CHECKING:
    from gradcheck.check.training import OneStep


class TrainingExaminer:
    def __init__(self, case: TrainingCase, dtype: str, seed: int) -> None:
        from gradcheck.check.training import Course

        self._course = Course(*case.instantiate(dtype, seed), seed)

    def examine(self, pose: str, engine: Engine) -> Result:
        return self._course.examine(engine)

    def model(self, pose: str) -> onnx.ModelProto:
        return self._course.model

    def one_step(self) -> "OneStep":
        """The case as a plain model with inputs, expected outputs and allowed errors."""
        return self._course.one_step()
