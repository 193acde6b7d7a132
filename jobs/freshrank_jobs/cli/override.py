"""The second step of `freshrank rollback` and `freshrank promote`: the version gets the newest feature snapshot."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC

from freshrank.errors import FreshrankError, error_summary
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.startup import hide_gpus
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.state.snapshots import live_snapshot, served_since_live_version
from freshrank_jobs.cli.console import results
from freshrank_jobs.local.output import output_to


@contextmanager
def renewing_features(settings: Settings, spec: Spec) -> Iterator[None]:
    """Follow the block's override with the newest snapshot, also if MLflow or a server has not confirmed it."""
    releases = ReleaseLog(open_workspace(settings, spec.name))
    before = releases.live
    try:
        yield
    except FreshrankError:
        if (live := releases.live) != before and live and live.is_override:
            _renew(settings, spec)
        raise
    _renew(settings, spec)


def _renew(settings: Settings, spec: Spec) -> None:
    if (served := live_snapshot(workspace := open_workspace(settings, spec.name))) is None:
        return
    from freshrank_jobs.stages.refreshing import renew

    hide_gpus()
    try:
        with output_to(settings.log_file("refresh")):
            renew(settings, spec, served_since_live_version(workspace))
        served = live_snapshot(workspace) or served
    except Exception as error:  # The label has moved, and no failure here may look as if it had not.
        results.print(f"It stays live, but newer features could not be served: {error_summary(error)}")
        results.print("`freshrank refresh` tries again.")
    results.print(f"It has the features as of {served.cutoff.astimezone(UTC):%Y-%m-%d %H:%M} UTC.")
