import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import onnxruntime

from gradcheck.backends import BUILTINS
from gradcheck.cli.backends import command


def test_the_listing_shows_versions_without_importing_an_engine():
    script = (
        "import sys; from gradcheck.cli.backends import command; command();"
        "assert not {'onnxruntime', 'tvm', 'openvino', 'cv2', 'tinygrad', 'tract'} & set(sys.modules)"
    )
    listing = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    rows = {words[0]: words[1:] for words in map(str.split, listing.splitlines()) if words}
    assert rows.keys() >= BUILTINS.keys()
    assert rows["onnxruntime"][0] == onnxruntime.__version__


def test_the_listing_says_how_to_get_what_is_absent(monkeypatch, capsys):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    command()
    listing = capsys.readouterr().out
    assert 'pip install ".[tvm]"' in listing
    assert "mxnet==1.9.1" in listing


def test_every_extra_that_is_recommended_exists():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    recommended = {
        extra for builtin in BUILTINS.values() for extra in re.findall(r"\.\[(.+)]", builtin.install)
    }
    assert {"tvm", "torch", "onnx-ad"} <= recommended <= project["optional-dependencies"].keys()
