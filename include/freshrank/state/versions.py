"""The pipeline's versions and their outcomes. This table is the truth, and MLflow's tags mirror it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import sqlalchemy as sa

from freshrank.errors import PermanentError
from freshrank.lifecycle.versions import Version
from freshrank.periods import Period
from freshrank.state.tables import versions
from freshrank.state.workspace import Workspace

_FIELDS = [field.name for field in fields(Version)]
_NEWEST_FIRST = versions.c.day.desc(), versions.c.number.desc()


@dataclass(frozen=True)
class Versions:
    workspace: Workspace

    def get(self, number: int) -> Version | None:
        return next(iter(self._find(versions.c.number == number)), None)

    def of_run(self, run: str) -> Version | None:
        return next(iter(self._find(versions.c.run == run)), None)

    def around(self, day: Period) -> list[Version]:
        """Return all that the lifecycle's rules need for a run of `day`, however many versions there are.

        That is the baseline, every version from its day up to `day`, and the newest promoted one.
        """
        promoted = versions.c.outcome == "promoted"
        baseline = self._find(promoted, versions.c.day < day, versions.c.has_plan, order=_NEWEST_FIRST, limit=1)
        since = self._find(versions.c.day <= day, versions.c.day >= (baseline[0].day if baseline else ""))
        newest = self._find(promoted, order=_NEWEST_FIRST, limit=1)
        return sorted({*since, *newest}, key=lambda version: version.number)

    def once_live(self, since: Period) -> list[Version]:
        """Return the versions of this day or later that have been live."""
        return [version for version in self._find(versions.c.day >= since) if version.last_release is not None]

    def last_live(self, limit: int) -> list[Version]:
        """Return the versions that have been live and were not rolled back, from the live one backwards."""
        standing = versions.c.last_release.is_not(None), versions.c.outcome != "rolled_back"
        return self._find(*standing, order=[versions.c.last_release.desc()], limit=limit)

    def held(self) -> Version | None:
        return next(iter(self._find(versions.c.outcome == "held")), None)

    def has_served(self, day: Period) -> bool:
        """Tell whether a version of this day or a later one is live or held."""
        return bool(self._find(versions.c.outcome.in_(["promoted", "held"]), versions.c.day >= day, limit=1))

    def rolled_back(self) -> list[Version]:
        return self._find(versions.c.outcome == "rolled_back")

    def with_stored_model(self) -> list[Version]:
        return self._find(versions.c.model == "stored")

    def unmirrored(self) -> list[Version]:
        """Return the versions whose outcome MLflow has not been told."""
        return self._find(versions.c.mirrored == sa.false())

    def add(self, version: Version) -> None:
        """Record a version whose tags MLflow has already. One that is known keeps its outcome."""
        with self.workspace.transaction():
            if (known := self.get(version.number)) is None:
                self.workspace.database.insert(versions, asdict(version) | {"mirrored": True})
            elif known.run != version.run:
                raise PermanentError(
                    f"The registry gave {version.run} the number {version.number}, which {known.run} has had. Set "
                    "FRESHRANK_MLFLOW_URI to the registry that this pipeline has been using, or give it a new name."
                )
            elif version.has_plan:
                self._update(version, has_plan=True)

    def record_outcome(self, version: Version) -> None:
        outcome = {"outcome": version.outcome, "reason": version.reason, "last_release": version.last_release}
        self._update(version, mirrored=False, **outcome)

    def mark_mirrored(self, version: Version) -> None:
        self._update(version, mirrored=True)

    def mark_model_removed(self, version: Version) -> None:
        self._update(version, model="removed")

    def pin_released(self) -> None:
        """Exempt from retention the models of all versions that a rollback could go to now."""
        standing = versions.c.last_release.is_not(None), versions.c.outcome != "rolled_back"
        self.workspace.database.update(versions, *standing, model="pinned")

    def _update(self, version: Version, **values: object) -> None:
        self.workspace.database.update(versions, versions.c.number == version.number, **values)

    def _find(
        self, *conditions: sa.ColumnElement[bool], order: Sequence[Any] = (), limit: int | None = None
    ) -> list[Version]:
        database = self.workspace.database
        query = database.select(versions, *_FIELDS).where(*conditions).order_by(*order).limit(limit)
        found = [Version(*row) for row in database.rows(query)]
        return found if order else sorted(found, key=lambda version: version.number)
