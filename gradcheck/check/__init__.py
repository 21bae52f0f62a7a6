"""Checking the gradients of one model or function: evidence, one decision, and then the node at fault."""

from gradcheck.check.api import gradcheck
from gradcheck.check.examination import examine
from gradcheck.check.problem import Expected, Problem

Subject = Problem  # Its name in release 0.1.

__all__ = ["Expected", "Problem", "Subject", "examine", "gradcheck"]
