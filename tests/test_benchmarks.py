import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.accelerator.bundle import Case
from benchmarks.race import medians, race
from freshrank_models.distributed.devices import has_bfloat16


def test_contenders_alternate_and_their_medians_are_reported():
    order, speeds = [], iter([100, 10, 300, 10, 5000, 10])

    def contender(name):
        return lambda: order.append(name) or {"speed": next(speeds)}

    results = race({name: contender(name) for name in ("freshrank", "a peer")}, 3)
    assert order == ["freshrank", "a peer"] * 3
    line = report.tables("a machine", {"training": medians(results)}).splitlines()[4]
    assert [cell.strip() for cell in line.split("|")[1:3]] == ["freshrank", "300"]


@pytest.mark.slow
def test_the_exported_step_runs_through_jax_and_a_wrong_result_is_caught(tmp_path):
    root = Path(__file__).parents[1]
    prepare = [sys.executable, "-m", "benchmarks.accelerator.prepare", tmp_path, "--batch-sizes", "256"]
    subprocess.run(prepare, cwd=root, check=True, capture_output=True)
    # `make test-slow` installs this environment, which has JAX and neither TensorFlow nor freshrank.
    run = [root / ".venv-peers/bin/python", "-m", "benchmarks.accelerator", tmp_path, "--alone", "--seconds", "0.05"]
    # The bfloat16 case is given a step that goes twice as far.
    case, _ = Case.all_in(tmp_path)
    replace(case, program=case.program.replace("5.000000e-02", "1.000000e-01")).write(tmp_path)
    done = subprocess.run(run, cwd=root, capture_output=True, text=True)
    assert done.stderr.endswith("These do not agree with the CPU step: 256 bfloat16 freshrank.\n")
    found = json.loads((tmp_path / "accelerator.json").read_text())["cases"]
    assert found["256 bfloat16"]["freshrank"]["table_error"] == pytest.approx(1, abs=0.1)
    assert found["256 float32"]["freshrank"]["table_error"] < 1e-4
    assert found["256 float32"]["freshrank"]["loss_error"] < 1e-4
    assert found["256 float32"]["freshrank"]["speed"] > 0


@pytest.mark.quality
def test_the_benchmarks_run_and_every_trainer_learns(tmp_path):
    options = f"ARGS=training whole_job --share 0.1 --rounds 1 --out {tmp_path}"
    subprocess.run(["make", "bench", options], cwd=Path(__file__).parents[1], check=True, capture_output=True)
    rounds = json.loads((tmp_path / "results.json").read_text())["rounds"]
    aucs = [figures["auc"][0] for suite in rounds.values() for figures in suite.values()]
    assert len(aucs) == 2 + 15 * (1 + has_bfloat16())
    assert 0.55 < min(aucs) < max(aucs) < 0.85


@pytest.mark.quality
def test_the_benchmark_of_a_long_history_measures_each_cost(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "old_age", "--share", "0.01", "--rounds", "1", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    ages = json.loads((tmp_path / "results.json").read_text())["rounds"]["old_age"]
    assert [sum(rounds[0] > 0 for rounds in costs.values()) for costs in ages.values()] == [5, 5]
