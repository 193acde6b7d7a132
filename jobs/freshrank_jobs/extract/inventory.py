"""Opens the files of a run, on the executors if there is much to read, and tells which days each part has."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

from freshrank.errors import InputError
from freshrank.logs.files import Wanted
from freshrank.logs.listing import Listing
from freshrank.logs.logged_column import require_columns
from freshrank.logs.parts import Part, column_names, parts_of
from freshrank.logs.times import needs_spark
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.spec.logs import Logs, Table
from freshrank_jobs.extract.batches import rows_by_day
from freshrank_jobs.extract.reading import Reader
from freshrank_jobs.extract.sql_uses import plain_columns

log = logging.getLogger("freshrank")
FILES_AT_ONCE = 16
T = TypeVar("T")
R = TypeVar("R")


class Mapper(Protocol):
    def __call__(self, work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
        """Apply `work` to each item. Together they read about `size` bytes."""


def in_threads(work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class Inventory:
    wanted: Wanted
    mapper: Mapper = in_threads

    def reader(self, table: Table, listings: Mapping[Period, Listing]) -> Reader:
        files = [(day, listing.only([file])) for day, listing in listings.items() for file in listing.files]
        # Of other formats, only the footer is read.
        text = sum(own.size for _, own in files if not (own.table or own.files[0].name.endswith(".parquet")))
        found = self.mapper(partial(_opened, table, self.wanted), [own for _, own in files], text)
        pairs = [(day, part) for (day, _), parts in zip(files, found, strict=True) for part in parts]
        return Reader([part for _, part in pairs], [day for day, _ in pairs], most_rows=self.wanted.rows)

    def days_of(self, logs: Logs, parts: Sequence[Part]) -> list[Counter[Period | None]]:
        """Count the rows that each part has of each day, by reading only the time column."""
        return self.mapper(partial(_days, logs), parts, sum(part.size // len(part.file.schema) for part in parts))


def can_skip_days(spec: Spec, reader: Reader) -> bool:
    """Say whether a row's day is known without Spark, and no expression looks at the rows of other days."""
    logs = spec.logs
    return logs.time in set(column_names(reader.parts)) - set(logs.derive) and not (
        needs_spark(logs) or has_windows(spec)
    )


def has_windows(spec: Spec) -> bool:
    expressions = [*spec.logs.derive.values(), spec.logs.where or "", *spec.labels.values(), spec.weight or ""]
    return any(re.search(r"\bover\s*\(", each, re.IGNORECASE) for each in expressions)


def require_spec_columns(spec: Spec, present: Collection[str], where: str, but: Collection[str] = ()) -> None:
    """Refuse a spec that names a column which is neither among those `present` nor derived."""
    sources = {*spec.labels.values(), spec.weight or "", spec.logs.where or "", *spec.logs.derive.values()} - {*present}
    plain = [name for source in sorted(sources) for name in plain_columns(source) or [source] * source.isidentifier()]
    names = [spec.logs.time, *spec.breakdowns, *spec.newer_columns, *plain]
    require_columns([*present, *spec.logs.derive], [name for name in names if name and name not in but], where)


def check_days(
    spec: Spec, reader: Reader, added: Collection[str], own_day: Period, where: Mapping[Period, str]
) -> None:
    """Check each day's columns, beside those `added` by joins. Features may be newer than the earlier days."""
    optional, by_day = spec.newer_columns, dict[Period, list[Part]]()
    for day, part in zip(reader.days, reader.parts, strict=True):
        by_day.setdefault(day, []).append(part)
    for day, parts in sorted(by_day.items(), reverse=True):
        own = replace(reader, parts=parts).columns
        lists = [reader.expand.shown, reader.expand.clicked] if reader.expand else []
        require_columns(column_names(parts), lists, where[day])
        require_spec_columns(spec, [*own, *added], where[day], but=optional * (day != own_day))
        if lacking := sorted(set(optional) - {*own, *added, *spec.logs.derive}):
            log.warning("The logs of %s lack %s, which is read as missing there", day, ", ".join(lacking))
        if lacking := sorted(_in_some(part.sources.keys() for part in parts)):
            log.warning("Some files of %s lack %s, which is read as missing there", where[day], ", ".join(lacking))


def require_rows(reader: Reader, day: Period, path: str) -> None:
    if day not in reader.days:
        raise InputError(f"There are no logs for {day} in {path}. It is empty.")


def _in_some(sets: Iterable[Collection[str]]) -> set[str]:
    own = [set(each) for each in sets]
    return set.union(*own) - set.intersection(*own)


def _opened(table: Table, wanted: Wanted, listing: Listing) -> list[Part]:
    return parts_of(table, listing, listing.files[0], wanted)


def _days(logs: Logs, part: Part) -> Counter[Period | None]:
    return sum((rows_by_day(rows, logs) for rows in part.read([logs.time or ""])), Counter())
