"""Writing a config file, and refreshing one without touching what its owner wrote."""

import re
import textwrap
import tomllib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gradcheck.errors import InputError
from gradcheck.suite.baseline import ABSENT, Baseline
from gradcheck.suite.config import Expectation, read_expectation

TEMPLATE = """\
# pytest collects this file, and `gradcheck run` reads it. Refresh it with `gradcheck init --update`.
# Each [[expect]] must hold exactly, so the run fails when a case breaks and also when one is fixed.
# A `why` marked "auto" follows the status. Once you reword it, it is kept as you wrote it.
"""

# A block is one [[expect]] with the comments right above it, which a TOML parser gives to the table before.
_BLOCK_START = re.compile(r"^(?:[ \t]*#.*\n)*[ \t]*\[\[[ \t]*[\"']?expect[\"']?[ \t]*\]\]", re.MULTILINE)
_TRAILING_COMMENTS = re.compile(r"^\n(?:[ \t]*(?:#.*)?\n)*\Z", re.MULTILINE)
_MARK = re.compile(r"auto [0-9a-f]{6}")
_LINE_WIDTH = 110
"""Columns that the list of absent operators may fill."""


@dataclass(frozen=True)
class Refreshed:
    text: str
    kept: int
    changed: int
    added: int
    removed: tuple[Expectation, ...]
    to_reword: tuple[Expectation, ...]
    """Those with a new status and their owner's old `why`."""


def split_config(text: str) -> list[str]:
    """The settings, then each expectation, as written."""
    text = text if text.endswith("\n") else text + "\n"
    blocks, start = [], 0
    for match in _BLOCK_START.finditer(text):
        if _parses(text[start : match.start()]):  # or else the match is inside a string
            blocks.append(text[start : match.start()])
            start = match.start()
    if "expect" in tomllib.loads(head := blocks[0] if blocks else text):
        raise InputError(
            "only expectations written as [[expect]] tables can be updated, not `expect = [...]`"
        )
    return [head, *blocks[1:], text[start:]] if blocks else [head]


def refresh(
    text: str,
    settings: Mapping[str, Any],
    baselines: Mapping[str, Baseline],
    exists: Callable[[str], bool],
    applies: Callable[[Expectation], bool] = lambda expectation: True,
    other_modes: Sequence[str] = (),
) -> Refreshed:
    """The config with these settings, and with expectations that are true of each mode's baseline.

    `exists` says whether a pattern matches anything in the catalogue, in or out of this run. An expectation
    for other versions of the backend, which `applies` tells, stays as it is. So does what the config says
    of its `other_modes`, which did not run.
    """
    head, *blocks = split_config(text)
    modes = (*baselines, *other_modes)
    parts, removed, kept, changed = [_edited(head, settings)], [], 0, 0
    stated: list[Expectation] = []
    to_reword = []
    for number, block in enumerate(blocks, 1):
        old = read_expectation(tomllib.loads(block)["expect"][0], number)
        our_why = _has_our_why(block)
        successors = _successors(old, baselines, modes, exists, our_why) if applies(old) else [old]
        stated += successors
        if successors == [old]:
            kept += 1
            parts.append(block)
            continue
        trailing = _TRAILING_COMMENTS.search(block)
        if not successors:
            removed.append(old)
            parts.append(trailing[0].lstrip("\n") if trailing else "")
            continue
        changed += 1
        to_reword += [new for new in successors if new.status != old.status and old.why and not our_why]
        body = block[: trailing.start()] if trailing else block
        parts.append("\n".join(_rewritten(body, old, new) for new in successors) + block[len(body) :])
    result = "".join(parts)
    added = _additions(baselines, modes, list(filter(applies, stated)))
    for expectation in added:
        result = f"{result.rstrip()}\n\n{_block(expectation)}"
    return Refreshed(result.rstrip() + "\n", kept, changed, len(added), tuple(removed), tuple(to_reword))


def _successors(
    old: Expectation,
    baselines: Mapping[str, Baseline],
    modes: Sequence[str],
    exists: Callable[[str], bool],
    our_why: bool,
) -> list[Expectation]:
    """What an expectation becomes: one for each set of its modes that now behave alike."""
    own = old.modes or modes
    # A mode that runs fewer of the cases can follow one that runs more, but not the other way round.
    ran = sorted(filter(baselines.__contains__, own), key=lambda mode: -len(baselines[mode].named_by(old)))
    groups: dict[Expectation, list[str]] = {}
    for mode in ran:
        new = _corrected(old, baselines[mode], exists, our_why)
        alike = (other for other in groups if _say_the_same(other, new, baselines[mode]))
        groups.setdefault(next(alike, new), []).append(mode)
    for mode in own:
        if mode not in baselines:
            groups.setdefault(replace(old, patterns=tuple(filter(exists, old.patterns))), []).append(mode)
    return [
        new if len(groups) == 1 else replace(new, modes=tuple(mode for mode in own if mode in members))
        for new, members in groups.items()
        if new.patterns
    ]


def _say_the_same(one: Expectation, other: Expectation, baseline: Baseline) -> bool:
    ids = baseline.named_by(one)
    return ids == baseline.named_by(other) and (not ids or str(one) == str(other))


def _additions(
    baselines: Mapping[str, Baseline], modes: Sequence[str], stated: Sequence[Expectation]
) -> list[Expectation]:
    """For what is not stated yet. One that is true in several modes is written once."""
    added: list[Expectation] = []
    for position, (mode, baseline) in enumerate(baselines.items()):
        for new in baseline.expectations(entry for entry in (*stated, *added) if entry.is_for(mode)):
            shared = (
                mode,
                *(later for later in list(baselines)[position + 1 :] if baselines[later].bears_out(new)),
            )
            added.append(new if len(shared) == len(modes) else replace(new, modes=shared))
    return added


def _corrected(
    old: Expectation, baseline: Baseline, exists: Callable[[str], bool], our_why: bool
) -> Expectation:
    living = [pattern for pattern in old.patterns if exists(pattern)]
    if not old.strict:  # a fault that comes and goes may just be away today
        return replace(old, patterns=tuple(living))
    matched = {pattern: baseline.matched(pattern) for pattern in living}
    everything = set().union(*matched.values())
    if not baseline.satisfying(old, everything) and (verdict := baseline.shared_verdict(everything)):
        new = replace(old, patterns=tuple(living), status=verdict[0], reason=verdict[1])
        if not our_why:
            return new
        # One `why` names one cause. The cases that have another get expectations of their own later.
        if not (causes := baseline.expectations(among=everything)):
            return replace(old, patterns=tuple(pattern for pattern in living if not matched[pattern]))
        if len(causes) > 1:
            outside = [pattern for pattern in living if not matched[pattern]]
            new = replace(new, patterns=(*causes[0].patterns, *outside))
        return replace(new, why=causes[0].why)
    patterns = []
    for pattern, ids in matched.items():
        true_of = baseline.satisfying(old, ids)
        if true_of == ids:
            patterns.append(pattern)
        elif old.why != ABSENT:  # What an operator that has arrived still lacks gets its own expectation.
            patterns += baseline.cover(true_of)
    return replace(old, patterns=tuple(dict.fromkeys(patterns)))


def _edited(head: str, settings: Mapping[str, Any]) -> str:
    trailing = _TRAILING_COMMENTS.search(head)
    end = trailing.start() if trailing else len(head)
    document = _parse(head[:end])
    for key, value in settings.items():
        if value is None:
            document.pop(key, None)
        elif document.get(key) != value:
            document[key] = value
    return tomlkit.dumps(document) + head[end:]


def _rewritten(block: str, old: Expectation, new: Expectation) -> str:
    document = _parse(block)
    table: Any = document["expect"][0]
    cases = table["cases"]
    repacked = old.why == ABSENT and "#" not in cases.as_string()
    if new.patterns != old.patterns and isinstance(cases, list) and not repacked:
        for position in reversed(range(len(cases))):
            if cases[position].strip() not in new.patterns:
                del cases[position]
        cases.extend(pattern for pattern in new.patterns if pattern not in old.patterns)
    elif new.patterns != old.patterns:
        table["cases"] = _cases(new)
    if new.modes != old.modes:
        table["modes"] = list(new.modes)
    if new.status != old.status:
        table["status"] = new.status
    if old.reason and new.reason != old.reason:
        if new.reason:
            table["reason"] = new.reason
        else:
            del table["reason"]
    if new.why != old.why:
        table["why"] = new.why
        table["why"].trivia.comment = _MARK.sub(_mark(new.why), table["why"].trivia.comment)
    return tomlkit.dumps(document)


def _block(expectation: Expectation) -> str:
    table = {
        "cases": _cases(expectation),
        "modes": list(expectation.modes) or None,
        "status": expectation.status,
        "reason": expectation.reason,
        "strict": None if expectation.strict else False,
        "why": tomlkit.item(expectation.why).comment(_mark(expectation.why)),
    }
    return "[[expect]]\n" + tomlkit.dumps({key: value for key, value in table.items() if value is not None})


def _mark(why: str) -> str:
    """The comment on a `why` of ours. Its checksum no longer fits once the owner has edited the words."""
    return f"auto {zlib.crc32(why.encode()) & 0xFFFFFF:06x}"


def _has_our_why(block: str) -> bool:
    why = _parse(block)["expect"][0].get("why")
    return why is not None and _mark(why) in why.trivia.comment


def _cases(expectation: Expectation) -> Any:
    if len(expectation.patterns) == 1:
        return expectation.patterns[0]
    if expectation.why == ABSENT:
        return _packed(expectation.patterns)
    array = tomlkit.array()
    array.extend(expectation.patterns)
    return array.multiline(True)


def _packed(patterns: Sequence[str]) -> Any:
    """An array with as many to a line as fit."""
    items = " ".join(f"{tomlkit.item(pattern).as_string()}," for pattern in patterns)
    indent = " " * 4
    lines = textwrap.wrap(items, _LINE_WIDTH - len(indent), break_long_words=False, break_on_hyphens=False)
    return tomlkit.array("[\n" + "".join(f"{indent}{line}\n" for line in lines) + "]")


def _parse(text: str) -> Any:
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        raise InputError(f"the config cannot be edited: {error}") from None


def _parses(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True
