"""`freshrank refresh` puts a snapshot of the newest logs behind the live weights."""

from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import REFRESH
from freshrank.startup import hide_gpus, output_to
from freshrank.state.releases import live_snapshot
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.context import Context
from freshrank_jobs.stages.runner import stage_function


def refresh_live(settings: Settings, spec: Spec) -> None:
    context, (snapshot, release) = Context(settings, spec), REFRESH
    hide_gpus()
    progress.print(snapshot.activity.capitalize())
    with output_to(settings.log_file("refresh")):
        cutoff, now = (stage_function(stage)(context) for stage in (snapshot, release))
    whose = f"live model {now}" if live_snapshot(context.workspace) else "challenger"
    results.print(f"The {whose} has the features as of {cutoff}.")
