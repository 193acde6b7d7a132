"""Reads JSON lines. A first pass finds each used field's shape, so that a stray row cannot change a column's type."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
from pyarrow import json as arrow_json

from freshrank.errors import InputError
from freshrank.logs import text
from freshrank.logs.column_types import conformed
from freshrank.logs.files import FAULT, LINE, LogFile, Split, Wanted
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.text_splits import text_splits
from freshrank.spec.limits import COLUMNS, NESTING
from freshrank.storage.location import Location

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,]*")
_SINGLES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_EXACT = 2**53


@dataclass
class _Shape:
    """Counts the kinds of value that have been seen in one field."""

    kinds: Counter[type] = field(default_factory=Counter)
    largest: float = 0
    fields: defaultdict[str, "_Shape"] = field(default_factory=lambda: defaultdict(_Shape))
    items: "_Shape | None" = None

    def add(self, values: list[Any], name: str, wanted: Wanted, depth: int) -> None:
        if depth > NESTING:
            raise InputError(f"nests more than {NESTING} deep, at {name:.60}. Flatten it.")
        self.kinds.update(kinds := Counter(map(type, values)))
        if kinds[int] or kinds[float]:
            self.largest = max(self.largest, *(abs(value) for value in values if type(value) in (int, float)))
        if kinds[list]:
            self.items = self.items or _Shape()
            self.items.add([item for each in values if type(each) is list for item in each], name, wanted, depth + 1)
        objects = [value for value in values if type(value) is dict] if kinds[dict] else []
        for key in dict.fromkeys(key for keys in dict.fromkeys(map(tuple, objects)) for key in keys):
            path = f"{name}.{key}" if name else key
            if wanted.covers(path):
                self.fields[key].add([each.get(key) for each in objects], path, wanted, depth + 1)
            elif not name:
                self.fields[key] = _Shape()  # An error about a misspelt column can then offer it.
            if len(self.fields) > COLUMNS:
                raise InputError(f"has over {COLUMNS:,} columns, which is the most. Keep keys out of names.")

    def type(self, name: str, wanted: Wanted) -> pa.DataType:
        """Return the shape that most values have, with text for single values. What should be a list is one."""
        singles = sum(self.kinds[kind] for kind in _SINGLES)
        if self.fields and self.kinds[dict] >= singles and not (self.items and self.items.fields):
            below = ((key, shape.type(f"{name}.{key}" if name else key, wanted)) for key, shape in self.fields.items())
            return pa.struct(below)
        if self.items and (self.kinds[list] >= singles or wanted.is_list(name)):
            return pa.list_(self.items.type(name, wanted))
        return pa.string() if singles else pa.null()

    def native_type(self) -> pa.DataType:
        """Return the type in which Arrow can parse every value exactly. Raise TypeError if there is none."""
        kinds = set(self.kinds) - {type(None)}
        kinds -= {int} if float in kinds else set()
        if len(kinds) > 1 or self.largest > (_EXACT if float in kinds else 2**63 - 1):
            raise TypeError
        if self.fields:
            return pa.struct((key, shape.native_type()) for key, shape in self.fields.items())
        if dict in kinds:
            raise TypeError
        return pa.list_(self.items.native_type()) if self.items else _SINGLES[kinds.pop()] if kinds else pa.null()


@dataclass(frozen=True)
class JsonFile(LogFile):
    encoding: str | None
    native: pa.Schema | None  # set if all lines are sound and alike, so that Arrow can parse them
    checked: float  # how many blocks that is known of; on some unsound lines, Arrow would crash

    @classmethod
    def of(cls, location: Location, encoding: str | None, wanted: Wanted) -> Self:
        shape, sound, lines, checked = _Shape(), True, 0, float("inf")
        for at, block in enumerate(text.blocks(location, encoding), 1):
            if not lines and re.match(r"\s*(\[\s*[{\]]|[{\[]\s*\n)", block):
                raise InputError(
                    f"{location} is one JSON document. Write an object on each line, as `jq -c '.[]'` does."
                )
            found = list(_parsed(block))
            objects = [each for each in found if not isinstance(each, str)]
            sound, lines = sound and len(objects) == len(found), lines + len(found)
            try:
                shape.add(objects, "", wanted, 0)
            except InputError as error:
                raise InputError(f"{location} {error}") from None
            if lines >= (wanted.rows or float("inf")):
                checked = at
                break
        if lines and not shape.kinds:
            raise InputError(f"Found no columns in {location}, read as jsonl. Check `format`.")
        try:
            native = pa.schema(shape.native_type()) if sound and shape.fields else None
        except TypeError:
            native = None
        return cls(location, pa.schema(shape.type("", wanted) if shape.fields else []), encoding, native, checked)

    def splits(self, size: int) -> list[Split]:
        return text_splits(self.location, size, self.encoding, quoted=False)

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        schema = pa.schema(map(self.schema.field, columns))
        for at, block in enumerate(text.blocks(self.location, self.encoding, split.start, split.stop)):
            table = self._by_arrow(block, schema) if at < self.checked else None
            yield _by_row(block, schema) if table is None else table

    def _by_arrow(self, block: str, schema: pa.Schema) -> pa.Table | None:
        if self.native is None:
            return None
        own = pa.schema(map(self.native.field, schema.names))
        try:
            table = arrow_json.read_json(
                pa.BufferReader(content := block.encode()),
                arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1),
                arrow_json.ParseOptions(explicit_schema=own, unexpected_field_behavior="ignore"),
            )
        except (pa.ArrowInvalid, UnicodeError):
            return None
        return pa.table([conformed(table[f.name].combine_chunks(), f.type) for f in schema], schema)


def _parsed(block: str) -> Iterator[dict[str, Any] | str]:
    """Yield each object, of which a line may have several, and the text of whatever is not one."""
    for line in map(str.strip, block.split("\n")):
        at = 0
        while at < len(line):
            try:
                value, end = _DECODER.raw_decode(line, at)
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, dict):
                yield line[at:]
                break
            yield value
            at = end if end == len(line) else _GAP.match(line, end).end()  # type: ignore[union-attr]


def _by_row(block: str, schema: pa.Schema) -> pa.Table:
    found = list(_parsed(block))
    faults = [Rejection(Reason.MALFORMED).code if isinstance(row, str) else None for row in found]
    columns = {}
    for own in schema:
        values, name, kind = [], own.name, own.type
        for at, row in enumerate(found):
            try:
                values.append(None if isinstance(row, str) else _fitted(row.get(name), kind))
            except (TypeError, UnicodeError) as error:
                values.append(None)
                reason = Reason.MISFIT if isinstance(error, TypeError) else Reason.NOT_TEXT
                faults[at] = faults[at] or Rejection(reason, name).code
        columns[name] = pa.array(values, kind)
    lines = [
        fault and (row if isinstance(row, str) else json.dumps(row)) for fault, row in zip(faults, found, strict=True)
    ]
    lines = [line and text.UNDECODED.sub("\ufffd", line) for line in lines]
    return pa.table(columns | {FAULT: pa.array(faults, pa.string()), LINE: pa.array(lines, pa.string())})


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """Return the value in this shape, or raise TypeError. An empty list, object or text fits any shape."""
    if isinstance(kind, pa.ListType) and type(value) is list:
        return [_fitted(item, kind.value_type) for item in value]
    if value is None or value != value or value in ([], {}) or kind == pa.null():
        return None
    if isinstance(kind, pa.ListType):
        return [_fitted(value, kind.value_type)] if value != "" else None
    if isinstance(kind, pa.StructType) and type(value) is dict:
        return {own.name: _fitted(value.get(own.name), own.type) for own in kind}
    if isinstance(kind, pa.StructType) and value == "":
        return None
    if isinstance(kind, pa.StructType) or type(value) in (list, dict):
        raise TypeError
    if type(value) is str:
        value.encode()
        return value
    return f"{value:.17e}" if type(value) is float and _EXACT < abs(value) < float("inf") else json.dumps(value)
