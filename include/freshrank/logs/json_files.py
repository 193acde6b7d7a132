"""Reads JSON lines with DuckDB's parser. A field has the shape of most of its values, and single values are text.

Until they reach that shape, values are held as their JSON text, whose first character tells what they are.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs import text_files
from freshrank.logs.arrays import FAULT, LINE, Mask, faults_of, in_any_item, mask, relisted, whole, with_columns
from freshrank.logs.parts import Split, UnfitFileError, Wanted
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.text_files import HEAD_BYTES, UNDECODED, Text, TextFile, undecoded
from freshrank.logs.values import as_text, may_have
from freshrank.spec.common import COLUMNS, NESTING, folded

_EMPTY = pa.array(["null", "NaN", "{}", "[]", '""'])
# Streams write several objects on one line. This finds where each ends.
_OBJECT = reduce(lambda inner, _: rf'\{{(?:[^"{{}}]++|"(?:[^"\\]++|\\.)*+"|{inner})*+\}}', range(NESTING), "(?!)")


@dataclass(frozen=True)
class JsonFile(TextFile):
    unquoted: Collection[str]  # the fields that hold numbers or truth values

    @classmethod
    def of(cls, text: Text, wanted: Wanted) -> Self:
        """Take the shapes from the file's head. Read on only for a wanted field that has no value there."""
        blocks = text.blocks(HEAD_BYTES)
        lines, sample = _objects(head := next(blocks, ""))
        if re.match(r"\s*(\[\s*[{\]]|[{\[]\s*\n)", head):
            raise UnfitFileError("is one JSON document. Write an object on each line, as `jq -c '.[]'` does.")
        if len(lines) and sample.null_count == len(lines):
            raise InputError(f"Found no columns in {text.location}, read as jsonl. Check `format`.")
        shapes = _Shapes(wanted)
        root = shapes.of(sample)
        for block in islice(blocks, wanted.rows and wanted.rows // max(len(lines), 1)) if shapes.unseen else ():
            if shapes.may_be_in(block):
                unseen, objects = shapes.unseen, _objects(block)[1]
                shapes.of(objects)
                if shapes.unseen != unseen:
                    root = shapes.of(sample := pa.concat_arrays([sample, objects]))
                if not shapes.unseen:
                    break
        return cls(text.location, pa.schema(root if pa.types.is_struct(root) else []), text, shapes.unquoted)

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        for block in filter(str.strip, self.text.blocks(text_files.BLOCK_BYTES, split)):
            lines, objects = _objects(block)
            fields, fitted = _fields(objects, columns), {}
            problems = [(mask(objects.is_null()), Rejection(Reason.MALFORMED))]
            problems += undecoded(fields) if objects is not lines or UNDECODED in block else []
            for name, values in zip(columns, fields, strict=True):
                fitted[name], misfits = _fitted(values, self.schema.field(name).type, name in self.encoded)
                problems.append((misfits, Rejection(Reason.MISFIT, name)))
            faults = faults_of(rows := pa.table(fitted), problems)
            is_sound = faults.null_count == len(rows)
            yield rows if is_sound else with_columns(rows, {FAULT: faults, LINE: _only(lines, faults.is_valid())})


@dataclass
class _Shapes:
    """Finds the types of the wanted fields, and remembers which of them had a value."""

    wanted: Wanted
    seen: set[str] = field(default_factory=set)
    unquoted: set[str] = field(default_factory=set)

    def of(self, values: pa.Array, path: tuple[str, ...] = (), depth: int = 0) -> pa.DataType:
        name, present = ".".join(path), values.drop_null()
        if depth > NESTING:
            raise UnfitFileError(f"nests more than {NESTING} deep, at {name:.60}. Flatten it.")
        filled = present.filter(pc.invert(pc.is_in(present, _EMPTY)))
        objects, lists = (filled.filter(pc.starts_with(filled, start)) for start in "{[")
        singles = len(filled) - len(objects) - len(lists)
        self.seen |= {folded(name)} if len(filled) else set()
        is_used_as_list = depth == len(path) and folded(name) in map(folded, self.wanted.lists)
        is_list = is_used_as_list or len(lists) >= max(singles, len(objects))
        if (is_list and _starts(present, "[").any()) or (len(objects) >= singles and _starts(lists, "[{").any()):
            return pa.list_(self.of(_items(lists).flatten(), path, depth + 1))
        if len(objects) >= max(singles, 1):
            keys = _computed(objects, "json_keys(json)").flatten().unique().to_pylist()
            if len(keys) > COLUMNS:
                raise UnfitFileError(f"has over {COLUMNS:,} columns, which is the most. Keep keys out of names.")
            used = [key for key in keys if "\0" not in key and self._is_wanted((*path, key))]
            below = zip(used, _fields(objects, used), strict=True)
            kinds = {key: self.of(inner, (*path, key), depth + 1) for key, inner in below}
            if not path:  # With the other columns' names, an error can offer the one that was meant.
                kinds = dict.fromkeys(keys, pa.null()) | kinds
            return pa.struct(kinds) if kinds else pa.null()
        self.unquoted |= {name} if singles > _starts(filled, '"').sum() else set()
        return pa.string() if singles or _starts(present, '"').any() else pa.null()

    def _is_wanted(self, path: tuple[str, ...]) -> bool:
        """Say whether a field is wanted, is part of one that is, or may hold one that is."""
        above = {folded(".".join(path[:depth])) for depth in range(1, len(path) + 1)}
        start = folded(".".join(path))
        return self.wanted.every or any(name in above or name.startswith(start) for name in self._names)

    @cached_property
    def _names(self) -> set[str]:
        return set(map(folded, self.wanted.names)) - {""}

    @property
    def unseen(self) -> list[str]:
        return [name for name in self.wanted.names if folded(name) not in {"", *self.seen} and not {*"=<>('"} & {*name}]

    def may_be_in(self, block: str) -> bool:
        """Say whether the text has a key that could be an unseen field, or the last step to one."""
        keys = (key for name in self.unseen for key in (name, re.split(r"[\s._-]", name)[-1]))
        written = (json.dumps(key, ensure_ascii=is_ascii) + ":" for key in keys for is_ascii in (True, False))
        content, *sought = (text.encode().lower().translate(None, b" ._-") for text in chain([block], set(written)))
        return any(key in content for key in sought)


def _objects(block: str) -> tuple[pa.Array, pa.Array]:
    """Return the text of each row, and the same with null for those that are not JSON objects."""
    check = "starts_with(json, '{') AND json_valid(json)"
    lines = pa.array(texts := list(filter(None, map(str.strip, block.split("\n")))), pa.string())
    if not (is_object := mask(_computed(lines, check))).all():
        pieces = ([text] if is_whole else _pieces(text) for text, is_whole in zip(texts, is_object, strict=True))
        lines = pa.array(chain.from_iterable(pieces), pa.string())
        return lines, _only(lines, _computed(lines, check))
    return lines, lines


def _pieces(line: str) -> list[str]:
    """Cut a line into its objects, and whatever follows them. Half an emoji counts as an invalid byte."""
    line = re.sub(r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", lambda match: match[1] or UNDECODED, line)
    return re.findall(rf"({_OBJECT}|.+)[\s,]*", line)


def _fitted(values: pa.Array, kind: pa.DataType, encoded: bool = False) -> tuple[pa.Array, Mask]:
    """Return the values in this type, and which have another shape. An empty list, object or text fits any."""
    if kind == pa.null():
        return pa.nulls(len(values)), np.zeros(len(values), np.bool_)
    if kind == pa.string():
        return _singles(values, encoded)
    filled = mask(values.is_valid()) & ~mask(pc.is_in(values, _EMPTY))
    if pa.types.is_list(kind):
        alone = _only(pc.binary_join_element_wise("[", values, "]", ""), filled)
        lists = _items(pc.if_else(_starts(values, "["), values, alone))
        items, misfits = _fitted(lists.flatten(), kind.value_type)
        return relisted(lists, items), in_any_item(lists, misfits)
    is_object = _starts(values, "{") & filled
    below = zip(_fields(_only(values, is_object), kind.names), kind, strict=True)
    fields, misfits = zip(*(_fitted(inner, child.type) for inner, child in below), strict=True)
    objects = pa.StructArray.from_arrays(fields, fields=list(kind), mask=pa.array(~is_object))
    return objects, np.any([filled & ~is_object, *misfits], axis=0)


def _singles(values: pa.Array, encoded: bool) -> tuple[pa.Array, Mask]:
    """Return each value's text. Each distinct value is looked at once."""
    distinct = pc.dictionary_encode(values, null_encoding="encode")
    words, at = distinct.dictionary, distinct.indices
    is_text, is_empty = _starts(words, '"'), mask(pc.is_in(words, _EMPTY))
    is_nested = _starts(words, "[") | _starts(words, "{")
    texts = _computed(words, "json ->> '$'") if may_have(words, b"\\") else pc.utf8_slice_codeunits(words, 1, -1)
    texts = pc.if_else(is_text, texts, _only(words, ~(is_empty | is_nested)))
    if not is_text.all() and (is_float := mask(pc.match_substring_regex(words, r"^-?\d+[.eE]"))).any():
        texts = pc.replace_with_mask(texts, is_float, as_text(words.filter(is_float).cast(pa.float64())))
    return (texts.dictionary_encode() if encoded else texts).take(at), (is_nested & ~is_empty)[at.to_numpy()]


def _fields(objects: pa.Array, keys: Sequence[str]) -> list[pa.Array]:
    pointers = ("/" + key.replace("~", "~0").replace("/", "~1").replace("'", "''") for key in keys)
    paths = "', '".join(pointers)
    by_row = _computed(objects, f"json_extract(coalesce(json, '{{}}'), ['{paths}'])").flatten()
    return [by_row.take(np.arange(at, len(by_row), len(keys))) for at in range(len(keys))]


def _items(lists: pa.Array) -> pa.Array:
    return _computed(lists, "json_extract(json, '$[*]')")


def _starts(values: pa.Array, start: str) -> Mask:
    return mask(pc.starts_with(values, start))


def _only(values: pa.Array, kept: pa.Array | Mask) -> pa.Array:
    return pc.if_else(kept, values, None)


def _computed(values: pa.Array, expression: str) -> pa.Array:
    """Evaluate a SQL expression in which `json` stands for each value."""
    return whole(_database().cursor().from_arrow(pa.table({"json": values})).project(expression).to_arrow_table()[0])


@cache
def _database() -> Any:
    import duckdb

    return duckdb.connect(config={"threads": 1})
