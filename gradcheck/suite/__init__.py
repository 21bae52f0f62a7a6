"""The suite: config files, selecting cases, running them, and expectations."""

from gradcheck.suite.checks import CaseCheck, Check, check_for
from gradcheck.suite.config import Config, Expectation, read_config
from gradcheck.suite.records import BackendInfo, Record, Run, Skipped
from gradcheck.suite.runner import Suite, open_suites
from gradcheck.suite.selection import Selection, Task

__all__ = [
    "BackendInfo",
    "CaseCheck",
    "Check",
    "Config",
    "Expectation",
    "Record",
    "Run",
    "Selection",
    "Skipped",
    "Suite",
    "Task",
    "check_for",
    "open_suites",
    "read_config",
]
