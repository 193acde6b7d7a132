"""Reads CSV as text columns, with Arrow's parser."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from freshrank.errors import InputError
from freshrank.logs import text_files
from freshrank.logs.dialects import LINES_ABOVE_A_HEADER, Dialect
from freshrank.logs.faults import faults_of, mask, with_columns
from freshrank.logs.files import FAULT, LINE, Split
from freshrank.logs.ids import ENCODED
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.text_files import UNDECODED, Text, TextFile, undecoded
from freshrank.spec.limits import QUOTED_BYTES
from freshrank.spec.logs import Table
from freshrank.spec.names import respelt


@dataclass(frozen=True)
class CsvFile(TextFile):
    dialect: Dialect

    @classmethod
    def of(cls, text: Text, table: Table, wanted: Collection[str]) -> Self:
        dialect = Dialect.of(head := text.head(), table, wanted)
        names = table.columns or _names(head.split("\n", LINES_ABOVE_A_HEADER)[dialect.header_lines - 1], dialect)
        if "\0" in "".join(names):
            raise InputError(f"{text.location} is not text. Correct `format`, or leave the file out of the path.")
        schema = pa.schema((name, pa.string()) for name in respelt(names, wanted))
        return cls(text.location, schema, text, replace(dialect, width=len(names)))

    def is_between_rows(self, before: str, after: str) -> bool:
        return not self.dialect.past_row(before, after)

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        for block in filter(str.strip, self._whole_rows(split)):
            readings = []
            for escaped in self.dialect.escapings(block):
                readings.append(self._parsed(block, columns, escaped))
                if not readings[-1][1]:
                    break
            rows, _ = min(readings, key=lambda reading: reading[1])
            if UNDECODED in block:
                rows = with_columns(rows, {FAULT: faults_of(rows, undecoded(rows.select(columns).columns))})
            yield rows

    def _whole_rows(self, split: Split) -> Iterator[str]:
        """Yield blocks of text. Each takes from the next one the lines that may belong to its last row."""
        held = ""
        for block in self.text.blocks(text_files.BLOCK_BYTES, split, 0 if split.start else self.dialect.header_lines):
            taken, before = 0, held[-QUOTED_BYTES:]
            while taken < min(len(block), QUOTED_BYTES) and (
                more := self.dialect.past_row(before + block[:taken], block[taken : taken + QUOTED_BYTES])
            ):
                taken = block.index("\n", taken + more - 1) + 1
            yield held + block[:taken]
            held = block[taken:]
        yield held

    def _parsed(self, block: str, columns: Sequence[str], escaped: bool) -> tuple[pa.Table, int]:
        """Return the rows that are not blank, and how many lines and quotes did not fit this way of reading them."""
        dialect, (text, strays), invalid = self.dialect, self.dialect.rewritten(block, escaped), []
        blank = f' \t"{dialect.mark}'
        has_blanks = re.search(rf"\n[{re.escape(blank)}]+\n", "\n" + text)
        content, parsing = text.encode(), _options(dialect, text)
        parsing.invalid_row_handler = lambda row: invalid.append(row) or "skip"  # type: ignore[func-returns-value]
        rows = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(column_names=self.schema.names, use_threads=False, block_size=len(content) + 1),
            parsing,
            csv.ConvertOptions(
                column_types={name: ENCODED if name in self.encoded else pa.string() for name in self.schema.names},
                include_columns=self.schema.names if has_blanks else columns,
                null_values=["", "\\N"],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        numbers = np.delete(np.arange(len(rows) + len(invalid)), [row.number - 1 for row in invalid]) + 1
        if has_blanks:
            texts = (cells.cast(pa.string()) for cells in rows.columns)
            filled = np.any([mask(pc.match_substring_regex(cells, r"\S")) for cells in texts], axis=0)
            rows, numbers = rows.filter(filled), numbers[filled]
        lines = {row.number: dialect.restored(row.text, escaped) for row in invalid if row.text.strip(blank)}
        if lines:
            malformed = pa.table({FAULT: [Rejection(Reason.MALFORMED).code] * len(lines), LINE: list(lines.values())})
            order = np.argsort(np.append(numbers, list(lines)))
            rows = pa.concat_tables([rows, malformed], promote_options="default").take(order)
        return rows, len(lines) + strays


def _options(dialect: Dialect, text: str) -> csv.ParseOptions:
    """Arrow is faster if it need not look for quotes and escapes."""
    quote, escape = dialect.quoted and '"' in text and '"', "\\" in text and "\\"
    return csv.ParseOptions(delimiter=dialect.mark, quote_char=quote, escape_char=escape, newlines_in_values=True)


def _names(header: str, dialect: Dialect) -> list[str]:
    """Return a distinct name for each field of the header."""
    if not header.strip():
        return []
    text, names = dialect.rewritten(header + "\n", False)[0], dict[str, None]()
    reading = csv.ReadOptions(use_threads=False, block_size=4 * len(text))
    cells = csv.read_csv(pa.BufferReader(text.encode()), reading, _options(dialect, text)).schema.names
    for at, cell in enumerate(cells):
        name = cell.strip() or f"_c{at}"
        while name in names:
            name += f"_{at}"
        names[name] = None
    return list(names)
