"""`airflow dags test` for `freshrank run`: `python -m freshrank_airflow.attended DAG`.

Each line of standard input is the configuration of one run, and a line of standard output says that it has ended.
All else goes to standard error. The stages of all those runs share one warm process.
"""

import json
import os
import sys
from datetime import UTC, datetime

from freshrank.commands import RUNNER
from freshrank.settings import shipped
from freshrank.startup import start_lean
from freshrank_airflow.subprocesses import Subprocess


def main(name: str) -> None:
    endings = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    Subprocess.warm = Subprocess(RUNNER)
    from airflow.dag_processing.dagbag import DagBag

    from freshrank_airflow.sensor import LogsSensor

    bag = DagBag(shipped("dags") / "retrain.py")
    if name not in bag.dags:
        sys.exit(f"There is no DAG {name}: {bag.import_errors}")
    dag = bag.dags[name]
    # Airflow 3.3 crashes at the end of a test of a DAG that has a deadline. A manual run has none anyway.
    dag.deadline = None
    # With no scheduler, a run that was interrupted stays "running", and would keep the turn.
    LogsSensor.takes_turns = False
    for line in sys.stdin:
        # A test deletes any earlier run of the same logical date, so each gets its own.
        print(dag.test(logical_date=datetime.now(UTC), run_conf=json.loads(line)).state, file=endings)


if __name__ == "__main__":
    start_lean()
    main(sys.argv[1])
