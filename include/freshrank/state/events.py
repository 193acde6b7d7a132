"""What has happened to a pipeline that neither its runs, its releases nor its quarantine record."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document


class Event(Document):
    KIND = "event"

    kind: Literal["refresh", "withdrawal", "failure", "experiment"]
    title: str
    detail: str = ""
    by: str | None = None
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    airflow_run: str | None = None
    mlflow_page: str | None = None  # the address of a run in MLflow's UI, after the `#`

    def record(self, workspace: Workspace) -> None:
        workspace.documents.put(f"{self.kind}/{self.at:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}", self)


def events_before(workspace: Workspace, kind: str, moment: datetime) -> Iterator[Event]:
    """Yield the events of one kind, the newest first."""
    last = f"{kind}/{moment.astimezone(UTC):%Y%m%dT%H%M%S%f}"
    return (event for _, event in workspace.documents.descending(Event, f"{kind}/", last))
