"""The suite: config files, selecting cases, running them, and expectations."""

from gradcheck.suite.checks import CaseCheck, Check, check_for
from gradcheck.suite.config import DEFAULT_REDUCE_SECONDS, Config, Expectation, read_config
from gradcheck.suite.expectations import concerns
from gradcheck.suite.patterns import literal
from gradcheck.suite.records import BackendInfo, Record, Run, Skipped, absent_operators, together
from gradcheck.suite.runner import Suite, open_suites
from gradcheck.suite.selection import Selection, Task

__all__ = [
    "DEFAULT_REDUCE_SECONDS",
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
    "absent_operators",
    "baseline",
    "causes",
    "check_for",
    "concerns",
    "config_writer",
    "export",
    "export_folder",
    "fuzz",
    "literal",
    "open_suites",
    "read_config",
    "starting_table",
    "together",
    "tolerances",
]
