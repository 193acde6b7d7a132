import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.race import medians, race


def test_contenders_alternate_and_a_missed_target_is_called_that():
    order, speeds = [], iter([100, 10, 300, 10, 5000, 10])

    def contender(name):
        return lambda: order.append(name) or {"speed": next(speeds)}

    results = race({name: contender(name) for name in ("freshrank", "one Example a row")}, 3)
    assert order == ["freshrank", "one Example a row"] * 3
    line = report.tables("a machine", {"extraction": medians(results)}).splitlines()[4]
    assert [cell.strip() for cell in line.split("|")[2:5]] == ["30", ">= 40", "missed"]


@pytest.mark.quality
def test_the_benchmarks_run_and_every_trainer_learns(tmp_path):
    options = ["--share", "0.02", "--rounds", "1", "--out", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "training", "ladder", "streaming", *options]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    rounds = json.loads((tmp_path / "results.json").read_text())["rounds"]
    aucs = [figures["auc"][0] for suite in rounds.values() for figures in suite.values() if "auc" in figures]
    assert (len(aucs), min(aucs) > 0.52, max(aucs) < 0.85) == (16, True, True)
    assert (tmp_path / "results.png").stat().st_size > 10_000
