"""The `logs` section of a spec: where the rows are, and how they become one row for each impression."""

from datetime import timedelta
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from freshrank.spec.common import SPAN, Section, Text, length_of, mentioned

DAY, HOUR = "{day}", "{hour}"
# In a path that has these, {day} is the day of the month.
YEAR, MONTH = "{year}", "{month}"
MAIN_TABLE = "logs"
LONGEST_DELAY = timedelta(days=30)
SPREADSHEET = "spreadsheet"
Format = Literal["parquet", "csv", "jsonl", "orc", "avro", "delta", "iceberg"]
_PATH = "A file, folder, glob or table: relative to the spec, or a URL. May use ${VAR} or ${VAR:-default}."


class Table(Section):
    path: Text = Field(description=_PATH)
    format: Format | None = Field(None, description="Told from the files if left out.")
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]+$')] | None = Field(
        None, description="For CSV: one character or several, but no quote. Told from the files if left out."
    )
    columns: list[Text] | None = Field(None, min_length=1, description="Column names, for CSV without a header.")
    encoding: Text | None = Field(
        None, description="For text: gbk or cp1250, say. Told from each file's start if left out."
    )
    quoted: bool = Field(True, description="For CSV: false if a quote is always plain text.")
    escaped: bool | None = Field(
        None, description="For CSV: whether a backslash escapes. Told from the files if left out."
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not an encoding; use one of Python's names, such as shift_jis") from None
        return name

    @field_validator("columns")
    @classmethod
    def _each_once(cls, names: list[str] | None) -> list[str] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("two columns have the same name; give each its own")
        return names


class Join(Table):
    key: Text | Annotated[list[Text], Field(min_length=1)] | Annotated[dict[Text, Text], Field(min_length=1)] = Field(
        description="The columns to match, unique in this table: one, a list, or {name in the logs: name here}."
    )

    @property
    def keys(self) -> dict[str, str]:
        """Map each key column of the logs to its name in this table."""
        names = [self.key] if isinstance(self.key, str) else self.key
        return names if isinstance(names, dict) else {name: name for name in names}


class Expand(Section):
    shown: Text = Field(description="The column with the list of items that were shown.")
    clicked: Text = Field(description="The column with the list of those that were clicked.")
    separator: Text = Field("|", description="What stands between the items, if the lists are text.")


class Logs(Table):
    path: str = Field("", description=f"{_PATH} Only a query of catalog tables does without it.")
    id: Text | None = Field(None, description="The column that names each event. Rows that share a value count once.")
    time: Text | None = Field(None, description="The column with each row's time: a timestamp, ISO text or an epoch.")
    time_format: Text | None = Field(None, description="A Spark pattern, such as dd/MM/yyyy HH:mm, or spreadsheet.")
    timezone: str = Field("UTC", description="The zone of days, of the schedule, and of times that name none.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark. The other then groups thousands.")
    sql: Text | None = Field(None, description="A Spark query for one period, with :start, :end and :labels_until.")
    tables: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w{0,63}$")], Table] = Field(
        {}, description="More files for the query, each under a name. Those of `path` are called logs."
    )
    label_delay: str | None = Field(None, pattern=SPAN, description="How late a click may come: 30m, 1h or 3d.")
    expand: Expand | None = Field(None, description="Makes a row of each item in a list: item, position and clicked.")
    joins: list[Join] = Field([], description="Tables to left-join, in order.")
    derive: dict[Text, Text] = Field({}, description="New columns, each a Spark SQL expression, in order.")
    where: Text | None = Field(None, description="A Spark SQL condition. Other rows are counted as filtered.")
    served_version: Text | None = Field(None, description="The column with the version that scored each row.")
    served_score: Text | None = Field(None, description="The column with the score that it gave for the main label.")

    @property
    def in_day_files(self) -> bool:
        return DAY in self.path

    @property
    def by_day(self) -> bool:
        """Say whether each period is read by itself, as opposed to being cut out by the time column."""
        return self.in_day_files or self.sql is not None or self.time is None

    @property
    def hourly(self) -> bool:
        return HOUR in self.path

    @property
    def delay(self) -> timedelta:
        return length_of(self.label_delay) if self.label_delay else timedelta()

    @property
    def timing(self) -> tuple[object, ...]:
        """Return the settings that decide which slice of which period a row falls in."""
        return self.time, self.time_format, self.timezone, self.by_day, self.hourly, self.sql, self.expand

    @property
    def mentioned_columns(self) -> list[str]:
        words = mentioned([self.sql or "", self.where or "", *self.derive.values()])
        lists = [self.expand.shown, self.expand.clicked] if self.expand else []
        keys = [name for join in self.joins for pair in join.keys.items() for name in pair]
        return [*words, *lists, *keys, *self.served_columns, self.id or "", self.time or ""]

    @property
    def query_keys(self) -> list[str]:
        from freshrank.spec.sql import join_keys

        return join_keys(self.sql) if self.sql else []

    @property
    def served_columns(self) -> list[str]:
        return list(filter(None, [self.served_version, self.served_score]))

    def definition(self, source: str) -> list[str]:
        """Return a column or an expression, and after it the expression of each derived column that it rests on."""
        sources = [source]
        for name, expression in reversed(self.derive.items()):
            sources += [expression] * (name in mentioned(sources))
        return sources

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; use a name such as Europe/Paris") from None
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        tables: list[Table] = [self, *self.tables.values(), *self.joins]
        if any(HOUR in table.path and DAY not in table.path for table in tables):
            raise ValueError("a path with {hour} needs {day} too")
        if not (self.path or self.sql):
            raise ValueError("give the `path` of the logs, or a query in `sql`")
        if self.sql and not self.time:
            raise ValueError("a query's rows come in no order, so name their time column in `time`")
        if self.tables and not self.sql:
            raise ValueError("`tables` are for the query in `sql`; to add a table's columns, use `joins`")
        if MAIN_TABLE in map(str.lower, self.tables):
            raise ValueError(f"the table name {MAIN_TABLE} is kept for the files of `path`; pick another")
        if self.served_score and not self.served_version:
            raise ValueError("a score can be checked only against the version that gave it; set `served_version` too")
        if self.delay > LONGEST_DELAY:
            raise ValueError(f"`label_delay` may be at most {LONGEST_DELAY.days} days")
        return self
