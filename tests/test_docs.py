"""The manual's examples run, its commands exist and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# The training page needs scikit-learn, and has a test of its own.
RUNNABLE = [page for page in PAGES if "```python" in page.read_text("utf-8") and page.stem != "training"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def name(page):
    return page.name


@pytest.mark.parametrize("page", RUNNABLE, ids=name)
def test_the_python_examples_run(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    for framework in re.findall(r"^import (torch|jax|mlx)\b", code, re.MULTILINE):
        pytest.importorskip(framework)
    (tmp_path / "example.py").write_text(code, "utf-8")
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@cache
def usage(command):
    done = subprocess.run(
        [sys.executable, "-m", "gradcheck", command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_commands_and_their_flags_exist(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    for line in lines + re.findall(r"`(gradcheck [^`]*)`", page.read_text("utf-8")):
        if line.startswith("gradcheck "):
            _, command, *words = shlex.split(line.rstrip("\\"), comments=True)
            assert [word for word in words if word.startswith("--") and word not in usage(command)] == [], (
                line
            )


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_toml_examples_parse(page):
    assert all(tomllib.loads(block) for block in blocks(page, "toml"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
