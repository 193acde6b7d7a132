"""A source says where a spec's rows come from, when a period's are complete, and when they became known."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from freshrank.errors import InputError
from freshrank.logs.arrival import BEHIND, Delivery, labels_until
from freshrank.logs.lister import Lister
from freshrank.logs.listing import Listing
from freshrank.periods import Period, is_hour, periods_between, shifted, start_of
from freshrank.spec.logs import DAY, HOUR, Join, Logs


@dataclass(frozen=True)
class Source:
    """Files, tables or a query. A source keeps what it has seen of them, so make a new one to look again."""

    logs: Logs
    lister: Lister = field(default_factory=Lister, compare=False, repr=False)

    def periods(self, join: Join | None = None) -> list[Period]:
        """List the periods that the logs, or a joined table, have a file, a folder or a partition for."""
        return self.lister.periods((join or self.logs).path)

    def listing(self, *periods: Period) -> Listing:
        """List the logs of these periods. Logs without {day} have the same files for all."""
        return self.lister.listing(self.logs.path, periods or [""]) if self.logs.path else Listing("the query")

    def tables(self, day: Period) -> dict[str, Listing]:
        """List the query's other files, for the period and for the time after it in which its labels may arrive."""
        paths = {name: table.path for name, table in self.logs.tables.items()}
        return {name: self.lister.listing(path, self._label_span(path, day)) for name, path in paths.items()}

    def copies(self, join: Join, days: Iterable[Period]) -> dict[Period, Listing]:
        """Map each of these days to the newest files of a joined table that are not after it."""
        if DAY not in join.path:
            return dict.fromkeys(days, self.lister.listing(join.path))
        copies = {}
        for day in days:
            dates = (date for date in reversed(self.periods(join)) if date <= (day if is_hour(day) else f"{day}T00"))
            listings = (self.lister.listing(join.path, [date]) for date in dates)
            copies[day] = next((listing for listing in listings if listing.entries), Listing(join.path))
        return copies

    def labels_until(self, day: Period) -> datetime:
        return labels_until(self.logs, day)

    def has_begun(self, day: Period) -> bool:
        return start_of(day, self.logs.timezone) <= datetime.now(UTC)

    def require_begun(self, day: Period) -> None:
        """Refuse a day in the future. Once its model was live, no real day's could replace it."""
        if not self.has_begun(day):
            raise InputError(
                f"{day} has not begun yet in {self.logs.timezone}. Check the date, and the name of its logs."
            )

    def require(self, day: Period) -> Listing:
        """List the logs of a period that can be learnt, or say why it cannot."""
        self.require_begun(day)
        if self.logs.label_delay and datetime.now(UTC) < (until := self.labels_until(day)):
            raise InputError(
                f"Labels for {day} may come until {until:%Y-%m-%d %H:%M}. Run it then, or pick an earlier day."
            )
        if (listing := self.listing(day)).entries or not self.logs.path:
            return listing
        others = [other for other in self.periods() if other != day]
        remedy = (
            f"The logs run from {others[0]} to {others[-1]}; pick one of those days" if others else "Check logs.path"
        )
        raise InputError(f"There are no logs for {day}: no data file is at {listing.path}. {remedy}.{listing.remark}")

    def has_arrived(self, day: Period, now: datetime) -> bool:
        return not self.shortfall(day, now)

    def shortfall(self, day: Period, now: datetime, by_hand: bool = False) -> str | None:
        """Say why the period's logs and late labels are not complete. A run `by_hand` does not wait for quiet files."""
        if by_hand and not (self.logs.time or self.logs.in_day_files):
            return None  # Such a log is whichever day is run.
        if now < (until := self.labels_until(day)):
            return f"They cannot be complete before {until.astimezone(UTC):%Y-%m-%d %H:%M} UTC."
        delivery = Delivery(self.lister, self.logs, self.logs.path, day, now, by_hand)
        if self.logs.path and (cause := replace(delivery, offset=(offset := self.offset(day))).shortfall()):
            return f"{cause} {self.offset_remark(offset)}" if offset else cause
        return next(filter(None, self._shortfalls_of_tables(delivery, until)), None)

    def offset(self, day: Period) -> float:
        """Return how many hours after a period the rows of its folder begin, as when another zone's clock cuts them."""
        if not (self.logs.in_day_files and self.logs.time):
            return 0
        from freshrank.logs.row_times import offset_of  # Airflow loads this module without Arrow.

        return offset_of(self.logs, {period: self.listing(period) for period in (shifted(day, -1), day)})

    def offset_remark(self, offset: float) -> str:
        unit, side = "hour" if self.logs.hourly else "day", "after" if offset > 0 else "before"
        return (
            f"The files of each {unit} begin about {abs(offset):g} h {side} that {unit} does in {self.logs.timezone}. "
            "If they are cut by another zone's clock, name that zone in logs.timezone, which also applies to times "
            "that are logged without one."
        )

    def _shortfalls_of_tables(self, main: Delivery, until: datetime) -> Iterator[str | None]:
        paths = [table.path for table in self.logs.tables.values()]
        spans = [(path, at) for path in paths if DAY in path for at in self._label_span(path, main.period)]
        for path, period in spans:
            table = replace(main, path=path, period=period)
            if table.end > until:
                is_behind = table.listing.modified < until.timestamp() and not (main.by_hand or table.is_overtaken)
                yield BEHIND.format(table.listing.path) if is_behind or not table.listing.entries else None
            elif table.listing.entries or not (
                is_hour(period) and table.is_overtaken and main.now >= until + main.patience
            ):
                yield table.shortfall()
        if self.logs.label_delay and paths and not any(DAY in path for path in paths) and not main.by_hand:
            # The labels are in the table that is written most often. One that the period left untouched holds none.
            newest = max(map(self.lister.listing, paths), key=lambda listing: listing.modified)
            if start_of(main.period, self.logs.timezone).timestamp() <= newest.modified < until.timestamp():
                yield BEHIND.format(newest.path)

    def _label_span(self, path: str, day: Period) -> list[Period]:
        """List the periods of a path from the start of `day` to the last moment at which its labels may arrive."""
        last, length = self.labels_until(day) - timedelta(microseconds=1), 13 if HOUR in path else 10
        return periods_between(day[:length], last.isoformat()[:length], hourly=HOUR in path)


def list_files(path: str) -> Listing:
    """List a file, a folder, a glob or a table that no spec names."""
    return Lister().listing(path)
