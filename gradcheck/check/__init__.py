"""Checking the gradients of one model or function: evidence, one decision, and then the node at fault."""

from gradcheck.check.answers import REFUSALS, open_shape, weigh_outputs
from gradcheck.check.calls import OtherPoint, other_point
from gradcheck.check.conditions import cotangents_by_condition
from gradcheck.check.containers import leaves, rebuild
from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.check.examination import examine, first_answer
from gradcheck.check.forward import ALL_TANGENTS, Tangents, weighed
from gradcheck.check.graph_test import GraphTest
from gradcheck.check.locate.emitted import lowered_run
from gradcheck.check.locate.search import calls_of, node_at_fault
from gradcheck.check.model_subject import ModelSubject
from gradcheck.check.pieces import UntypedError, excerpt_of
from gradcheck.check.problem import Expected, Problem, RuntimeValues
from gradcheck.check.subject import Answer, Arrays, AutodiffMode, UnansweredError
from gradcheck.check.verdict import accuses, decide

__all__ = [
    "ALL_TANGENTS",
    "REFUSALS",
    "Answer",
    "Arrays",
    "AutodiffMode",
    "Evidence",
    "Expected",
    "GraphTest",
    "Malformed",
    "ModelSubject",
    "OtherPoint",
    "Problem",
    "RuntimeValues",
    "Tangents",
    "UnansweredError",
    "UntypedError",
    "accuses",
    "api",
    "calls_of",
    "cotangents_by_condition",
    "decide",
    "examine",
    "excerpt_of",
    "first_answer",
    "functions",
    "leaves",
    "lowered_run",
    "node_at_fault",
    "open_shape",
    "other_point",
    "partition",
    "rebuild",
    "training",
    "weigh_outputs",
    "weighed",
]
