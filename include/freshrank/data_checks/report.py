"""Records what the data checks found on one revision of one day."""

from datetime import UTC, datetime

from pydantic import Field

from freshrank.data_checks.profile import Profile
from freshrank.data_checks.rules import Finding
from freshrank.periods import Period
from freshrank.storage.documents import Document


class DataReport(Document):
    KIND = "data_report"

    day: Period
    revision: str
    profile: Profile
    judged: bool  # False for the history that a pipeline starts with, which later days are only compared with
    findings: list[Finding]
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]
