import json
import subprocess
import sys
from pathlib import Path


def test_the_training_benchmark_runs_and_reports_both_contenders():
    command = [sys.executable, "-m", "benchmarks.training", "--rows", "32768", "--rounds", "1"]
    result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert result["table_rows"] > 2_500_000
    assert result["median_samples_per_second"].keys() == {"freshrank", "stock_keras"}
    assert 0.55 < result["holdout_auc"]["freshrank"] < result["holdout_auc"]["best_possible"]
