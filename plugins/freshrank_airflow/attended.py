"""`airflow dags test` for `freshrank run`: `python -m freshrank_airflow.attended DAG CONF`.

Airflow 3.3 crashes at the end of a successful test of a DAG that has a deadline, and leaves the run unfinished.
"""

import json
import sys
from contextlib import suppress
from datetime import UTC, datetime

from freshrank.startup import start_lean


def _serve_only_the_newest_api() -> None:
    """Tasks here call the newest version of Airflow's execution API, and building the older ones takes seconds."""
    from airflow.api_fastapi.execution_api import versions
    from airflow.api_fastapi.execution_api.routes import execution_api_router as router
    from cadwyn import HeadVersion, Version, VersionBundle
    from cadwyn.route_generation import _DELETED_ROUTE_TAG

    router.routes[:] = [route for route in router.routes if _DELETED_ROUTE_TAG not in getattr(route, "tags", ())]
    versions.bundle = VersionBundle(HeadVersion(), Version(versions.bundle.versions[0].value))


if __name__ == "__main__":
    start_lean()
    with suppress(ImportError):  # These are internals. If they have moved, the run is only slower.
        _serve_only_the_newest_api()
    from airflow.dag_processing.dagbag import DagBag

    from freshrank.settings import shipped
    from freshrank_airflow.execution.sensor import LogsSensor

    bag = DagBag(shipped("dags") / "retrain.py")
    if sys.argv[1] not in bag.dags:
        sys.exit(f"There is no DAG {sys.argv[1]}: {bag.import_errors}")
    dag = bag.dags[sys.argv[1]]
    dag.deadline = None  # Only in this copy. A manual run has none anyway.
    # With no scheduler, a run that was interrupted stays "running", and would keep the turn.
    LogsSensor.takes_turns = False
    # A test deletes any earlier run of the same logical date, so each gets its own.
    dag.test(logical_date=datetime.now(UTC), run_conf=json.loads(sys.argv[2]))
