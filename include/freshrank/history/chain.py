"""Names each snapshot by all the rows that went into it, so that a corrected day renames every snapshot after it."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from itertools import accumulate

from freshrank.periods import Period
from freshrank.records.manifest import revision_of
from freshrank.storage.documents import Document, digest


class Deliveries(Document):
    """Every period that has been read with the same settings, and the digest of the rows that it last had."""

    KIND = "deliveries"
    BY_PERIOD = ("periods",)

    periods: dict[Period, str] = {}
    # The periods that were read only before an edit to the spec, each with the features that the edit left alone.
    inherited: dict[Period, list[str]] = {}
    origin: str = ""  # the settings after which their snapshots are named

    def inheriting(self, other: "Deliveries", settings: str, features: Collection[str]) -> "Deliveries":
        """Add the periods that only these other settings have read."""
        added = {
            day: [name for name in features if name in other.inherited.get(day, features)]
            for day in other.periods.keys() - self.periods.keys()
        }
        return Deliveries(
            periods=other.periods | self.periods,
            inherited=self.inherited | added,
            origin=self.origin if self.periods else other.origin or settings,
        )

    def plus(self, deliveries: Mapping[Period, str]) -> "Deliveries":
        """Add periods that have been read with these settings."""
        periods = dict(sorted((self.periods | dict(deliveries)).items()))
        inherited = {day: names for day, names in self.inherited.items() if day not in deliveries}
        return Deliveries(periods=periods, inherited=inherited, origin=self.origin)


def events_name(day: Period, delivery: str) -> str:
    """Name the blob with a period's events."""
    return f"events/{day}/{delivery}"


class Chain:
    def __init__(
        self, settings: str, deliveries: Mapping[Period, str], uncounted: Collection[tuple[Period, str | None]] = ()
    ) -> None:
        """`uncounted` has the quarantined periods, each with the delivery that is meant, or None for any."""
        left_out, self.deliveries = set(uncounted), deliveries
        self.counted = sorted(day for day, rows in deliveries.items() if not {(day, rows), (day, None)} & left_out)
        self._links = list(accumulate(((day, deliveries[day]) for day in self.counted), digest, initial=settings))

    def revision(self, day: Period) -> str:
        return revision_of(self.deliveries[day], self._link(day))

    def events(self, day: Period) -> str:
        return events_name(day, self.deliveries[day])

    def snapshot(self, day: Period) -> str:
        """Name the blob with the snapshot at a period's end."""
        return f"snapshots/{day}/{self._link(day)}"

    def _link(self, day: Period) -> str:
        return self._links[bisect_right(self.counted, day)]
