"""What to run and what to expect: a `*.gradcheck.toml` file, the command line's flags, or both."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gradcheck.backends import Engine, open_backend
from gradcheck.catalog import EDITION, FLOAT_TYPES, read_toml
from gradcheck.errors import InputError
from gradcheck.result import Reason, Result, Status
from gradcheck.settings import Settings, read_modes, read_patterns, setting
from gradcheck.validation import Positive, Table, Words, check_keys, choose, convert, located

DEFAULT_DTYPES = ("float32", "float64")

DEFAULT_REDUCE_SECONDS = 30.0
"""For reducing a run's failures: enough for some 200 on an engine that loads a model quickly."""

_ERROR_REASONS = ("exception", "crash", "timeout")
_REASONS = {"error": _ERROR_REASONS, "fail": tuple(r for r in get_args(Reason) if r not in _ERROR_REASONS)}


@dataclass(frozen=True)
class Expectation:
    patterns: tuple[str, ...]
    status: str
    reason: str | None = None
    strict: bool = True
    why: str = ""
    versions: str = ""
    """Those of the backend that it applies to, such as `<1.33`. Empty for all."""
    modes: tuple[str, ...] = ()
    """Those that it applies to. Empty for all."""

    def is_for(self, mode: str) -> bool:
        return not self.modes or mode in self.modes

    def holds(self, result: Result) -> bool:
        return result.status == self.status and self.reason in (None, result.reason)

    def __str__(self) -> str:
        return f"{self.status} ({self.reason})" if self.reason else self.status


class _ExpectTable(Table, frozen=True):
    cases: Words
    status: str
    reason: str | None = None
    strict: bool = True
    why: str = ""
    versions: str | None = None
    modes: Words | None = None


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings that have flags, and those that only a file can give."""

    suite: int = setting(EDITION, Positive)
    unsupported: str = setting(
        "skip", str, read=lambda word: choose(word, ("skip", "fail"), "setting for unsupported")
    )
    expect: tuple[Expectation, ...] = ()
    path: Path | None = None
    """The file that it was read from."""

    @property
    def modes(self) -> tuple[str, ...]:
        """Those that it states."""
        return (self.mode,) if isinstance(self.mode, str) else self.mode or ()

    @property
    def runs_elsewhere(self) -> bool:
        """Whether its command runs beside the config file, and that is not in the current directory."""
        return self.command is not None and os.path.abspath(self.command.directory) != os.getcwd()

    def unfiltered(self) -> "Config":
        """With every id of its cases selected."""
        return replace(
            self, ops=(), include=(), exclude=(), dtypes=FLOAT_TYPES, poses=(), quick=False, shard=None
        )

    def open_engine(self, imports: Sequence[str] = ()) -> Engine:
        """The backend, in a worker process and in the first mode."""
        mode = next(iter(self.modes), None)
        if self.command:
            return open_backend(self.command, mode, python=self.python, timeout=self.timeout)
        return open_backend(
            self.backend, mode, isolated=True, python=self.python, timeout=self.timeout, imports=imports
        )

    def command_line(self, dtype: str, include: str | None = None, *, with_file: bool = False) -> str:
        """The `gradcheck run` command for this backend and these cases, narrowed to the pattern `include`."""
        with_file |= self.runs_elsewhere
        flags = {
            "--backend": not self.command and self.backend,
            "--command": self.command and not self.runs_elsewhere and shlex.join(self.command.words),
            **self.rerun_flags(),
            "--dtype": (with_file or dtype not in DEFAULT_DTYPES) and dtype,
            "--pose": with_file and self.poses and ",".join(self.poses),
            "--include": include,
        }
        given = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
        return shlex.join(["gradcheck", "run", *([str(self.path)] if with_file else []), *given])


_FILE_KEYS = (*(key for key, declared in Config.declared().items() if declared.in_file), "expect")


def read_config(path: Path) -> Config:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a config file. For a folder of cases, use --cases.")
    document = read_toml(path)
    with located(path):
        if "case" in document:
            raise InputError("this is a case file, not a config file. Run it with --cases.")
        check_keys(document, _FILE_KEYS)
        tables = document.get("expect", [])
        if not isinstance(tables, list):
            raise InputError("start each expectation with [[expect]], in double brackets")
        expectations = tuple(read_expectation(table, number) for number, table in enumerate(tables, 1))
        if "backend" not in document and "command" not in document:
            raise InputError('there is no backend. Add a line such as: backend = "onnxruntime"')
        return Config(**Config.read(document, path.parent), expect=expectations, path=path)


def read_expectation(written: object, number: int) -> Expectation:
    with located(f"[[expect]] number {number}"):
        for key in convert(written, dict[str, Any]):
            if key in _FILE_KEYS and key not in _ExpectTable.__struct_fields__:
                hint = ". To limit this one to some modes, write modes" if key == "mode" else ""
                raise InputError(f"{key} belongs above the first [[expect]]{hint}")
        table = convert(written, _ExpectTable)
        if not table.cases:
            raise InputError("the key cases is empty")
        status = choose(table.status, get_args(Status), "status")
        reason = None if table.reason is None else choose(table.reason, get_args(Reason), "reason")
        if reason and reason not in _REASONS.get(status, ()):
            raise InputError(f"the status {status} never has the reason {reason}")
        return Expectation(
            patterns=read_patterns(table.cases),
            status=status,
            reason=reason,
            strict=table.strict,
            why=table.why,
            versions="" if table.versions is None else _versions(table.versions),
            modes=() if table.modes is None else read_modes(table.modes, "modes"),
        )


def _versions(text: str) -> str:
    with suppress(InvalidSpecifier):
        if SpecifierSet(text):
            return text
    raise InputError(f'versions must be a range such as "<1.33", ">=2,<2.4" or "==1.5.*", not {text!r}')
