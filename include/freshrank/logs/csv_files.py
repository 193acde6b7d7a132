"""Reads CSV as text columns. Arrow parses each block of lines that is regular, and `separated.rows` the others."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from freshrank.errors import InputError
from freshrank.logs import text
from freshrank.logs.files import FAULT, LINE, LogFile, Split
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.separated import Layout, rows, with_doubled_quotes
from freshrank.logs.text_splits import text_splits
from freshrank.spec.limits import LINES_A_ROW
from freshrank.spec.logs import Table
from freshrank.storage.location import Location


@dataclass(frozen=True)
class CsvFile(LogFile):
    encoding: str | None
    layout: Layout

    @classmethod
    def of(cls, location: Location, table: Table, wanted: Collection[str]) -> Self:
        head = [text.UNDECODED.sub("\ufffd", line) for line in text.head(location, table.encoding)]
        try:
            layout = Layout.of(head, table.delimiter, table.columns, wanted)
        except InputError as error:
            raise InputError(f"Cannot read {location}: {error}. Check `delimiter`.") from None
        return cls(location, pa.schema((name, pa.string()) for name in layout.names), table.encoding, layout)

    def splits(self, size: int) -> list[Split]:
        return text_splits(self.location, size, self.encoding, quoted=True)

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        blocks, skipped = text.blocks(self.location, self.encoding, split.start, split.stop), ""
        while not split.start and skipped.count("\n") < self.layout.skipped_lines and (block := next(blocks, "")):
            skipped += block
        rest = skipped.split("\n", self.layout.skipped_lines)[-1]
        for block in filter(None, _whole_rows(chain([rest], blocks))):
            table = self._by_arrow(block, columns)
            if table is None and '\\"' in block:
                table = self._by_arrow(with_doubled_quotes(block), columns)
            yield self._by_row(block, columns) if table is None else table

    def _by_arrow(self, block: str, columns: Sequence[str]) -> pa.Table | None:
        """Return None if Arrow would fail on the block, or would pass over something that is wrong with it."""
        mark = self.layout.separator
        if len(mark.encode()) > 1 or re.search(rf'\n[\s"{re.escape(mark)}]*\n', "\n" + block):
            return None
        with suppress(UnicodeError, pa.ArrowInvalid):
            content, code = block.encode(), rf"\x{ord(mark):02x}"
            # Quotes around both a line break and a separator may be strays, with rows between them.
            regular = rf'\A(("([^"\n]|"")*"|"([^"{code}]|"")*"|[^"{code}\n]*)[{code}\n])*\z'
            if b'"' not in content or pc.match_substring_regex(pa.scalar(content), regular).as_py():
                return csv.read_csv(
                    pa.BufferReader(content),
                    csv.ReadOptions(column_names=self.layout.names, use_threads=False, block_size=len(content) + 1),
                    csv.ParseOptions(delimiter=mark),
                    csv.ConvertOptions(
                        column_types=self.schema, include_columns=columns, null_values=[""], strings_can_be_null=True
                    ),
                )
        return None

    def _by_row(self, block: str, columns: Sequence[str]) -> pa.Table:
        names = self.layout.names
        places, cells, faults, lines = list(map(names.index, columns)), [], [], []
        for row in rows(block.split("\n"), self.layout.separator, len(names)):
            own, line = ([], row) if isinstance(row, str) else ([row[at] for at in places], None)
            reason = Reason.MALFORMED if line else None
            if not (used := "".join(own)).isascii() and text.UNDECODED.search(used):
                reason, line = Reason.NOT_TEXT, self.layout.separator.join(row)
            cells.append([""] * len(places) if reason else own)
            faults.append(reason and Rejection(reason).code)
            lines.append(line and text.UNDECODED.sub("\ufffd", line))
        found = {name: [row[at] or None for row in cells] for at, name in enumerate(columns)}
        found |= {FAULT: faults, LINE: lines}
        return pa.table({name: pa.array(values, pa.string()) for name, values in found.items()})


def _whole_rows(blocks: Iterator[str]) -> Iterator[str]:
    """Move the last lines of a block to the next one, if they begin a quoted field that they do not end."""
    carried = ""
    for block in blocks:
        block = carried + block
        cut, is_open = len(block), block.count('"') % 2
        for _ in range(LINES_A_ROW if is_open else 0):
            start = block.rfind("\n", 0, max(cut - 1, 0)) + 1
            cut, is_open = start, not block.count('"', start, cut) % 2
            if not is_open:
                break
        cut = len(block) if is_open else cut
        yield block[:cut]
        carried = block[cut:]
    yield carried
