"""What to run and what to expect: a `*.gradcheck.toml` file, the command line's flags, or both."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gradcheck.backends import BUILTINS, Command, Engine, Mode, open_backend
from gradcheck.catalog import EDITION, FLOAT_TYPES, parse_dtype
from gradcheck.catalog.case import POSE_KINDS
from gradcheck.catalog.reading import check_keys, choose, expect, located, read_toml, words
from gradcheck.errors import InputError
from gradcheck.result import Reason, Result, Status

DEFAULT_BACKEND = "onnxruntime"
DEFAULT_DTYPES = ("float32", "float64")

DEFAULT_TIMEOUT = 60.0
"""Seconds for one call. The slowest compilers take a few on these graphs, so only a hang reaches it."""

DEFAULT_REDUCE_SECONDS = 30.0
"""For reducing a run's failures: enough for some 200 on an engine that loads a model quickly."""

EXPECTATION_KEYS = ("cases", "status", "reason", "strict", "why", "versions", "modes")
_KEYS = (
    *("backend", "mode", "suite", "max_opset", "dtypes", "include", "exclude", "unsupported", "expect"),
    *("ops", "poses", "quick", "seed", "source", "cases", "timeout", "python", "command"),
)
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


@dataclass(frozen=True)
class Config:
    backend: str = DEFAULT_BACKEND
    mode: str | tuple[str, ...] | None = None
    """One or several. None for the backend's default ones."""
    suite: int = EDITION
    max_opset: int | None = None
    dtypes: tuple[str, ...] = ()
    """Empty for the default ones, and any that `include` spells out."""
    ops: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    unsupported: str = "skip"
    expect: tuple[Expectation, ...] = ()
    quick: bool = False
    seed: int = 0
    source: str | None = None
    """None for the bundled cases, unless there are `cases`."""
    cases: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    python: str | None = None
    shard: tuple[int, int] | None = None
    path: Path | None = None
    """The file that it was read from."""
    poses: tuple[str, ...] = ()
    """Kinds of pose. Empty for all."""
    command: Command | None = None
    """In place of `backend` and `python`."""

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
            "--mode": ",".join(self.modes),
            "--python": self.python,
            "--source": self.source,
            "--cases": self.cases,
            "--seed": self.seed,
            "--timeout": self.timeout != DEFAULT_TIMEOUT and f"{self.timeout:g}",
            "--dtype": (with_file or dtype not in DEFAULT_DTYPES) and dtype,
            "--pose": with_file and self.poses and ",".join(self.poses),
            "--include": include,
        }
        given = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
        return shlex.join(["gradcheck", "run", *([str(self.path)] if with_file else []), *given])


def read_config(path: Path) -> Config:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a config file. For a folder of cases, use --cases.")
    document = read_toml(path)
    with located(path):
        if "case" in document:
            raise InputError("this is a case file, not a config file. Run it with --cases.")
        check_keys(document, _KEYS)
        tables = document.get("expect", [])
        if not isinstance(tables, list):
            raise InputError("start each expectation with [[expect]], in double brackets")
        expectations = tuple(read_expectation(table, number) for number, table in enumerate(tables, 1))
        if "backend" not in document and "command" not in document:
            raise InputError('there is no backend. Add a line such as: backend = "onnxruntime"')
        return Config(**read_settings(document, path.parent), expect=expectations, path=path)


def read_settings(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Fields of a Config from the keys of a file or the values of flags. Paths are relative to `folder`."""
    if "command" in given and (rival := next((it for it in ("backend", "python") if it in given), None)):
        raise InputError(f"a command takes the place of {rival}, so give only one of them")
    readers: dict[str, Any] = {
        "command": lambda value: Command(_command(value), os.path.abspath(folder)),
        "backend": _backend,
        "mode": lambda value: one_or_several(_modes(value, "mode")),
        "suite": lambda value: _at_least(value, 1, "suite"),
        "max_opset": lambda value: _at_least(value, 1, "max_opset"),
        "dtypes": _dtypes,
        "poses": _poses,
        "ops": lambda value: _separated(value, "ops"),
        "include": lambda value: _patterns(value, "include"),
        "exclude": lambda value: _patterns(value, "exclude"),
        "unsupported": lambda value: choose(value, ("skip", "fail"), "setting for unsupported"),
        "quick": lambda value: expect(value, bool, "quick"),
        "seed": lambda value: _at_least(value, 0, "seed"),
        "source": lambda value: choose(value, ("bundled", "onnx"), "source"),
        "cases": lambda value: folder / _path(value, "cases"),
        "timeout": _seconds,
        "python": lambda value: _interpreter(_path(value, "python"), folder),
        "shard": _shard,
    }
    return {key: readers[key](value) for key, value in given.items() if key in readers}


def read_expectation(table: object, number: int, extra_keys: tuple[str, ...] = ()) -> Expectation:
    with located(f"[[expect]] number {number}"):
        entry = expect(table, dict, "it")
        if misplaced := [key for key in entry if key in _KEYS and key not in EXPECTATION_KEYS]:
            hint = ". To limit this one to some modes, write modes" if misplaced[0] == "mode" else ""
            raise InputError(f"{misplaced[0]} belongs above the first [[expect]]{hint}")
        check_keys(entry, EXPECTATION_KEYS + extra_keys)
        for key in ("cases", "status"):
            if not entry.get(key):
                raise InputError(f"the key {key} is missing or empty")
        status = choose(entry["status"], get_args(Status), "status")
        reason = choose(entry["reason"], get_args(Reason), "reason") if "reason" in entry else None
        if reason and reason not in _REASONS.get(status, ()):
            raise InputError(f"the status {status} never has the reason {reason}")
        return Expectation(
            patterns=_patterns(entry["cases"], "cases"),
            status=status,
            reason=reason,
            strict=expect(entry.get("strict", True), bool, "strict"),
            why=expect(entry.get("why", ""), str, "why"),
            versions=_versions(entry["versions"]) if "versions" in entry else "",
            modes=_modes(entry["modes"], "modes") if "modes" in entry else (),
        )


def one_or_several(modes: Sequence[str]) -> str | tuple[str, ...]:
    """The modes as the value of `mode`."""
    return modes[0] if len(modes) == 1 else tuple(modes)


def _modes(value: object, what: str) -> tuple[str, ...]:
    if value == []:
        raise InputError(f"{what} is empty: name some of {', '.join(get_args(Mode))}")
    return tuple(dict.fromkeys(choose(word, get_args(Mode), "mode") for word in _separated(value, what)))


def _versions(value: object) -> str:
    text = expect(value, str, "versions")
    with suppress(InvalidSpecifier):
        if SpecifierSet(text):
            return text
    raise InputError(f'versions must be a range such as "<1.33", ">=2,<2.4" or "==1.5.*", not {text!r}')


def _backend(value: object) -> str:
    """A built-in name may be in any letter case. A module's name is exact."""
    name = expect(value, str, "backend").strip()
    return name.lower() if name.lower() in BUILTINS else name


def _command(value: object) -> tuple[str, ...]:
    """A string is split into words as a shell would, with no other of its services."""
    if isinstance(value, str):
        try:
            value = shlex.split(value.replace("\\", "\\\\") if os.sep == "\\" else value)
        except ValueError as error:
            raise InputError(f"the command {value!r} cannot be split into words: {error}") from None
    if not (
        isinstance(value, list) and value and all(isinstance(it, str) and "\0" not in it for it in value)
    ):
        raise InputError(
            f'command must be a program and its arguments, as in ["node", "engine.mjs"], not {value!r}'
        )
    return tuple(value)


def _patterns(value: object, what: str) -> tuple[str, ...]:
    return tuple(pattern.strip() for pattern in words(value, what))


def _separated(value: object, what: str) -> tuple[str, ...]:
    """Names, of which one item may hold several with commas between them."""
    return tuple(part.strip() for item in words(value, what) for part in item.split(","))


def _dtypes(value: object) -> tuple[str, ...]:
    if value == []:
        raise InputError("dtypes is empty, so nothing would run")
    return tuple(dict.fromkeys(map(parse_dtype, _separated(value, "dtypes"))))


def _poses(value: object) -> tuple[str, ...]:
    if value == []:
        raise InputError("poses is empty, so nothing would run")
    return tuple(dict.fromkeys(choose(word, POSE_KINDS, "pose") for word in _separated(value, "poses")))


def _at_least(value: object, least: int, what: str) -> int:
    if (number := expect(value, int, what)) < least:
        raise InputError(f"{what} must be at least {least}, not {number}")
    return number


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {value!r}")
    return min(value, 1e6)  # the operating system's waits overflow after 24 days


def _path(value: object, what: str) -> str:
    if "\0" in (text := expect(value, str, what)) or not text:
        raise InputError(f"{what} must be a path, not {text!r}")
    return os.path.expanduser(text)


def _interpreter(text: str, folder: Path) -> str:
    """A bare name is looked up on PATH, as a shell would."""
    return os.path.abspath(folder / text) if os.path.dirname(text) else text


def _shard(value: object) -> tuple[int, int]:
    index, _, count = (part.strip() for part in str(value).partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise InputError(f"a shard is written I/N with I from 1 to N, such as 2/4, not {value!r}")
    return int(index), int(count)
