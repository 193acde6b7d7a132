import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tests.terminal import Terminal


def make(python, script, folder):
    """Return where the released code made its home, and an untouched copy of all that is there."""
    python(Path(__file__).with_name(script), folder)
    return folder, shutil.copytree(folder, folder.with_suffix(".untouched"), symlinks=True)


@pytest.fixture(scope="session")
def made(released_python, tmp_path_factory):
    return make(released_python, "make_home.py", tmp_path_factory.mktemp("made"))


@pytest.fixture(scope="session")
def made_held(second_release_python, tmp_path_factory):
    return make(second_release_python, "make_held_home.py", tmp_path_factory.mktemp("made"))


@pytest.fixture(scope="session")
def engines():
    """Every database engine that this process has used. MLflow's would keep a replaced file open."""
    used = set()
    sa.event.listen(sa.Engine, "engine_connect", lambda connection: used.add(connection.engine))
    return used


@pytest.fixture
def old(made, engines):
    return restored(made, engines, shop="shop.yaml", news="news.yaml")


@pytest.fixture
def held(made_held, engines):
    return restored(made_held, engines, shop="shop.yaml", paper="paper/pipeline.yaml")


def restored(made, engines, **spec_files):
    """A home as the release left it, at the path where it was made, with its specs and what the release reported."""
    folder, untouched = made
    for engine in engines:
        engine.dispose()
    shutil.rmtree(folder)
    shutil.copytree(untouched, folder, symlinks=True)
    expected = json.loads((folder / "expected.json").read_text())
    specs = {name: folder / file for name, file in spec_files.items()}
    return SimpleNamespace(
        folder=folder, home=folder / "home", freshrank=Terminal(folder / "home"), **specs, **expected
    )
