"""From failures to their causes: reducing one to its trigger, and grouping many by theirs."""

from gradcheck.suite.causes.requirements import Kind, Requirement, Trigger
from gradcheck.suite.causes.symptoms import Symptom
from gradcheck.suite.causes.titles import MOST_NAMED, describe, shortened

__all__ = [
    "MOST_NAMED",
    "Kind",
    "Requirement",
    "Symptom",
    "Trigger",
    "candidate",
    "describe",
    "grouping",
    "reduction",
    "shortened",
]
