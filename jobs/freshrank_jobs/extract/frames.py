"""Defines the bookkeeping columns of a DataFrame of logs, and translates Spark's errors into freshrank's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import DecimalType, DoubleType, FloatType, StringType

from freshrank import errors
from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.features.keys import WHOLE_FLOAT
from freshrank.spec.loading import did_you_mean
from freshrank.storage.location import Location, Remote

# MALFORMED holds a line that could not be parsed. The others locate a row: its file, its split, and its position.
MALFORMED, PATH, BLOCK, POSITION = "__malformed", "__path", "__block", "__position"
# FAULT holds the code of the reason for which an earlier step has set the row aside.
FAULT = "__fault"
BOOKKEEPING = (MALFORMED, FAULT, PATH, BLOCK, POSITION)


def column(name: str) -> Column:
    """Refer to the column of exactly this name, even if it contains dots or backticks."""
    return sql.col("`" + name.replace("`", "``") + "`")


def no_text() -> Column:
    return sql.lit(None).cast("string")


def own_columns(frame: DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in BOOKKEEPING]


def require(frame: DataFrame, names: Sequence[str], where: str) -> None:
    present = dict.fromkeys(own_columns(frame))
    for name in names:
        if name not in present:
            hint = did_you_mean(name, list(present)) if len(present) > 1 else "Check `format` and `delimiter`."
            raise InputError(f"There is no column {name!r} in {where}. {hint}")


def as_text(frame: DataFrame, name: str) -> Column:
    """Convert a column to the text that the model hashes. A whole number becomes its digits, whatever its type."""
    value, kind = column(name), frame.schema[name].dataType
    if isinstance(kind, FloatType | DoubleType):
        whole = value.cast("decimal(38,0)").cast("string")
        return sql.when(value % 1 == 0, whole).when(~sql.isnan(value), value.cast("string"))
    text = value.cast("string")
    if isinstance(kind, StringType | DecimalType):
        return sql.when(text.contains(".0"), sql.regexp_replace(text, WHOLE_FLOAT, "$1")).otherwise(text)
    return text


def as_url(file: Location) -> str:
    """Return the URL by which Spark names this file."""
    return file.absolute().as_uri() if isinstance(file, Path) else quote(str(file), safe="/:")


def from_url(url: str) -> Location:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else Remote.parse(unquote(url))


@contextmanager
def translate_errors(cause: str, remedy: str, only_files: bool = False) -> Iterator[None]:
    """Turn a Spark error about the user's spec or files into an error that states the cause and the remedy."""
    try:
        yield
    except Exception as error:
        # Of an error in a task, only the text reaches the driver.
        if ours := re.search(
            r"^\s*freshrank\.errors\.(Freshrank|Permanent|Input)Error: (.*)", str(error), re.MULTILINE
        ):
            raise getattr(errors, f"{ours[1]}Error")(ours[2]) from None
        complaint = re.search(r"\[(FAILED_READ_FILE|CANNOT_READ_FILE)[\w.]*\] ([^\n{][^\n]*)", str(error))
        if not complaint and (only_files or not isinstance(error, PySparkException)):
            raise
        text = complaint[2] if complaint else re.sub(r"^\[[\w.]+\] ", "", error_summary(error))
        text = text.partition(" SQLSTATE")[0].strip().rstrip(".")
        raise read_error(
            f"{cause}: {text}. {remedy}", on_a_server=bool(complaint) and bool(re.search(r"\b(hdfs|s3a?)://", text))
        ) from None


def read_error(message: str, on_a_server: bool) -> FreshrankError:
    """Make the error for an unreadable file. It is retryable on a server, where an outage looks the same."""
    return FreshrankError(f"{message} If it is sound, check its server.") if on_a_server else InputError(message)
