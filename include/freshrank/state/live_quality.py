"""The live model's quality, day by day."""

from itertools import islice

from freshrank.evaluation.live_quality import LiveQuality
from freshrank.periods import Period
from freshrank.state.workspace import Workspace

PERIODS = 30


def recent_quality(workspace: Workspace, before: Period | None = None) -> list[LiveQuality]:
    """Return the newest periods' measurements, oldest first."""
    return [each for _, each in islice(workspace.documents.descending(LiveQuality, before=before), PERIODS)][::-1]
