"""Checking the gradients of one model or function, and finding the node at fault."""

from gradcheck.check.api import gradcheck
from gradcheck.check.examination import examine
from gradcheck.check.subject import Expected, Subject

__all__ = ["Expected", "Subject", "examine", "gradcheck"]
