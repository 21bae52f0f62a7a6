"""Checking the gradients of one model or function: evidence, one decision, and then the node at fault."""

from gradcheck.check.examination import examine
from gradcheck.check.model_subject import ModelSubject
from gradcheck.check.problem import Expected, Problem

__all__ = ["Expected", "ModelSubject", "Problem", "examine"]
