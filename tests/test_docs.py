import re
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from freshrank.operations.alerts.messages import Kind
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec

ROOT = Path(__file__).parents[1]


def first_column(page):
    """Of the page's first section."""
    section = (ROOT / "docs" / page).read_text().split("\n## ")[1]
    return set(re.findall(r"^\| `([\w.]+)` \|", section, re.MULTILINE))


def test_the_spec_page_lists_every_key_and_no_other():
    keys = set()
    for name, field in Spec.model_fields.items():
        section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        keys |= {f"{name}.{key}" for key in field.annotation.model_fields} if section else {name}
    assert first_column("spec.md") == keys


def test_the_operations_page_lists_every_setting_and_no_other():
    assert first_column("operations.md") == {f"FRESHRANK_{name.upper()}" for name in Settings.model_fields}


def test_the_readmes_spec_loads(tmp_path):
    (tmp_path / "feed.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    assert load_spec(tmp_path / "feed.yaml").name == "feed"


def test_the_runbook_has_an_entry_for_every_alert():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert {heading.lower().replace(" ", "-") for heading in headings} == set(get_args(Kind))
