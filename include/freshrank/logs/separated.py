"""Parses lines of separated values: it finds the separator and the header, and splits each row into fields."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from freshrank.errors import InputError
from freshrank.spec.limits import COLUMNS, LINE_BYTES, LINES_A_ROW
from freshrank.spec.names import folded, respelt

SEPARATORS = ("\t", "\x01", ";", ",", "|")
LINES_ABOVE_A_HEADER = 30
_STAND_IN = "\x1f"  # Python's reader takes separators of one character only.
csv.field_size_limit(LINE_BYTES)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    skipped_lines: int  # the header, and what is above it

    @classmethod
    def of(
        cls, head: Sequence[str], separator: str | None, columns: list[str] | None, wanted: Collection[str]
    ) -> "Layout":
        """Infer the layout from a file's first lines. `wanted` holds names that the header is likely to have."""
        known = set(map(folded, wanted)) - {""}
        trials = [_Trial.of(head, each, columns, known) for each in ([separator] if separator else _candidates(head))]
        best = max(trials, key=lambda trial: trial.merit)
        names = list(columns) if columns else _distinct([cell.strip() for cell in best.header])
        if len(names) > COLUMNS:
            raise InputError(f"it has {len(names):,} columns, and {COLUMNS:,} is the most")
        return cls(best.separator, respelt(names, wanted), 0 if columns else best.header_line + 1)


@dataclass(frozen=True)
class _Trial:
    separator: str
    header_line: int
    header: list[str]
    merit: tuple[int, bool, float]

    @classmethod
    def of(cls, head: Sequence[str], separator: str, columns: list[str] | None, known: set[str]) -> "_Trial":
        found = [row for row in rows(head, separator, None) if isinstance(row, list)] or [[]]
        width, alike = Counter(map(len, reversed(found))).most_common(1)[0]
        top = [_fields(line, separator) or line.split(separator) for line in head[:LINES_ABOVE_A_HEADER]] or [[]]

        def likeness(cells: list[str]) -> tuple[int, bool, bool]:
            filled = sum(bool(cell.strip()) for cell in cells)
            return len(known.intersection(map(folded, cells))), len(cells) == width and 2 * filled > width, filled > 0

        line = max(range(len(top)), key=lambda at: likeness(top[at]))
        fit = int(width == len(columns)) if columns else likeness(top[line])[0]
        filled = sum(bool(cell.strip()) for row in found if len(row) == width for cell in row) / len(found)
        return cls(separator, line, top[line], (fit, width > 1 and alike >= 0.6 * len(found), filled))


def rows(lines: Iterable[str], separator: str, width: int | None) -> Iterator[list[str] | str]:
    """Yield each row's fields, or its raw line if it does not have `width` fields. Blank rows are skipped."""
    lines, put_back = iter(lines), deque[str]()

    def take() -> str | None:
        return put_back.popleft() if put_back else next(lines, None)

    while (line := take()) is not None:
        fields = None
        if '"' in line:
            taken, fields = [line], _fields(line, separator)
            while fields == [] and len(taken) < LINES_A_ROW and (more := take()) is not None:
                taken.append(more)
                fields = _fields("\n".join(taken), separator) if '"' in more else []
            if not fields or width not in (None, len(fields)) or _are_rows(taken, separator, len(fields)):
                # A stray quote must not swallow the rows after it. It may be meant as it stands.
                put_back.extendleft(reversed(taken[1:]))
                fields = None
        fields = fields or line.split(separator)
        if any(map(str.strip, fields)):
            yield fields if width in (None, len(fields)) else line


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Tell rows between two stray quotes from a quoted text. Most have every field, and a few are alike in digits."""
    whole = [fields for line in lines if len(fields := line.split(separator)) == width]
    if 2 * len(whole) <= max(sum(map(bool, lines)), 2):
        return False
    columns = (column for column in zip(*whole, strict=True) if '"' not in "".join(column))
    digits = [[bool(re.search(r"\d", field)) for field in column if field] for column in columns]
    are_alike = len(whole) > 3 or all(len(set(column)) < 2 for column in digits)
    return are_alike and any(2 * sum(column) > len(whole) for column in digits)


def with_doubled_quotes(text: str) -> str:
    """Rewrite quotes that are escaped by backslashes, as Spark writes them, in the standard way."""
    return re.sub(r'\\([\\"])', lambda found: '""' if found[1] == '"' else "\\", text)


def _fields(text: str, separator: str) -> list[str] | None:
    """Split text into fields. Return an empty list if a quote is left open, and None if one is misplaced."""
    found = _standard_fields(text, separator)
    return found if found or '\\"' not in text else _standard_fields(with_doubled_quotes(text), separator) or found


def _standard_fields(text: str, separator: str) -> list[str] | None:
    try:
        # Some writers that put a space after each separator leave it out before a quote.
        if (is_spaced := separator[1:] == " " and f'{separator[0]}"' in text) or len(separator) == 1:
            return next(csv.reader([text], delimiter=separator[0], skipinitialspace=is_spaced, strict=True), [])
        found = next(csv.reader([text.replace(separator, _STAND_IN)], delimiter=_STAND_IN, strict=True), [])
        return [field.replace(_STAND_IN, separator) for field in found]
    except csv.Error as error:
        return [] if "unexpected end" in str(error) else None


def _candidates(head: Sequence[str]) -> list[str]:
    """List the separators to try: the commonest run of punctuation, such as `::`, and then the usual ones."""
    runs = Counter(run for line in head[:50] for run in re.findall(r"[:|~#@^*$%&!<>=]{2,5}", line))
    text = re.sub(r'"[^"]*"', '"', "\n".join(head))
    spaced = [
        f"{mark} "
        for mark in ",;"
        if text.count(f"{mark} ") > text.count(f'{mark}"') and not re.search(f'{mark}[^ "]', text)
    ]
    return [*(run for run, _ in runs.most_common(1)), *spaced, *SEPARATORS]


def _distinct(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for at, cell in enumerate(cells):
        name = cell or f"_c{at}"
        while name in names:
            name += f"_{at}"
        names[name] = None
    return list(names)
