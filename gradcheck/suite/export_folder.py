"""Putting an export in place whole, without touching anything in the folder that an export did not write."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gradcheck.errors import InputError
from gradcheck.graph import check_replaceable

FORMAT = 1
MANIFEST = "manifest.json"
DATA_SET = "test_data_set_0"

_SCRATCH = ".gradcheck-"
_TEST_NAME = re.compile(r"test_\w+")
_TEST_PART = re.compile(
    rf"model\.onnx|data\.json|config\.txt|{DATA_SET}(/(input|output|cotangent|gradient)_\d+\.pb)?"
)


def file_names(ids: Sequence[str]) -> dict[str, str]:
    """A name for each id that is safe and distinct on any file system, case-blind ones included."""
    names, taken = {}, set()
    for name in ids:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)
        while stem.lower() in taken:
            stem += "_"
        names[name] = stem
        taken.add(stem.lower())
    return names


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, its contents replace the earlier export in `folder`."""
    try:
        is_new = not folder.exists()
        if is_new:
            folder.mkdir(parents=True)
        elif not folder.is_dir():
            raise InputError(f"cannot export to {folder}: it is not a folder")
        _clear_leftovers(folder)
        _earlier_export(folder)  # to refuse before the work, not after it
        # Inside the folder, which may be a mount point, since a rename cannot cross file systems.
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
        try:
            for part in ("new", "old"):
                (scratch / part).mkdir()
            yield scratch / "new"
            _swap(folder, scratch / "new", scratch / "old")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    folder.rmdir()  # only if nothing was put in it
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None


def _clear_leftovers(folder: Path) -> None:
    """Remove what a killed export left: its scratch folder, and any tests that it had moved in already."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        if scratch.is_dir() and not scratch.is_symlink() and set(os.listdir(scratch)) <= {"new", "old"}:
            if not os.path.lexists(folder / MANIFEST):
                for manifest in scratch.glob(f"*/{MANIFEST}"):
                    for name in _earlier_export(folder, manifest)[1:]:
                        shutil.rmtree(folder / name)
            shutil.rmtree(scratch)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """The manifest leaves first and arrives last, so a folder that has one is complete."""
    leaving = _earlier_export(folder)
    arriving = sorted(os.listdir(new), key=lambda name: name == MANIFEST)
    for name in set(arriving).difference(leaving):
        if os.path.lexists(folder / name):
            raise InputError(f"cannot export to {folder}: it has a {name} that no export wrote")
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in arriving]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.rename(source)
        raise


def _earlier_export(folder: Path, listing: Path | None = None) -> list[str]:
    """The names in `folder` that an earlier export wrote, the manifest first."""
    if not os.path.lexists(listing := listing or folder / MANIFEST):
        return []
    try:
        manifest = json.loads(listing.read_bytes())
        names = list(manifest["tests"])
        ours = (
            "gradcheck" in manifest and manifest["format"] == FORMAT and all(map(_TEST_NAME.fullmatch, names))
        )
    except (ValueError, LookupError, TypeError):
        ours = False
    if not ours:
        raise InputError(
            f"cannot export to {folder}: its {MANIFEST} is not that of an export in format {FORMAT}"
        )
    names = [name for name in names if (folder / name).is_dir()]
    for name in names:
        for path in (folder / name).rglob("*"):
            if not _TEST_PART.fullmatch(path.relative_to(folder / name).as_posix()):
                raise InputError(f"cannot export to {folder}: replacing the earlier export would lose {path}")
            check_replaceable(path)
    check_replaceable(listing)
    return [MANIFEST, *names]
