"""Runs the manual's `sh` and `python` blocks as they stand. tests/kubernetes does so for the deployment page."""

import os
import re
import subprocess

import pytest

from tests.conftest import ROOT
from tests.terminal import Terminal

HOW_TO = ("logs", "experiments", "serving", "releases", "state", "operations")


def follow(pages, folder, public_data):
    """Run the pages in one shell, on a network of its own, and return what they printed. Nothing is downloaded."""
    script = "set -euo pipefail\ntrap 'kill $(jobs -p)' EXIT\n"
    for page in pages:
        for language, code in re.findall(
            r"^```(sh|python)\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.S | re.M
        ):
            script += code if language == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n"
    script = re.sub(r"SOURCE=https\S+", f"SOURCE={(public_data / 'movietweetings').as_uri()}", script)
    (folder / "manual.sh").write_text(script)
    environment = os.environ | {"PATH": f"{Terminal.program.parent}:{os.environ['PATH']}"}
    with (folder / "manual.log").open("w") as log:
        command = [ROOT / "tests/isolated", "bash", "manual.sh"]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log)
    printed = (folder / "manual.log").read_text()
    assert done.returncode == 0, printed[-3000:]
    return printed


@pytest.mark.manual
def test_the_tutorial_ranks_films_and_judges_a_counter_and_the_how_to_pages_go_on_from_it(tmp_path, public_data):
    printed = follow(["tutorial", *HOW_TO], tmp_path, public_data)
    assert "version 2, of 2013-08-31, is live" in printed
    known, unknown = re.findall(r"Version 2 ranks them so for \w+:\n(0\.\d\d)  The Shawshank Redemption\n", printed)
    assert known < unknown
    assert re.search(r"^counted +0\.\d{4} +[+-]0\.\d{4}", printed, re.M)
