"""The suite: config files, selecting cases, running them, and expectations."""

from gradcheck.suite.checks import CaseCheck, Check, check_for
from gradcheck.suite.config import Config, Expectation, read_config
from gradcheck.suite.records import BackendInfo, Record, Run, Skipped
from gradcheck.suite.runner import Suite, open_suites
from gradcheck.suite.selection import Selection, Task

CaseExaminer, Examiner, examiner_for = CaseCheck, Check, check_for  # Their names in release 0.1.

__all__ = [
    "BackendInfo",
    "CaseCheck",
    "CaseExaminer",
    "Check",
    "Config",
    "Examiner",
    "Expectation",
    "Record",
    "Run",
    "Selection",
    "Skipped",
    "Suite",
    "Task",
    "check_for",
    "examiner_for",
    "open_suites",
    "read_config",
]
