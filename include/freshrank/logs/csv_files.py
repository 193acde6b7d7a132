"""Reads CSV as text columns. Quotes and backslashes are first rewritten in the one way that Arrow's parser reads."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from operator import itemgetter
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from freshrank.errors import InputError
from freshrank.logs import text_files
from freshrank.logs.arrays import ENCODED, FAULT, LINE, faults_of, mask, with_columns
from freshrank.logs.parts import Split
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.text_files import UNDECODED, Text, TextFile, undecoded
from freshrank.spec.common import QUOTED_BYTES, folded, respelt
from freshrank.spec.logs import Table

DELIMITERS = ("\t", "\x01", ";", ",", "|")
HEAD_LINES, LINES_ABOVE_A_HEADER = 200, 30
_CONTROLS = dict(zip("0bfnrtvZ", "\0\b\f\n\r\t\v\x1a", strict=True))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    width: int
    header_lines: int  # the header and the lines above it
    quoted: bool
    escaped: bool | None

    @classmethod
    def of(cls, head: str, table: Table, wanted: Collection[str]) -> Self:
        """Choose the delimiter and the header that show most of the `wanted` names, and give the most regular rows."""
        top = head.split("\n", HEAD_LINES)[:HEAD_LINES]
        text = "\n".join(top).replace("\0", "")
        # Delimiters are counted outside quotes, both with backslashes as escapes and without.
        bares = dict.fromkeys(re.sub(rf'{escape}"[^"]*"', '"', text) for escape in (r"(?s)\\.|", ""))
        known = set(map(folded, wanted)) - {""}

        def rated(bare: str, delimiter: str) -> tuple[tuple[int, bool, int], Self]:
            lines = re.sub(_pattern(delimiter), "\0", bare).split("\n")
            rows = [cells for line in lines if "".join(cells := line.split("\0")).strip()] or [[]]
            width, alike = Counter(map(len, reversed(rows))).most_common(1)[0]
            headers = [_likeness(line.split(delimiter), width, known) for line in top[:LINES_ABOVE_A_HEADER]]
            fit = int(width == len(table.columns)) if table.columns else max(headers)[0]
            filled = sum(bool(cell.strip()) for cells in rows if len(cells) == width for cell in cells)
            shape = (len(table.columns), 0) if table.columns else (width, headers.index(max(headers)) + 1)
            dialect = cls(delimiter, *shape, table.quoted, table.escaped)
            return (fit, width > 1 and alike >= 0.6 * len(rows), filled), dialect

        choices = ((bare, mark) for bare in bares for mark in ([table.delimiter] if table.delimiter else _marks(bare)))
        return max(starmap(rated, choices), key=itemgetter(0))[1]

    @property
    def mark(self) -> str:
        """The delimiter as Arrow gets it, which has to be one byte."""
        return self.delimiter if len(self.delimiter.encode()) == 1 else "\x1f"

    @property
    def ends(self) -> str:
        """The characters that may stand beside a field, for use between a pattern's brackets."""
        return re.escape(self.delimiter) + r"\r\n"

    def escapings(self, block: str) -> list[bool]:
        """List whether the block's backslashes may be escapes and whether they may be text, the likelier first."""
        if self.escaped is not None or "\\" not in block or block.count("\\") == block.count("\\N"):
            return [bool(self.escaped)]
        # An ordinary CSV file has a header and commas. Warehouses leave out the one, or avoid the other.
        signs = [r"\N", *[r"\\"] * (not self.header_lines or self.delimiter not in ",;")]
        signs += [r"\t", r"\n", r"\r"] * (not self.header_lines and self.delimiter == "\t")
        is_unloaded = any(sign in block for sign in signs)
        return [True, False] if is_unloaded and self._has_only_escapes(block) else [False, True]

    def rewritten(self, block: str, escaped: bool) -> tuple[str, int]:
        """Return text in which a backslash escapes and each quoted field is real, and the number of stray quotes."""
        if escaped:
            controls = _CONTROLS if self.escaped or self._has_only_escapes(block) else {}
            kept = {mark: mark for mark in f"\\\"'\n{self.delimiter}"} | controls
            text = re.sub(r"(?s)\\(.)", lambda match: "\\" + kept.get(match[1], match[0]), block)
        else:
            text = block.replace("\\", "\\\\")
        field = rf'"(?<![^{self.ends}]")(?:[^"\\]++|""|\\.)*+"(?=[{self.ends}])' if self.quoted else "(?!)"
        strays = self._stray_quotes(text, field) if self.quoted and '"' in text else []
        text = "\\".join(text[start:stop] for start, stop in zip([0, *strays], [*strays, None], strict=True))
        if self.mark == self.delimiter or not ('"' in text or "\\" in text):
            return text.replace(self.delimiter, self.mark), len(strays)
        unquoted = rf"(?s)(\\.|{field})|{_pattern(self.delimiter)}"
        return re.sub(unquoted, lambda match: match[1] or self.mark, text), len(strays)

    def restored(self, line: str, escaped: bool) -> str:
        """Return a rewritten line as it was logged."""
        return (line if escaped else re.sub(r"\\(.)", r"\1", line)).replace(self.mark, self.delimiter)

    def _has_only_escapes(self, block: str) -> bool:
        """Say whether nothing speaks against escapes: another use of a backslash, a drive, or a doubled quote."""
        rest = re.sub(rf"\\[\\\"'N{''.join(_CONTROLS)}{self.ends}]", "-", block)
        return not ("\\" in rest or re.search(r":\\[a-z](?<=\b[A-Za-z]:..)", block) or re.search(r'""(?<=\w"")', rest))

    def _stray_quotes(self, text: str, field: str) -> list[int]:
        """Find the quotes at the start of a field that do not enclose it. Arrow would let them swallow rows."""
        within_a_line = field.replace(r'[^"\\]', r'[^"\\\n]')
        sound = re.compile(rf'(?s)(?:[^"\\]++|{within_a_line}|(?<=[^{self.ends}])"|\\.)*+')
        at, strays, quoted = 0, [], re.compile(field, re.DOTALL)
        while (at := sound.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            match = quoted.match(text, at)
            if match and not self._are_rows(text[text.rfind("\n", 0, at) + 1 : text.find("\n", match.end())]):
                at = match.end()
            else:
                strays.append(at)
                at += 1
        return strays

    def _are_rows(self, text: str) -> bool:
        """Tell rows between two stray quotes from a quoted text. Most have every field; a few are alike in digits."""
        lines = re.sub(r"(?s)\\.", "", text).split("\n")
        rows = [fields for line in lines if len(fields := line.split(self.delimiter)) == self.width]
        if 2 * len(rows) <= max(sum(map(bool, lines)), 2):
            return False
        columns = (column for column in zip(*rows, strict=True) if '"' not in "".join(column))
        digits = [[bool(re.search(r"\d", field)) for field in column if field] for column in columns]
        are_alike = len(rows) > 3 or all(len(set(column)) < 2 for column in digits)
        return len(rows) > 10 or (are_alike and any(2 * sum(column) > len(rows) for column in digits))

    def past_row(self, before: str, after: str) -> int:
        """Return how much of `after` may belong to the last row of `before`, which is 0 if none can."""
        if before.endswith(("\\\n", "\\\r\n")):
            return 1
        # From within a quoted field, the nearest quote that is not doubled is at the field's edge, on either side.
        edge = re.compile(rf'(?:[^"]++|"")*+"(?=[{self.ends}]|\Z)')
        for quote in ('\\"', "  ") if self.quoted else ():
            if (end := edge.match(after.replace('\\"', quote))) and edge.match(before.replace('\\"', quote)[::-1]):
                return end.end()
        return 0


def _pattern(delimiter: str) -> str:
    """Some writers that put a space after each delimiter leave it out before a quote."""
    return re.escape(delimiter) + (f'|{re.escape(delimiter[0])}(?=")' if delimiter[1:] == " " else "")


def _likeness(cells: list[str], width: int, known: set[str]) -> tuple[int, bool, bool]:
    """Rate a line as the header."""
    names = [name for cell in cells if (name := cell.strip(' "'))]
    return len(known.intersection(map(folded, names))), len(cells) == width and 2 * len(names) > width, bool(names)


def _marks(bare: str) -> list[str]:
    """List the delimiters to try: the commonest run of punctuation, such as `::`, and then the usual ones."""
    runs = Counter(re.findall(r"[:|~#@^*$%&!<>=]{2,5}", bare))
    spaced = (mark for mark in ",;" if bare.count(f"{mark} ") > bare.count(f'{mark}"'))
    always_spaced = [f"{mark} " for mark in spaced if not re.search(f'{mark}[^ "]', bare)]
    present = [mark for mark in DELIMITERS if mark in bare]
    return [*(run for run, _ in runs.most_common(1)), *always_spaced, *(present or ",")]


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
