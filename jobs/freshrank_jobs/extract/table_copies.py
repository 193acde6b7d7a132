"""Opens the copies of a joined table that some days' rows need."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Self

from freshrank.history.clock import Clock
from freshrank.history.copies import TableCopy, as_of_now, copies_by_time, served_spells
from freshrank.logs.input_files import InputFiles, joined_days
from freshrank.logs.logged_column import require_columns
from freshrank.periods import Period
from freshrank.records.column_origins import JoinUse
from freshrank.spec import Spec
from freshrank.spec.logs import Join, Table
from freshrank_jobs.extract.reader import Inventory, Reader

log = logging.getLogger("freshrank")


class Choice(NamedTuple):
    """The numbers of the copies that rows get, from `since` until the next choice."""

    since: int = 0
    newest: int = 0  # the copy of the rows' own day
    served: int = 0
    has_hindsight: bool = False  # the served copy is younger than the rows


class Timeline(NamedTuple):
    join: Join
    use: JoinUse
    copies: Sequence[Reader]
    choices: Sequence[Choice] = (Choice(),)


class TableFiles(NamedTuple):
    """The newest copy of a joined table for each period."""

    reader: Reader  # its `days` are the paths
    paths: Mapping[Period, str]

    @classmethod
    def open(cls, spec: Spec, join: Join, inventory: Inventory, files: InputFiles, periods: Collection[Period]) -> Self:
        listings = files.source.copies(join, joined_days(spec, files.source, join, files.day, periods))
        if spec.logs.by_day and (lacking := [period for period, listing in listings.items() if not listing.files]):
            log.warning("%s has nothing for %s or earlier, so its columns are missing there", join.path, max(lacking))
        reader = _unlimited(inventory).reader(join, {listing.path: listing for listing in listings.values()})
        require_columns(reader.columns, list(join.keys.values()), join.path)
        return cls(reader, {period: listing.path for period, listing in listings.items()})

    def copy(self, path: str) -> Reader:
        return self.reader.only([at for at, day in enumerate(self.reader.days) if day == path])

    def timeline(
        self,
        spec: Spec,
        number: int,
        use: JoinUse,
        files: InputFiles,
        inventory: Inventory,
        kept: Sequence[TableCopy],
        days: Collection[Period] | None,
    ) -> Timeline:
        """`kept` has the copies that earlier runs took, and `days` the rows' periods if those are known."""
        join, clock, fingerprint = spec.logs.joins[number], Clock.of(spec), files.joins[number].fingerprint
        dates = [date for date in files.source.periods(join) if date[:10] <= files.day[:10]]
        kept = [copy for copy in kept if {*use.served, *join.keys.values()} <= set(copy.columns)]
        served = served_spells(clock, kept, dates, as_of_now(clock, fingerprint, clock.end(files.day)))
        copies, choices = dict[str, Reader](), list[Choice]()
        for since, newest, spell in copies_by_time(clock, self.paths, served if use.served else [], days):
            copies[path := newest], name, is_lost = self.copy(newest), spell.copy.path, False
            if name and spell.copy.fingerprint != fingerprint:
                listing = (
                    files.source.copies(join, [name])[name] if name in dates else files.source.lister.listing(name)
                )
                is_lost = name not in dates and not listing.files
                if (path := newest if is_lost else listing.path) not in copies:
                    table = join if name in dates else Table(path=join.path, format="parquet")
                    copies[path] = _unlimited(inventory).reader(table, {path: listing})
            choices.append(Choice(since, *map(list(copies).index, (newest, path)), spell.has_hindsight or is_lost))
        return Timeline(join, use, [*copies.values()], [next(same) for _, same in groupby(choices, lambda c: c[1:])])


def _unlimited(inventory: Inventory) -> Inventory:
    return replace(inventory, wanted=replace(inventory.wanted, rows=None))
