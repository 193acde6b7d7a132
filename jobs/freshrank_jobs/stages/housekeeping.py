"""The hourly work for one pipeline: `python -m freshrank_jobs.stages.housekeeping SPEC`."""

import sys
from datetime import UTC, datetime
from pathlib import Path

from freshrank.errors import exiting_on_error
from freshrank.operations.alerts.incidents import Incidents
from freshrank.operations.alerts.live_model import check_freshness
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings, load_settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank.startup import exit_with_parent, start_lean


def keep_house(settings: Settings, spec: Spec, now: datetime) -> None:
    try:
        # This comes first, because on a full disk the alerts cannot be stored until it has made room.
        for removed in apply_retention(settings, spec, now):
            print("Removed", removed)
    finally:
        check_freshness(settings, spec, now)
        Incidents.of(settings, spec.name).deliver()


def main() -> None:
    start_lean()
    exit_with_parent()
    with exiting_on_error():
        keep_house(load_settings(), load_spec(Path(sys.argv[1])), datetime.now(UTC))


if __name__ == "__main__":
    main()
