"""Where one pipeline keeps what it publishes."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from freshrank.periods import Period
from freshrank.remote import Remote
from freshrank.settings import Settings


@dataclass(frozen=True)
class Workspace:
    root: Path
    bulk: Remote | None = None  # for new records, checkpoints and exports

    @classmethod
    def of(cls, settings: Settings, name: str) -> "Workspace":
        return cls(
            settings.storage / name, Remote.parse(settings.bulk_storage) / name if settings.bulk_storage else None
        )

    @property
    def records(self) -> Path:
        return self.root / "records"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def quarantine(self) -> Path:
        return self.root / "quarantine"

    @property
    def checks(self) -> Path:
        return self.root / "checks"

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    @property
    def deadlines(self) -> Path:
        return self.root / "deadlines"

    @property
    def incidents(self) -> Path:
        return self.root / "incidents"

    @property
    def windows(self) -> Path:
        return self.root / "windows"

    @property
    def rejected(self) -> Path:
        return self.root / "rejected"

    @property
    def claims(self) -> Path:
        return self.root / "claims"

    @property
    def meetings(self) -> Path:
        return self.root / "meetings"

    def day(self, day: Period) -> Path:
        return self.records / day

    def revision(self, day: Period, revision: str) -> Path:
        return self.day(day) / revision

    def window(self, name: str) -> Path:
        return self.windows / f"{name}.json"

    def lock(self, name: str) -> FileLock:
        """Held by one process at a time, and freed if that process dies."""
        return FileLock(self.root / "locks" / name)
