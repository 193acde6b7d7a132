"""When a pipeline was first scheduled, and first watched. Nothing pages for a time before that."""

from datetime import datetime
from typing import Literal

from freshrank.state.deadlines import Deadline
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

Observer = Literal["scheduler", "watchdog"]


class FirstSeen(Document):
    KIND = "first_seen"

    at: datetime


def existed_at(workspace: Workspace, observer: Observer, moment: datetime, now: datetime) -> bool:
    """Say whether the observer knew the pipeline at `moment`. If it has never seen it before, it does so `now`."""
    if (seen := workspace.documents.get(FirstSeen, observer)) is None:
        earlier = (each.scheduled for each in workspace.documents.all(Deadline).values())
        workspace.documents.put(observer, seen := FirstSeen(at=min([now, *earlier])))
    return seen.at <= moment
