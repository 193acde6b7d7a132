"""What a file of any format is asked for and offers: its columns, and its rows as Arrow tables."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import pyarrow as pa

from freshrank.errors import InputError, error_summary
from freshrank.logs.listing import read_error
from freshrank.spec import Spec
from freshrank.spec.names import mentioned
from freshrank.storage.location import Location, Remote

SPLIT_BYTES = 32 << 20
# Readers yield tables of about this many values.
VALUES_A_READ = 2_000_000
# FAULT holds the code of the reason for which a row is set aside, and LINE holds a line that could not be parsed.
FAULT, LINE = "__fault", "__line"
T = TypeVar("T")


class Split(NamedTuple):
    """A piece of a file that one task reads. Its rows' positions depend on the file alone."""

    block: int = 0  # names it within the file
    start: int = 0  # a byte of text, or a row group
    stop: int | None = None
    first_row: int = 0


@dataclass(frozen=True)
class LogFile(ABC):
    location: Location
    schema: pa.Schema
    encoded: Collection[str] = field(default=(), kw_only=True)  # the text columns that may be read as dictionaries
    most_rows: int = field(default=1 << 20, kw_only=True)  # of one table, where the format allows a choice

    def splits(self, size: int) -> list[Split]:
        return [Split()]

    @abstractmethod
    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        """Yield these columns, of which there is at least one. Text formats add FAULT and LINE where they need to."""


def share_of_a_read(rows: pa.Table) -> float:
    return float(len(rows) * max(rows.num_columns, 8) / VALUES_A_READ)


def gathered(items: Iterable[T], size: Callable[[T], float]) -> Iterator[list[T]]:
    """Group items until their sizes add up to one, since each step has a cost for every table, however small."""
    held, total = list[T](), 0.0
    for item in items:
        held.append(item)
        if (total := total + size(item)) >= 1:
            yield held
            held, total = [], 0
    if held:
        yield held


class UnfitFileError(Exception):
    """A file is sound, but cannot serve as logs. The message follows the file's name."""


@contextmanager
def naming(file: Location, kind: str) -> Iterator[None]:
    """Turn a library's error into one that names the file."""
    try:
        yield
    except UnfitFileError as error:
        raise InputError(f"{file} {error}") from None
    except UnicodeError as error:
        raise InputError(f"{file} is not in its encoding: {error_summary(error)}. Correct `encoding`.") from None
    except (pa.ArrowException, OSError, RuntimeError, ValueError, EOFError, IndexError, zlib.error) as error:
        cause = error_summary(error).rstrip(".")
        message = f"Cannot read {file} as {kind}: {cause}. Check `format`, and that the file is whole."
        raise read_error(message, isinstance(file, Remote)) from None


@dataclass(frozen=True, eq=False)
class Wanted:
    """The columns that a reader is asked for."""

    names: Collection[str]  # as the spec spells them; many words of an expression will be no column
    lists: Collection[str] = ()  # those that the spec uses as lists
    every: bool = False  # the other columns too
    rows: int | None = None  # set if only about this many first rows of a file will be read
    outcomes: Collection[str] = ()  # those of `names` that the labels are made of
    ids: Collection[str] = ()  # those that are categorical features, whose text may stay dictionary-encoded

    @classmethod
    def of(cls, spec: Spec, rows: int | None = None) -> "Wanted":
        expand = spec.logs.expand
        lists = [*spec.features.multi, *spec.features.vectors, *([expand.shown, expand.clicked] if expand else [])]
        outcomes = mentioned(text for source in spec.labels.values() for text in spec.logs.definition(source))
        return cls(spec.mentioned_columns, lists, rows=rows, outcomes=outcomes, ids=spec.features.categorical)
