"""Writing a config file, and refreshing one without touching what its owner wrote."""

import re
import tomllib
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gradcheck.errors import InputError
from gradcheck.suite.baseline import Baseline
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
    baseline: Baseline,
    exists: Callable[[str], bool],
    applies: Callable[[Expectation], bool] = lambda expectation: True,
) -> Refreshed:
    """The config with these settings, and with expectations that are true of the baseline.

    `exists` says whether a pattern matches anything in the catalogue, in or out of this run. An expectation
    for other versions of the backend, which `applies` tells, stays as it is.
    """
    head, *blocks = split_config(text)
    parts, stated, removed, changed = [_edited(head, settings)], [], [], 0
    to_reword = []
    for number, block in enumerate(blocks, 1):
        old = read_expectation(tomllib.loads(block)["expect"][0], number)
        new = _corrected(old, baseline, exists, _has_our_why(block)) if applies(old) else old
        if not new.patterns:
            removed.append(old)
            trailing = _TRAILING_COMMENTS.search(block)
            parts.append(trailing[0].lstrip("\n") if trailing else "")
            continue
        stated.append(new)
        changed += new != old
        if new.status != old.status and old.why and not _has_our_why(block):
            to_reword.append(new)
        parts.append(block if new == old else _rewritten(block, old, new))
    result = "".join(parts)
    added = baseline.expectations(filter(applies, stated))
    for expectation in added:
        result = f"{result.rstrip()}\n\n{_block(expectation)}"
    kept = len(stated) - changed
    return Refreshed(result.rstrip() + "\n", kept, changed, len(added), tuple(removed), tuple(to_reword))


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
        patterns += [pattern] if true_of == ids else baseline.cover(true_of)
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
    if new.patterns != old.patterns and isinstance(cases := table["cases"], list):
        for position in reversed(range(len(cases))):
            if cases[position].strip() not in new.patterns:
                del cases[position]
        cases.extend(pattern for pattern in new.patterns if pattern not in old.patterns)
    elif new.patterns != old.patterns:
        table["cases"] = _cases(new)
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
    array = tomlkit.array()
    array.extend(expectation.patterns)
    return array.multiline(True)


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
