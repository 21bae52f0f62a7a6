"""Saving a failure for its maintainer: a script and a report, or for a command a folder."""

import io
from pathlib import Path

import numpy as np

from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.graph import write_together
from gradcheck.report.bug_report import bug_report
from gradcheck.report.markdown import fenced, inline
from gradcheck.report.reproduction import Reproduction, reproduction
from gradcheck.report.requests import save_requests
from gradcheck.report.script import script_of
from gradcheck.suite import Run, Skipped, Suite, check_for
from gradcheck.suite.export_folder import file_names


def save_reproducers(suite: Suite, run: Run, folder: Path) -> tuple[list[Path], list[Skipped]]:
    """One for each `fail` and `error`, expected or not. Returns them, and the ids that got none."""
    failed = {record.id: record for record in run.records if record.result.status in ("fail", "error")}
    stems = file_names(list(failed))
    saved, left_out = [], []
    for task in suite.tasks:
        check = None
        for pose, name in zip(task.poses, task.ids, strict=True):
            if name not in failed:
                continue
            try:
                check = check or check_for(task.case, task.dtype, suite.config.seed)
                found = reproduction(suite, check, pose, failed[name])
            except (InputError, UnsupportedError, BackendError) as error:
                left_out.append(Skipped(name, str(error)))
                continue
            saved.append(save_reproducer(found, suite, folder / stems[name]))
    return saved, left_out


def save_reproducer(found: Reproduction, suite: Suite, stem: Path) -> Path:
    """Returns the script or the folder."""
    if suite.config.command:
        save_requests(found, suite, stem)
        return stem
    script, files = script_of(found, suite), dict[Path, bytes | str]()
    steps = [fenced(script.text.rstrip(), "python")]
    if script.data:
        np.savez(archive := io.BytesIO(), allow_pickle=False, **script.data)
        files[stem.with_suffix(".npz")] = archive.getvalue()
        steps.append(f"Its large arrays are in {inline(stem.name)}.npz, which must lie beside it.")
    files[stem.with_suffix(".md")] = bug_report(found, suite, "\n\n".join(steps))
    write_together(files | {stem.with_suffix(".py"): script.text})
    return stem.with_suffix(".py")
