import importlib
import sys

import pytest

from freshrank.startup import hiding


def test_a_hidden_package_is_missing_only_inside_the_block_and_one_already_loaded_stays(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with hiding("colorsys", "sys"):
        assert importlib.import_module("sys") is sys
        with pytest.raises(ImportError):
            importlib.import_module("colorsys")
    assert importlib.import_module("colorsys").ONE_THIRD == 1 / 3
