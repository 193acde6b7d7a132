import json
import subprocess
import sys
from pathlib import Path


def test_the_training_benchmark_runs_and_both_contenders_learn():
    command = [sys.executable, "-m", "benchmarks.training", "--rows", "32768", "--rounds", "1"]
    result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert result["table_rows"] > 2_500_000
    assert all(auc > 0.55 for auc in result["holdout_auc"].values())
