"""The suite: config files, selecting cases, running them, and expectations."""

from gradcheck.suite.config import Config, Expectation, read_config
from gradcheck.suite.examiners import CaseExaminer, Examiner, examiner_for
from gradcheck.suite.records import BackendInfo, Record, Run, Skipped
from gradcheck.suite.runner import Suite
from gradcheck.suite.selection import Selection, Task

__all__ = [
    "BackendInfo",
    "CaseExaminer",
    "Config",
    "Examiner",
    "Expectation",
    "Record",
    "Run",
    "Selection",
    "Skipped",
    "Suite",
    "Task",
    "examiner_for",
    "read_config",
]
