import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import typer
from markdown.extensions.toc import slugify
from pydantic import BaseModel

from freshrank.operations.alerts import Kind
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank_jobs.cli.main import app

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


def test_the_commands_page_lists_every_setting_and_no_other():
    assert first_column("commands.md") == {f"FRESHRANK_{name.upper()}" for name in Settings.model_fields}


def test_the_readmes_spec_loads(tmp_path):
    (tmp_path / "feed.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    assert load_spec(tmp_path / "feed.yaml").name == "feed"


def test_the_runbook_has_an_entry_for_every_alert():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert {heading.lower().replace(" ", "-") for heading in headings} == set(get_args(Kind))


def test_the_site_builds_with_every_page_and_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", f"--site-dir={tmp_path}"]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


def test_the_readmes_links_lead_somewhere():
    for page, anchor in re.findall(r"\]\((docs/[^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text()):
        assert (ROOT / page).is_file()
        headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text(), re.MULTILINE) if anchor else []
        assert anchor in ["", *(slugify(heading, "-") for heading in headings)]


def test_every_command_that_the_manual_mentions_exists_with_its_options():
    commands = typer.main.get_command(app).commands
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]).replace("\\\n", "")
    blocks = "".join(re.findall(r"^```(?:sh|text)\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    found = re.findall(r"`freshrank ([a-z]+)([^`]*)`", text) + re.findall(r"^freshrank (\w+)([^#\n]*)", blocks, re.M)
    assert len(found) > 50
    for name, rest in found:
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known | {"--help"}, (name, rest)
