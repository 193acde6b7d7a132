import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def test_a_wheel_finds_its_own_dags_and_specs_and_claims_only_its_own_names(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert all(path.name.startswith("freshrank") for path in site.iterdir())
    probe = "from freshrank.settings import shipped; print(shipped('dags'), shipped('include/pipelines'), sep='\\n')"
    dags, specs = map(Path, subprocess.check_output([sys.executable, "-c", probe], cwd=site, text=True).splitlines())
    assert dags.is_relative_to(site)
    assert (dags / "retrain.py").is_file()
    assert (specs / "movietweetings.yaml").is_file()
    assert (dags.parent / "docs/runbook.md").is_file()
