"""Run the suite or the tests from a clone, with nothing installed but Python 3.11 or later.

    python3 scripts/dev.py run [ARGUMENTS]     gradcheck run ARGUMENTS
    python3 scripts/dev.py test [ARGUMENTS]    pytest ARGUMENTS
    python3 scripts/dev.py install             only install

The first use installs the project into .venv, or into the folder that GRADCHECK_VENV names. Later uses
install again only if pyproject.toml has changed.
"""

# An older Python has to get as far as the version check, so this file uses no recent syntax.

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_PYTHON = (3, 11)
COMMANDS = {"run": ["-m", "gradcheck", "run"], "test": ["-m", "pytest"], "install": None}


def fail(message):
    print("error: " + message, file=sys.stderr)
    sys.exit(2)


def succeeds(*command):
    """Run a step of the installation. Standard output is kept for the command that was asked for."""
    try:
        return subprocess.call([str(word) for word in command], stdout=sys.stderr) == 0
    except OSError:
        return False


def install(environment):
    """The interpreter of an environment that holds this clone and what its tests need."""
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = environment / "gradcheck.stamp"
    # An editable install points at its clone, so a clone that has moved is installed again too.
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing gradcheck into {environment}", file=sys.stderr)
    has_pip = python.exists() and succeeds(python, "-c", "import pip")
    if not has_pip and not succeeds(sys.executable, "-m", "venv", environment):
        fail(f"could not create {environment}. On Debian and Ubuntu, install python3-venv first.")
    pip = [python, "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    if not succeeds(*pip, "--editable", f"{ROOT}[test]"):
        fail("pip could not install the project. Its output is above.")
    stamp.write_text(wanted)
    return python


def main(arguments):
    if not arguments or arguments[0] not in COMMANDS:
        asked = arguments[:1] in (["-h"], ["--help"])
        print(__doc__, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if sys.version_info < OLDEST_PYTHON:
        fail(
            "gradcheck needs Python {}.{} or later, and this is {}".format(
                *OLDEST_PYTHON, sys.version.split()[0]
            )
        )
    python = install(Path(os.environ.get("GRADCHECK_VENV") or ROOT / ".venv").absolute())
    if COMMANDS[arguments[0]] is None:
        return 0
    if arguments[0] == "test" and ROOT not in (Path.cwd(), *Path.cwd().parents):
        os.chdir(ROOT)
    # As if the environment were activated, so that its programs (gradcheck, mpiexec) are found.
    os.environ["PATH"] = str(python.parent) + os.pathsep + os.environ.get("PATH", os.defpath)
    command = [str(python), *COMMANDS[arguments[0]], *arguments[1:]]
    if os.name == "nt":  # There, exec returns to the shell at once and loses the exit status.
        return subprocess.call(command)
    os.execv(command[0], command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
