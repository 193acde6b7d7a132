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
        join, clock, source = spec.logs.joins[number], Clock.of(spec), files.source
        dates = [date for date in source.periods(join) if date[:10] <= files.day[:10]]
        kept = [copy for copy in kept if {*use.served, *join.keys.values()} <= set(copy.columns)]
        current = as_of_now(clock, files.joins[number].fingerprint, clock.end(files.day))
        spells = served_spells(clock, kept, dates, current) if use.served else []
        copies, choices = dict[str, Reader](), list[Choice]()
        for since, newest, spell in copies_by_time(clock, self.paths, spells, days):
            copies[newest], served, has_hindsight = self.copy(newest), newest, spell.has_hindsight
            if (name := spell.copy.path) and spell.copy.fingerprint != current.fingerprint:
                listing = source.copies(join, [name])[name] if name in dates else source.lister.listing(name)
                if name not in dates and not listing.files:  # The newest copy stands in for one that has been lost.
                    has_hindsight = True
                elif (served := listing.path) not in copies:
                    table = join if name in dates else Table(path=join.path, format="parquet")
                    copies[served] = _unlimited(inventory).reader(table, {served: listing})
            choices.append(Choice(since, list(copies).index(newest), list(copies).index(served), has_hindsight))
        distinct = [next(alike) for _, alike in groupby(choices, lambda choice: choice._replace(since=0))]
        return Timeline(join, use, list(copies.values()), distinct)


def _unlimited(inventory: Inventory) -> Inventory:
    return replace(inventory, wanted=replace(inventory.wanted, rows=None))
