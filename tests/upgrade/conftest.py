import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.terminal import Terminal

# The commit of each release. What it stored, and what was written against it, must work with today's code.
RELEASED = "3619dd92ed988a7228673b816aa8c91f561bc699"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The released commit's files."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def released_python(released):
    """Runs Python with the released packages in place of today's."""
    path = os.pathsep.join(str(released / folder) for folder in ("include", "models", "jobs", "plugins", "."))

    def run(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": path} | variables
        return subprocess.check_output([sys.executable, "-P", *map(str, arguments)], env=environment, text=True)

    return run


@pytest.fixture(scope="session")
def made(released_python, tmp_path_factory):
    """Where the released code made its home, and an untouched copy of all that is there."""
    folder = tmp_path_factory.mktemp("made")
    released_python(Path(__file__).with_name("make_home.py"), folder)
    return folder, shutil.copytree(folder, folder.with_name("untouched"), symlinks=True)


@pytest.fixture
def old(made):
    """A home as the release left it, at the path where it was made, with its specs and what the release reported."""
    folder, untouched = made
    shutil.rmtree(folder)
    shutil.copytree(untouched, folder, symlinks=True)
    expected = json.loads((folder / "expected.json").read_text())
    specs = {name: folder / f"{name}.yaml" for name in ("shop", "news")}
    return SimpleNamespace(
        folder=folder, home=folder / "home", freshrank=Terminal(folder / "home"), **specs, **expected
    )
