import pytest

from tests.terminal import Terminal


@pytest.fixture(scope="session")
def freshrank(tmp_path_factory):
    return Terminal(tmp_path_factory.mktemp("a home"))
