"""Each folder here holds what one release offered and wrote, as `record.py` saved it. None is ever edited."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from gradcheck.cli import main

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))

# The configs in them are test data, and the plugin would run them as suites.
collect_ignore = [release.name for release in RELEASES]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, tmp_path, monkeypatch):
    """A copy of the release's folder, as the current directory."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GRADCHECK_JOBS", "1")
    return folder


@pytest.fixture
def cli(release):
    def status(words):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(words))
        return stop.value.code

    return status
