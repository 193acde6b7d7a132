"""`freshrank refresh` puts a snapshot of the newest logs behind the live weights."""

from datetime import UTC, datetime

from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.opening import open_workspace
from freshrank.state.snapshots import can_be_refreshed, live_snapshot
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.local.output import output_to
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.stages.refreshing import make_snapshot, renew


def refresh_live(settings: Settings, spec: Spec) -> None:
    if can_be_refreshed(workspace := open_workspace(settings, spec.name)):
        progress.print("Reading the newest logs with Spark")
        quiet_spark(settings, 0)
    with output_to(settings.log_file("refresh")):
        cutoff = make_snapshot(settings, spec, datetime.now(UTC)).cutoff.astimezone(UTC)
        now = "now" if renew(settings, spec) else "already"
    whose = f"live model {now}" if live_snapshot(workspace) else "challenger"
    results.print(f"The {whose} has the features as of {cutoff:%Y-%m-%d %H:%M} UTC.")
