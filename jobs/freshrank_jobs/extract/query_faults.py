"""Finds the rows that `logs.sql` cannot read. To Spark they are null, so a click would silently match no impression.

Each becomes a rejected row. If they are more than a few, it has the labels that it would have given, which lets the
data checks stop a day that has lost its clicks.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, reduce
from itertools import pairwise
from operator import or_

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import DatetimeType, NumericType, StringType

from freshrank.errors import InputError
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.listing import Listing
from freshrank.logs.numbers import MISSING_NUMBERS
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.logs import MAIN_TABLE, Logs
from freshrank_jobs.extract.expressions import timestamp_of
from freshrank_jobs.extract.frames import column
from freshrank_jobs.extract.sql_uses import Use, uses

# Up to this share of a table's rows cannot bias a label.
HARMLESS_SHARE = 0.005
# A text column that the query does not convert itself holds times if this share of it does.
TIME_SHARE = 0.1
_CALLS = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|--[^\n]*|(\w*)\s*\(|\)""")
_CONVERSION = re.compile(r"(try_)?(cast|to_\w+|\w*timestamp\w*)|date|int|bigint|float|double", re.IGNORECASE)
_FALLBACK = re.compile(r"coalesce|nvl|ifnull", re.IGNORECASE)
# What has been counted in each table's files. A run asks for a query several times, and for each of its days.
_COUNTED = dict[tuple[str, str, str], tuple[int, ...]]()


@dataclass(frozen=True)
class Query:
    logs: Logs
    views: Mapping[str, DataFrame]
    run: Callable[[Mapping[str, DataFrame]], DataFrame]
    outcomes: Collection[str]  # the words that the labels are made of
    bounds: tuple[datetime, datetime]
    listings: Mapping[str, Listing]

    def audited(self, malformed: Mapping[str, DataFrame]) -> tuple[DataFrame, list[DataFrame]]:
        """Return the result, and the rows to reject. `malformed` has each table's lines that could not be parsed."""
        views, rejected = dict(self.views), []
        for name in self.views:
            table = _Table(self, name)
            for unreadable, rejection, names in table.unreadable():
                if rows := table.rejected(unreadable, rejection, names):
                    rejected.append(rows)
                    views[name] = views[name].where(~unreadable) if name == MAIN_TABLE else views[name]
            if name in malformed:
                rejected.append(table.with_lost_labels(malformed[name]))
        return self.run(views), rejected

    def lost_labels(self, damaged: Mapping[str, DataFrame], cause: str) -> dict[str, Column]:
        """Return the commonest labels among the rows whose labels change when their tables are damaged so."""
        before, after = self.run(self.views), self.run({**self.views, **damaged})
        expand = self.logs.expand
        labels = [name for name in before.columns if name in self.outcomes or (expand and name == expand.clicked)]
        when = (column(self.logs.time or "") if self.logs.time in before.columns else sql.lit(0)).alias("__when")
        before, after = (frame.select(when, *map(column, labels)) for frame in (before, after))
        changed = before.exceptAll(after).join(after.exceptAll(before), "__when", "semi").drop("__when")
        if not (
            row := changed.groupBy(*map(column, labels))
            .count()
            .orderBy(sql.desc("count"), *map(column, labels))
            .first()
        ):
            return {}
        if expand:  # A rejected request has no labels for the data checks to judge.
            raise InputError(f"logs.sql would lose clicks, because {cause}. Correct the logs, or the query.")
        return {name: sql.lit(row[at]).cast(before.schema[name].dataType) for at, name in enumerate(labels)}


@dataclass(frozen=True)
class _Table:
    query: Query
    name: str

    def unreadable(self) -> Iterator[tuple[Column, Rejection, list[str]]]:
        """Yield each condition under which the query reads null from a row, with its reason and its columns."""
        readings = list(self._readings())
        if not readings:
            return
        counts = [sql.count(value) for _, value, _ in readings]
        counts += [sql.count_if(_is_given(names)) for names, _, _ in readings]
        key = self.query.logs.model_dump_json(), self.name, self.query.listings[self.name].fingerprint
        if key not in _COUNTED:
            _COUNTED[key] = self._view.select(sql.count("*"), *counts).collect()[0]
        total, *found = _COUNTED[key]
        for (names, value, is_guess), read, given in zip(readings, found, found[len(readings) :], strict=False):
            if is_guess and read <= TIME_SHARE * given:
                continue
            is_time = isinstance(self._view.select(value).schema[0].dataType, DatetimeType)
            # Where most rows have a time, and the query does not ask whether they do, the others have lost theirs.
            is_asked = any(
                use.path[-1] in names and re.match(r"(?i)\s*is\b", self._sql[use.stop :]) for use in self._uses
            )
            is_needed = self._is_own_time(names) or (
                is_time and not self._is_main and 2 * given > total and not is_asked
            )
            if read < (total if is_needed else given):
                rejection = Rejection(Reason.NOT_A_TIME if is_time else Reason.NOT_A_NUMBER, self._spelt(names))
                yield value.isNull() & (sql.lit(is_needed) | _is_given(names)), rejection, names

    def rejected(self, unreadable: Column, rejection: Rejection, names: list[str]) -> DataFrame | None:
        """Return None if there are no such rows in this period, or if no label depends on them."""
        rows, query = self._of_this_period, self.query
        total, lost = rows.select(sql.count("*"), sql.count_if(unreadable)).collect()[0]
        labels, are_many = {}, lost > HARMLESS_SHARE * total
        if are_many or (lost and not self._is_own_time(names) and not query.logs.expand):
            blank = {name: sql.lit(None).cast(self._view.schema[name].dataType) for name in names}
            # A row without its own time is dropped, which changes labels only if clicks are rows of the same log.
            damaged = self._view.sample(0.5, 0) if self._is_own_time(names) else self._view.withColumns(blank)
            labels = query.lost_labels({self.name: damaged}, f"{rejection} in {lost:,} rows")
            lost *= bool(labels or self._is_own_time(names))
        if self._is_main and not query.logs.in_day_files and lost:  # Each period bears its share of a flat log's.
            time = timestamp_of(rows, query.logs) if query.logs.time in rows.columns else sql.lit(query.bounds[0])
            lost = math.ceil(lost * rows.where((time >= query.bounds[0]) & (time < query.bounds[1])).count() / total)
        line = sql.to_json(sql.struct(*map(column, rows.columns)))
        found = rows.where(unreadable).limit(lost).select(sql.lit(rejection.code).alias(FAULT), line.alias(LINE))
        return found.withColumns(labels if are_many else {}) if lost else None

    def with_lost_labels(self, lines: DataFrame) -> DataFrame:
        if self._is_main or not (lost := lines.count()) or lost <= HARMLESS_SHARE * self._view.count():
            return lines
        cause = f"{lost:,} lines of {self.name} are malformed"
        return lines.withColumns(self.query.lost_labels({self.name: self._view.limit(0)}, cause))

    def _readings(self) -> Iterator[tuple[list[str], Column, bool]]:
        """Yield each time or number that the query makes of columns, and whether that is only a guess."""
        done, texts = list[Use](), set[str]()
        for function, start, stop in _calls(self._sql):
            inside = [use for use in self._uses if start <= use.start < stop and use not in done]
            if not inside or not (_CONVERSION.fullmatch(function) or _FALLBACK.fullmatch(function)):
                continue
            text = self._sql[start:stop]
            for use in reversed(inside):
                text = f"{text[: use.start - start]}`{use.path[-1].replace('`', '``')}`{text[use.stop - start :]}"
            kind = None
            with suppress(AnalysisException):  # It may name another table's columns, or be an aggregate.
                kind = self._view.select("*", sql.expr(text)).schema[-1].dataType
            # With try_cast, the query accepts a missing number. Those of the logs themselves are features.
            is_number = isinstance(kind, NumericType) and not self._is_main and function.lower() != "try_cast"
            if isinstance(kind, DatetimeType) or (is_number and not _FALLBACK.fullmatch(function)):
                done += inside
                if text not in texts:
                    texts.add(text)
                    yield sorted({use.path[-1] for use in inside}), sql.expr(text), False
            elif _FALLBACK.fullmatch(function) and not re.search(r"(?i)[<>=]|\b(between|select)\b", text):
                done += inside  # The query says what to use instead.
        plain = (use for use in self._uses if use not in done and (use.kind != "any" or not self._is_main))
        for name in dict.fromkeys(use.path[-1] for use in plain if use.kind not in ("text", "id")):
            if isinstance(kind := self._view.schema[name].dataType, DatetimeType):
                yield [name], column(name), False
            elif isinstance(kind, StringType):
                yield [name], sql.when(column(name).rlike(r"^\s*\d{4}-"), column(name).cast("timestamp")), True

    @cached_property
    def _of_this_period(self) -> DataFrame:
        """Leave out the rows that the query's key ties to another period's impressions, as the next day's clicks."""
        result = self.query.run(self.query.views)
        for pair in pairwise(uses(self._sql)) if not self._is_main else ():
            for own, other in (pair, pair[::-1]) if self._sql[pair[0].stop : pair[1].start].strip() == "=" else ():
                if (
                    own in self._uses
                    and (other not in self._uses or len(own.path) == 1)
                    and other.path[-1] in result.columns
                ):
                    keys = result.select(column(other.path[-1]).alias("__key"))
                    return self._view.join(keys, column(own.path[-1]) == sql.col("__key"), "semi")
        return self._view

    @cached_property
    def _uses(self) -> list[Use]:
        """List the words that may be this table's columns, going by the tables' aliases."""
        aliases = {
            name: {name, *re.findall(rf"(?i)\b{name}\s+(?:as\s+)?(\w+)", self._sql)} for name in self.query.views
        }
        foreign, columns = set[str]().union(*aliases.values()) - aliases[self.name], set(self._view.columns)
        found = (use for use in uses(self._sql) if len(use.path) <= 2 and use.path[-1] in columns)
        return [use for use in found if len(use.path) == 1 or use.path[0] not in foreign]

    def _is_own_time(self, names: list[str]) -> bool:
        return self._is_main and self.query.logs.time in names

    def _spelt(self, names: list[str]) -> str:
        return " or ".join(name if self._is_main else f"{self.name}.{name}" for name in names)

    @property
    def _is_main(self) -> bool:
        return self.name == MAIN_TABLE

    @property
    def _view(self) -> DataFrame:
        return self.query.views[self.name]

    @property
    def _sql(self) -> str:
        return self.query.logs.sql or ""


def _is_given(names: list[str]) -> Column:
    texts = (sql.lower(sql.trim(column(name).cast("string"))) for name in names)
    return reduce(or_, (sql.coalesce(~text.isin(MISSING_NUMBERS), sql.lit(False)) for text in texts))


def _calls(query: str) -> list[tuple[str, int, int]]:
    """List each function that is called, with the start and the end of its call. Outer calls come first."""
    opened, found = list[re.Match[str]](), []
    for token in _CALLS.finditer(query):
        if token[1] is not None:
            opened.append(token)
        elif token[0] == ")" and opened:
            found.append(((call := opened.pop())[1], call.start(), token.end()))
    return sorted(found, key=lambda call: call[1])
