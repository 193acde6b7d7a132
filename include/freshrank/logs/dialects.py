"""Finds a CSV file's delimiter and header, and rewrites its quotes and backslashes in the one way that Arrow reads."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import starmap
from operator import itemgetter
from typing import Self

from freshrank.spec.logs import Table
from freshrank.spec.names import folded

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
