"""Finds the periods and the files that a path selects, in folders or in a Delta or Iceberg table.

A table is listed from its metadata, since its folder also holds rows that it no longer has.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, wraps
from itertools import pairwise, takewhile
from typing import Any, TypeVar, cast

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.logs.listing import DataFile, Listing, read_error, sort_out
from freshrank.periods import Period, parse_period
from freshrank.spec.logs import DAY, HOUR, MONTH, YEAR
from freshrank.storage.location import Location, Remote, children_of, files_under, locate
from freshrank.storage.stores import Entry

ANY_HOUR = "[0-2][0-9]"
_MARKER = re.compile(r"\{(year|month|day|hour)\}")
_TOKEN = re.compile(rf"{_MARKER.pattern}|\[[^]/]+]|.", re.DOTALL)
_DIGITS = {"year": r"(?:19|20)\d\d", "month": r"0\d|1[0-2]", "day": r"[0-3]\d", "hour": r"[0-2]\d"}
# What a name says of its period, such as {("month", "01"), ("day", "03")}.
Fields = frozenset[tuple[str, str]]
Method = TypeVar("Method", bound=Callable[..., Any])
_DELTA_LOG = "_delta_log"
_ICEBERG_STATE = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
# Hudi's own files, and its data files, which are named for their group, their writer and their commit.
_HUDI = re.compile(r"/\.hoodie(/|$|_partition_metadata)|_\d+-\d+-\d+_\d{14,17}\.(parquet|orc)$")


def _once(method: Method) -> Method:
    @wraps(method)
    def cached(self: "Lister", *arguments: Hashable) -> Any:
        if (key := (method.__name__, *arguments)) not in self.seen:
            self.seen[key] = method(self, *arguments)
        return self.seen[key]

    return cast("Method", cached)


class Lister:
    """Looks at each folder and each table once, so that all its answers are of one version of the files."""

    def __init__(self) -> None:
        self.seen: dict[Hashable, Any] = {}

    @_once
    def periods(self, path: str) -> list[Period]:
        """List the periods for which the path matches something, oldest first."""
        spellings = self._spellings(period_part(path)) if DAY in path else []
        periods = set()
        for date in {fields for spelling in spellings for fields, _ in self._matches(spelling, "")}:
            with suppress(InputError, KeyError):
                periods.add(parse_period(("{year}-{month}-{day}" + "T{hour}" * (HOUR in path)).format_map(dict(date))))
        return sorted(periods)

    def listing(self, path: str, periods: Iterable[Period] = ("",)) -> Listing:
        """List the files of these periods, or all those of a path that names none."""
        listings = [self._listing(path, period if DAY in path else "") for period in periods] or [Listing(path)]
        if len(listings) == 1:
            return listings[0]
        return replace(listings[0], entries=_in_order(pair for listing in listings for pair in listing.entries.items()))

    def roots(self, path: str, period: Period) -> list[Location]:
        """List the files and folders that the path matches."""
        return list({root: None for spelling in self._spellings(path) for _, root in self._matches(spelling, period)})

    @_once
    def _listing(self, path: str, period: Period) -> Listing:
        spellings = self._spellings(path)
        spelling = next((spelling for spelling in spellings if any(self._matches(spelling, period))), spellings[-1])
        filled = _MARKER.sub(lambda marker: dict(_fields(period)).get(marker[1], "*"), spelling) if period else path
        # A path such as copies/{day} may lead to a table for each day.
        if table := self._table(spelling) or self._table(filled):
            files = self.roots(path if self._table(spelling) else filled, period)
            return replace(table, path=filled, entries=_in_order((file, table.entries[file]) for file in files))
        pattern, roots = locate(filled), self.roots(path, period)
        stats = {file: entry for root in roots for file, entry in self._files_under(root) if entry.size}
        if metadata := next(filter(is_metadata, stats), None):
            raise InputError(f"{filled} takes in a table's metadata, {metadata}. Give the folder of one table.")
        data, unread = (
            _in_order((file, DataFile(stats[file].size, stats[file].modified_ns)) for file in files)
            for files in sort_out({file: entry.size for file, entry in stats.items()}, pattern)
        )
        # Files keep names of their own where a period has folders of two spellings.
        steps = zip(pattern.parts, zip(*(root.parts for root in roots or [pattern]), strict=False), strict=False)
        depth = len(list(takewhile(lambda step: not glob.has_magic(step[0]) and len(set(step[1])) == 1, steps)))
        return Listing(filled, data, depth, unread=unread)

    @_once
    def _spellings(self, path: str) -> list[str]:
        """Spell {day} as a year, a month and a day, in each of the ways that the files' names do."""
        if (YEAR in path) != (MONTH in path):
            raise InputError(f"{path} has only one of {YEAR} and {MONTH}. Use both, or a {DAY} that is a whole date.")
        if YEAR in path or DAY not in path:
            return [path]
        dates = [mark.join((YEAR, MONTH, DAY)) for mark in ("-", "", "/", "_", ".")]
        dates += [] if HOUR in path else [f"{date}{mark}{ANY_HOUR}" for date in dates[:2] for mark in ("", "[-_T]")]
        spellings = [path.replace(DAY, date) for date in dates]
        used = [spelling for spelling in spellings if any(self._matches(period_part(spelling), ""))] or spellings[:1]
        # Behind a star, a date in another spelling may be a second one in the same name, such as the export's.
        return used[:1] if re.search(r"\*[^/]*\{day}", path) else used

    def _matches(self, pattern: str, period: Period) -> Iterator[tuple[Fields, Location]]:
        """Yield what the pattern matches for this period, or for all. In a table, those are its files."""
        if self._table(pattern):
            return _agreeing(_fields(period), self._partitions(pattern))
        place = locate(pattern)
        upward: list[Location] = [place, *place.parents]
        root = next((above for above in upward if not re.search(r"[*?\[{]", str(above))), upward[-1])
        steps = place.parts[len(root.parts) :]
        literal = tuple(map(glob.escape, steps))  # Names may have brackets.
        is_literal = literal != steps and any(self._below(frozenset(), root, literal))
        return self._below(_fields(period), root, literal if is_literal else steps)

    def _below(self, fields: Fields, folder: Location, steps: tuple[str, ...]) -> Iterator[tuple[Fields, Location]]:
        if not steps:
            yield fields, folder
            return
        for more, child in _agreeing(fields, self._step(folder, steps[0])):
            yield from self._below(more, child, steps[1:])

    @_once
    def _step(self, folder: Location, step: str) -> dict[Fields, list[Location]]:
        if not (_MARKER.search(step) or glob.has_magic(step)):
            return {frozenset(): [folder / step]}
        names = (name for name in self._children(folder) if name[0] != "." or step[0] == "." or "{" not in step)
        return _by_fields(step, ((name, folder / name) for name in names))

    @_once
    def _children(self, folder: Location) -> dict[str, Entry]:
        return children_of(folder)

    def _files_under(self, root: Location) -> Iterable[tuple[Location, Entry]]:
        """A file that a pattern has matched is not asked for its size again, which on a server takes a request."""
        entry = self.seen.get(("_children", root.parents[0]), {}).get(root.name) if root.parents else None
        return [(root, entry)] if entry and not entry.is_folder else files_under(root)

    @_once
    def _table(self, path: str) -> Listing | None:
        return next(filter(None, map(self._table_at, possible_tables(locate(path)))), None)

    @_once
    def _table_at(self, root: Location) -> Listing | None:
        return (table := table_at(root)) and replace(table, depth=len(root.parts))

    @_once
    def _partitions(self, pattern: str) -> dict[Fields, list[Location]]:
        """A step such as `dt={day}` selects by partition values, since a table's folders may be named in any way."""
        table = cast("Listing", self._table(pattern))
        below = re.split(r"/(?!\{)", "/".join(locate(pattern).parts[table.depth :]))
        wanted = dict(step.split("=", 1) for step in below if "=" in step)
        partitions = [entry.partition for entry in table.entries.values()]
        if unknown := wanted.keys() - set(table.table.partitioned_by if table.table else ()).intersection(*partitions):
            raise InputError(
                f"The table at {table.path} is not partitioned by {min(unknown)}, or not all of it is. "
                "End the path at its own folder, and name the time column in logs.time."
            )
        name = below[-1] if "." in below[-1] and "=" not in below[-1] else "*"
        names = (
            "\n".join([*map(entry.partition.__getitem__, wanted), file.name]) for file, entry in table.entries.items()
        )
        return _by_fields("\n".join([*wanted.values(), name]), zip(names, table.entries, strict=True))


def period_part(path: str) -> str:
    """Cut a path after the last step that names the period."""
    last = max((marker.start() for marker in _MARKER.finditer(path)), default=-1)
    return path[:last] + path[last:].partition("/")[0]


def _fields(period: Period) -> Fields:
    return frozenset(zip(_DIGITS, re.findall(r"\d+", period), strict=False))


def _agreeing(fields: Fields, groups: Mapping[Fields, list[Location]]) -> Iterator[tuple[Fields, Location]]:
    """Yield the places whose names do not contradict `fields`. If those settle the group, it is looked up."""
    names, known = dict(next(iter(groups), ())).keys(), dict(fields)
    for more in [frozenset((name, known[name]) for name in names)] if names <= known.keys() else groups:
        if len(dict(both := fields | more)) == len(both):
            yield from ((both, place) for place in groups.get(more, ()))


def _by_fields(pattern: str, named: Iterable[tuple[str, Location]]) -> dict[Fields, list[Location]]:
    """Group the places whose names match a glob by what they say of the period."""
    regex, markers = re.compile(_TOKEN.sub(_as_regex, pattern)), _MARKER.findall(pattern)
    groups = defaultdict[Fields, list[Location]](list)
    for name, place in named:
        if match := regex.fullmatch(name):
            groups[frozenset(zip(markers, (digits.zfill(2) for digits in match.groups()), strict=True))].append(place)
    return groups


def _as_regex(token: re.Match[str]) -> str:
    if token[1]:  # Spark writes month=1, without the zero.
        return f"({_DIGITS[token[1]]})" if token[1] == "year" else rf"({_DIGITS[token[1]]}|(?<!\d)\d(?!\d))"
    if len(token[0]) > 1:
        members = re.escape(token[0][1:-1]).replace(r"\-", "-")
        return f"[{re.sub('^!', '^', members)}]"
    return {"*": ".*?", "?": "."}.get(token[0], re.escape(token[0]))


def _in_order(entries: Iterable[tuple[Location, DataFile]]) -> dict[Location, DataFile]:
    return dict(sorted(entries, key=lambda pair: pair[0].parts))


def is_metadata(file: Location) -> bool:
    """Say whether the file shows that its folder is a Delta or Iceberg table's, and refuse one of Hudi's."""
    if _HUDI.search(path := str(file)):
        raise InputError(
            f"{file} belongs to an Apache Hudi table, whose folders also hold old versions of its rows. "
            "freshrank cannot read Hudi's files. Query the table through Spark's catalog in logs.sql, or export it."
        )
    return f"/{_DELTA_LOG}/" in path or bool(_ICEBERG_STATE.search(path))


def possible_tables(place: Location) -> list[Location]:
    """List the folders that may be this path's table: the path itself, and those above its partitions and patterns."""
    upward: list[Location] = [place, *place.parents]
    roots = [above for below, above in pairwise(upward) if re.search(r"[=*?]|^data$", below.name)]
    return [root for root in (place, *roots) if not re.search(r"[*?{]", str(root))]


def table_at(place: Location) -> Listing | None:
    """List the table that has this folder, or the version of an Iceberg table that this metadata file describes."""
    if _ICEBERG_STATE.search(str(place)):
        return _read(place.parents[1], ((place, 0, 0),))
    for folder in (place / name for name in (_DELTA_LOG, "metadata", ".hoodie") if (place / name).exists()):
        is_metadata(folder)
        stats = [(file, entry.size, entry.modified_ns) for file, entry in files_under(folder) if is_metadata(file)]
        if stats:
            return _read(place, tuple(sorted(stats, key=str)))
    return None


@lru_cache(maxsize=8)
def _read(root: Location, metadata: tuple[tuple[Location, int, int], ...]) -> Listing:
    """The result is cached by the metadata's files, since a waiting run looks at the table each minute."""
    kind = "Delta" if _DELTA_LOG in metadata[0][0].parts else "Iceberg"
    try:
        if kind == "Delta":
            from freshrank.logs import delta

            return delta.read_table(root)
        from freshrank.logs import iceberg

        return iceberg.read_table(root, [file for file, _, _ in metadata])
    except FreshrankError:
        raise
    except Exception as error:
        message = f"Cannot read the {kind} table at {root}: {error_summary(error).rstrip('.')}. Check that it is whole."
        raise read_error(message, isinstance(root, Remote)) from None
