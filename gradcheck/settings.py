"""The settings of a run, each declared once.

A field of `Settings` is a key of a config file, a flag of some commands, a line that `init` saves, and a part
of the command that reruns an id. The command line reads this before it loads numpy and onnx.
"""

import math
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from gradcheck.backends import BUILTINS, Command, Mode
from gradcheck.errors import InputError
from gradcheck.validation import Natural, Positive, Words, choose, convert, words

BACKEND, SELECTION = "Backend", "Selection"
"""Panels of `--help`."""

MODES_HELP = (
    "lowered: our gradient graphs on the backend. native: its own gradients. "
    "forward: its own Jacobian-vector products."
)

_ON_AN_ENGINE = ("run", "init", "reduce", "fuzz", "check")
_ON_THE_SUITE = ("run", "init", "export")


@dataclass(frozen=True)
class Flag:
    usage: str
    """Such as `--seed N`."""
    takes: Any
    """The type of its argument, for typer. A list makes it repeatable."""
    panel: str
    commands: tuple[str, ...]
    help: str

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]


@dataclass(frozen=True)
class Setting:
    schema: Any
    """The type of its value as it is written."""
    flag: Flag | None = None
    read: Callable[[Any], Any] = lambda written: written
    """From what is written to the field's value."""
    resolve: Callable[[Any, Path], Any] = lambda value, folder: value
    """For a value that holds a path, which is relative to the folder."""
    rerun: Callable[[Any], str] | None = None
    """Writes the value as the flag's argument, if an id's verdict depends on it."""
    in_file: bool = True


def setting(default: Any, schema: Any, flag: Flag | None = None, **more: Any) -> Any:
    """A field of `Settings` or of a subclass. The other arguments are those of `Setting`."""
    return field(default=default, metadata={"setting": Setting(schema, flag, **more)})


def read_modes(written: Words, key: str = "mode") -> tuple[str, ...]:
    if written == []:
        raise InputError(f"{key} is empty: name some of {', '.join(get_args(Mode))}")
    return tuple(dict.fromkeys(choose(word, get_args(Mode), "mode") for word in _separated(written)))


def read_patterns(written: Words) -> tuple[str, ...]:
    return tuple(pattern.strip() for pattern in words(written))


def _separated(written: Words) -> tuple[str, ...]:
    """Names, of which one item may hold several with commas between them."""
    return tuple(part.strip() for item in words(written) for part in item.split(","))


def _mode(written: Words) -> str | tuple[str, ...]:
    modes = read_modes(written)
    return modes[0] if len(modes) == 1 else modes


def _backend(written: str) -> str:
    """A built-in name may be in any letter case. A module's name is exact."""
    name = written.strip()
    return name.lower() if name.lower() in BUILTINS else name


def _command(written: Any, folder: Path) -> Command:
    """A string is split into words as a shell would, with no other of its services."""
    if isinstance(written, str):
        try:
            written = shlex.split(written.replace("\\", "\\\\") if os.sep == "\\" else written)
        except ValueError as error:
            raise InputError(f"the command {written!r} cannot be split into words: {error}") from None
    is_words = isinstance(written, list) and all(isinstance(word, str) for word in written)
    if not is_words or not written or "\0" in "".join(written):
        raise InputError(
            f'command must be a program and its arguments, as in ["node", "engine.mjs"], not {written!r}'
        )
    return Command(tuple(written), os.path.abspath(folder))


def _dtypes(written: Words) -> tuple[str, ...]:
    from gradcheck.catalog import parse_dtype

    if written == []:
        raise InputError("dtypes is empty, so nothing would run")
    return tuple(dict.fromkeys(map(parse_dtype, _separated(written))))


def _poses(written: Words) -> tuple[str, ...]:
    from gradcheck.catalog import POSE_KINDS

    if written == []:
        raise InputError("poses is empty, so nothing would run")
    return tuple(dict.fromkeys(choose(word, POSE_KINDS, "pose") for word in _separated(written)))


def _timeout(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return min(seconds, 1e6)  # the operating system's waits overflow after 24 days


def _path(text: str, key: str) -> str:
    if "\0" in text or not text:
        raise InputError(f"{key} must be a path, not {text!r}")
    return os.path.expanduser(text)


def _interpreter(text: str, folder: Path) -> str:
    """A bare name is looked up on PATH, as a shell would."""
    path = _path(text, "python")
    return os.path.abspath(folder / path) if os.path.dirname(path) else path


def _shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise InputError(f"a shard is written I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(index), int(count)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """In the order in which `init` saves them."""

    backend: str = setting(
        "onnxruntime",
        str,
        Flag(
            "--backend B",
            str,
            BACKEND,
            _ON_AN_ENGINE,
            "A name from `gradcheck backends`, or MODULE or MODULE:ATTRIBUTE. Default: onnxruntime.",
        ),
        read=_backend,
    )
    command: Command | None = setting(
        None,
        Any,
        Flag(
            "--command CMD",
            str,
            BACKEND,
            _ON_AN_ENGINE,
            'A program that speaks the command protocol, as in "node engine.mjs".',
        ),
        resolve=_command,
    )
    """In place of `backend` and `python`."""
    mode: str | tuple[str, ...] | None = setting(
        None,
        Words,
        Flag("--mode M", list[str], BACKEND, ("run", "init", "reduce"), f"{MODES_HELP} Repeatable."),
        read=_mode,
        rerun=lambda mode: mode if isinstance(mode, str) else ",".join(mode),
    )
    """One or several. None for the backend's default ones."""
    python: str | None = setting(
        None,
        str,
        Flag("--python EXE", str, BACKEND, _ON_AN_ENGINE, "Run the backend in this interpreter."),
        resolve=_interpreter,
        rerun=str,
    )
    timeout: float = setting(
        60.0,
        int | float,
        Flag(
            "--timeout S",
            float,
            BACKEND,
            ("run", "init", "reduce", "fuzz"),
            "Seconds for one call to the backend. Default: 60.",
        ),
        read=_timeout,
        rerun="{:g}".format,
    )
    """The slowest compilers take a few seconds on these graphs, so only a hang reaches the default."""
    max_opset: int | None = setting(
        None,
        Positive,
        Flag(
            "--max-opset N", int, SELECTION, (*_ON_THE_SUITE, "fuzz"), "Skip cases that need a newer opset."
        ),
    )
    source: str | None = setting(
        None,
        str,
        Flag(
            "--source bundled|onnx",
            str,
            SELECTION,
            (*_ON_THE_SUITE, "reduce"),
            "onnx: ONNX's node tests, posed as gradient cases.",
        ),
        read=lambda word: choose(word, ("bundled", "onnx"), "source"),
        rerun=str,
    )
    """None for the bundled cases, unless there are `cases`."""
    cases: Path | None = setting(
        None,
        str,
        Flag(
            "--cases DIR",
            str,
            SELECTION,
            (*_ON_THE_SUITE, "reduce"),
            "Your own case file, or a folder of them.",
        ),
        resolve=lambda text, folder: folder / _path(text, "cases"),
        rerun=str,
    )
    dtypes: tuple[str, ...] = setting(
        (),
        Words,
        Flag(
            "--dtype T",
            list[str],
            SELECTION,
            (*_ON_THE_SUITE, "fuzz"),
            "float16, bfloat16, float32 or float64. Repeatable. Default: the last two.",
        ),
        read=_dtypes,
    )
    """Empty for the default ones, and any that `include` spells out."""
    poses: tuple[str, ...] = setting(
        (),
        Words,
        Flag(
            "--pose P",
            list[str],
            SELECTION,
            _ON_THE_SUITE,
            "static, symbolic, weights, only or beyond. Repeatable. Default: all.",
        ),
        read=_poses,
    )
    """Kinds of pose. Empty for all."""
    ops: tuple[str, ...] = setting(
        (),
        Words,
        Flag("--op OP", list[str], SELECTION, (*_ON_THE_SUITE, "fuzz"), "Only this operator. Repeatable."),
        read=_separated,
    )
    include: tuple[str, ...] = setting(
        (),
        Words,
        Flag(
            "--include GLOB",
            list[str],
            SELECTION,
            _ON_THE_SUITE,
            "Only ids that match, such as 'Conv/*/float32'. Repeatable.",
        ),
        read=read_patterns,
    )
    exclude: tuple[str, ...] = setting(
        (),
        Words,
        Flag("--exclude GLOB", list[str], SELECTION, _ON_THE_SUITE, "No ids that match. Repeatable."),
        read=read_patterns,
    )
    quick: bool = setting(
        False, bool, Flag("--quick", bool, SELECTION, _ON_THE_SUITE, "One dtype and one pose per case.")
    )
    seed: int = setting(
        0,
        Natural,
        Flag(
            "--seed N",
            int,
            SELECTION,
            (*_ON_THE_SUITE, "reduce", "fuzz"),
            "Other inputs and cotangents. Default: 0.",
        ),
        rerun=str,
    )
    shard: tuple[int, int] | None = setting(
        None,
        str,
        Flag("--shard I/N", str, SELECTION, ("run", "export"), "Part I of N, from 1/N to N/N."),
        read=_shard,
        in_file=False,
    )

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """By key."""
        return {key.name: key.metadata["setting"] for key in fields(cls) if key.metadata}

    @classmethod
    def read(cls, written: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """Fields from the keys of a file or the values of flags. Paths are relative to `folder`."""
        if "command" in written and (rivals := sorted(written.keys() & {"backend", "python"})):
            raise InputError(f"a command takes the place of {rivals[0]}, so give only one of them")
        return {
            key: setting.resolve(setting.read(convert(written[key], setting.schema, key)), folder)
            for key, setting in cls.declared().items()
            if key in written
        }

    def rerun_flags(self) -> dict[str, str]:
        """Those of the settings that have a `rerun`, unless they are at their defaults."""
        return {
            setting.flag.name: setting.rerun(value)
            for key, setting in self.declared().items()
            if setting.flag and setting.rerun and (value := getattr(self, key)) != getattr(type(self), key)
        }
