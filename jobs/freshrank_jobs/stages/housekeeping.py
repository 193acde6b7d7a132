"""The hourly work for one pipeline: `python -m freshrank_jobs.stages.housekeeping SPEC`."""

import sys
from datetime import UTC, datetime
from pathlib import Path

from freshrank.errors import FreshrankError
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


def main() -> int:
    start_lean()
    exit_with_parent()
    try:
        keep_house(load_settings(), load_spec(Path(sys.argv[1])), datetime.now(UTC))
    except FreshrankError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
