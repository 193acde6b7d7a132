"""`airflow dags test` for `freshrank run`: `python -m freshrank_airflow.attended DAG CONF`.

Airflow 3.3 crashes at the end of a successful test of a DAG that has a deadline, and leaves the run unfinished.
"""

import json
import sys
from datetime import UTC, datetime

from freshrank.startup import start_lean

if __name__ == "__main__":
    start_lean()
    from airflow.dag_processing.dagbag import DagBag

    from freshrank.settings import shipped

    bag = DagBag(shipped("dags") / "retrain.py")
    if sys.argv[1] not in bag.dags:
        sys.exit(f"There is no DAG {sys.argv[1]}: {bag.import_errors}")
    dag = bag.dags[sys.argv[1]]
    dag.deadline = None  # Only in this copy. A manual run has none anyway.
    # A test deletes any earlier run of the same logical date, so each gets its own.
    dag.test(logical_date=datetime.now(UTC), run_conf=json.loads(sys.argv[2]))
