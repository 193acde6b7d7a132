import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tests.terminal import Terminal


@pytest.fixture(scope="session")
def made(released_python, tmp_path_factory):
    """Where the released code made its home, and an untouched copy of all that is there."""
    folder = tmp_path_factory.mktemp("made")
    released_python(Path(__file__).with_name("make_home.py"), folder)
    return folder, shutil.copytree(folder, folder.with_name("untouched"), symlinks=True)


@pytest.fixture(scope="session")
def engines():
    """Every database engine that this process has used. MLflow's would keep a replaced file open."""
    used = set()
    sa.event.listen(sa.Engine, "engine_connect", lambda connection: used.add(connection.engine))
    return used


@pytest.fixture
def old(made, engines):
    """A home as the release left it, at the path where it was made, with its specs and what the release reported."""
    folder, untouched = made
    for engine in engines:
        engine.dispose()
    shutil.rmtree(folder)
    shutil.copytree(untouched, folder, symlinks=True)
    expected = json.loads((folder / "expected.json").read_text())
    specs = {name: folder / f"{name}.yaml" for name in ("shop", "news")}
    return SimpleNamespace(
        folder=folder, home=folder / "home", freshrank=Terminal(folder / "home"), **specs, **expected
    )
