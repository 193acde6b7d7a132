"""How long Airflow takes to parse the DAGs of 100 specs. Run it with that Airflow's Python."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SPECS, ROUNDS = 100, 5
# The DAG processor has imported Airflow and its plugins before it forks for a file.
PARSE = """
import sys
from airflow import plugins_manager
from airflow.dag_processing.dagbag import DagBag
plugins_manager.get_plugin_info()
bag = DagBag(sys.argv[1])
assert not bag.import_errors, bag.import_errors
print(len(bag.dags), bag.dagbag_stats[0].duration.total_seconds())
"""


def main() -> None:
    documented = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[0]
    spec = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    with tempfile.TemporaryDirectory() as folder:
        (specs := Path(folder, "specs")).mkdir()
        for number in range(SPECS):
            (specs / f"{number}.yaml").write_text(spec.replace("name: feed", f"name: feed{number}"))
        (file := Path(folder, "freshrank_dags.py")).write_text(documented)
        environment = os.environ | {"AIRFLOW_HOME": folder, "FRESHRANK_PODS": "ranking/freshrank"}
        command = [sys.executable, "-P", "-c", PARSE, str(file)]
        rounds = [subprocess.check_output(command, env=environment, text=True).split()[-2:] for _ in range(ROUNDS)]
    seconds = sorted(float(each) for _, each in rounds)
    print(f"{rounds[0][0]} DAGs in {statistics.median(seconds):.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})")


if __name__ == "__main__":
    main()
