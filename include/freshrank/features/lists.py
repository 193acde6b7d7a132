"""The kinds of feature that hold several ids in a row: lists, free text, and sequences of items."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import (
    UNFILLED,
    DenseFeature,
    EncodedKeys,
    ItemLists,
    ListFeature,
    RawRows,
    Setting,
    describe_ids,
)
from freshrank.features.keys import encode_values
from freshrank.logs.arrays import Problem
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.values import LoggedColumn, split_ids
from freshrank.spec.common import LIST_ITEMS
from freshrank.spec.features import End, Features

MOST_WORDS = 256
# Ranges are spelt out, since Arrow and a model server may know different versions of Unicode.
_BREAKS = r"[\x00-/:-@\[-`{-\x{bf}\x{d7}\x{f7}\x{60c}\x{61f}\x{964}\x{2000}-\x{206f}\x{3000}-\x{303f}\x{ff00}-\x{ff0f}\x{ff1a}-\x{ff20}]+"  # noqa: E501
_WORDS_BY_THEMSELVES = r"([\x{3040}-\x{30ff}\x{3400}-\x{9fff}\x{2600}-\x{27bf}\x{1f300}-\x{1faff}])"
# Each is a pattern and its replacement. The two letters are those that libraries put in lower case differently.
BEFORE_LOWERING = (("İ", "i"),)
AFTER_LOWERING = (("ς", "σ"), (_BREAKS, " "), (_WORDS_BY_THEMSELVES, r" \1 "))  # noqa: RUF001
# The items of so many rows fit in the processor's cache.
_CACHED_ROWS = 2048


@dataclass(frozen=True)
class IdList(ListFeature):
    """A list of ids, which travels as text joined by a separator."""

    TITLE = "list"
    CHECKS = ("missing", "unseen")

    max_length: int | None
    keep: End

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(name, options.separator, options.max_length, options.keep) for name, options in section.multi.items()
        ]

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        texts, problems = column.as_joined_ids(self.separator)
        # The first test spares nearly every batch the split.
        if not self.max_length and (pc.max(pc.binary_length(texts)).as_py() or 0) > 2 * LIST_ITEMS:
            items = np.bincount(split_ids(texts, self.separator)[1], minlength=len(texts))
            problems.append((items > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, self.name, LIST_ITEMS)))
        return texts, problems

    def encode_texts(self, texts: pa.Array) -> EncodedKeys:
        return encode_lists(self.name, texts, self.separator, self.max_length, self.keep)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(values, self.separator)


def encode_lists(column: str, texts: pa.Array, separator: str, most: int | None, keep: End) -> EncodedKeys:
    """Empty items are left out."""
    items, owners = split_ids(texts, separator)
    if most:
        kept = places_from(keep, owners) < most
        items, owners = items.filter(kept), owners[kept]
    missing = len(texts) - int(np.count_nonzero(np.diff(owners, prepend=-1)))
    return EncodedKeys(*encode_values(column, items), missing=missing, rows=owners)


def summarise_lists(values: pa.Array, separator: str) -> tuple[int, str]:
    present = values.filter(pc.not_equal(values, ""))
    return len(present), describe_ids(pc.list_flatten(pc.split_pattern(present, separator)))


def places_from(end: End, owners: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count the items between each one and that end of its list. `owners` are the items' rows, in order."""
    at = np.arange(len(owners))
    return at - np.searchsorted(owners, owners) if end == "first" else np.searchsorted(owners, owners, "right") - 1 - at


@dataclass(frozen=True)
class FreeText(ListFeature):
    """Its words are in lower case, and end at spaces and punctuation. A Chinese or Japanese character is a word."""

    TITLE = "text"
    CHECKS = ("missing",)

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name, " ") for name in section.text]

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        return column.as_text(), []

    def encode_texts(self, texts: pa.Array) -> EncodedKeys:
        return encode_lists(self.name, _words(texts), self.separator, MOST_WORDS, "first")

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(pc.utf8_trim_whitespace(_words(values)), self.separator)


def _words(texts: pa.Array) -> pa.Array:
    """Return each text's words with spaces between them. The same title is in many rows, and is cut once."""
    distinct = pc.dictionary_encode(texts)
    words = distinct.dictionary
    for pattern, replacement in BEFORE_LOWERING:
        words = pc.replace_substring_regex(words, pattern, replacement)
    words = pc.utf8_lower(words)
    for pattern, replacement in AFTER_LOWERING:
        words = pc.replace_substring_regex(words, pattern, replacement)
    return words.take(distinct.indices)


@dataclass(frozen=True)
class ItemSequence(DenseFeature):
    """A history of items, computed from earlier rows or logged as a list. They have the keys of the feature `of`.

    Its two numbers are how many items there are, and how many of them equal the row's own value of that feature.
    """

    TITLE = "sequence"

    of: str
    by: tuple[str, ...]  # empty if the logs have the list
    when: str
    window: str
    length: int
    separator: str
    keep: End

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(
                name,
                by=tuple(options.by or ()),
                when=options.when or setting.labels[0],
                **options.model_dump(exclude={"by", "when"}),
            )
            for name, options in section.sequences.items()
        ]

    @property
    def is_logged(self) -> bool:
        return not self.by

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of, *(self.by or [self.name])

    @property
    def width(self) -> int:
        return 2

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        return column.as_joined_ids(self.separator)

    def lists(self, rows: RawRows) -> ItemLists:
        values = rows.values(self.name)
        if self.by and not pa.types.is_dictionary(values.type):
            values = pa.DictionaryArray.from_arrays(np.arange(len(values), dtype=np.int32), values)
        if self.by:
            lengths = pc.list_value_length(values.dictionary).to_numpy()
            encoded = pc.dictionary_encode(values.dictionary.flatten())
            keys, indices = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
        else:
            values = pc.dictionary_encode(values.cast(pa.string()).fill_null(""))
            texts, owners = split_ids(values.dictionary, self.separator)
            order = np.lexsort((places := places_from(self.keep, owners), owners))
            order = order[places[order] < self.length]
            lengths = np.bincount(owners[order], minlength=len(values.dictionary))
            keys, indices = encode_values(self.of, texts.take(order))
        items = np.full((len(lengths), self.length), UNFILLED, np.int32)
        items[np.arange(self.length) < lengths[:, None]] = indices
        return ItemLists(keys, items, values.indices.to_numpy(), lengths)

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        lists, candidates = rows.lists(self.name), rows.keys(self.of)
        # For each row, the index of its own key among the items' keys, which spares gathering a key for every item.
        wanted = pc.fill_null(pc.index_in(candidates.keys, pa.array(lists.keys)), len(lists.keys)).to_numpy()[
            candidates.indices
        ]
        blocks = (slice(start, start + _CACHED_ROWS) for start in range(0, len(wanted) + 1, _CACHED_ROWS))
        equal = (lists.items.take(lists.of_rows[block], 0) == wanted[block, None] for block in blocks)
        matches = [np.bincount(np.flatnonzero(block) // self.length, minlength=len(block)) for block in equal]
        return np.array([lists.lengths[lists.of_rows], np.concatenate(matches)], np.float32)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(values, self.separator)
