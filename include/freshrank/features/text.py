"""Free text, such as a title, which the model cuts into words."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.base import EncodedKeys, ListFeature, Setting
from freshrank.features.multi import encode_lists, summarise_lists
from freshrank.logs.faults import Problem
from freshrank.logs.logged_column import LoggedColumn
from freshrank.spec.features import Features

MOST_WORDS = 256
# Ranges are spelt out, since Arrow and a model server may know different versions of Unicode.
_BREAKS = r"[\x00-/:-@\[-`{-\x{bf}\x{d7}\x{f7}\x{60c}\x{61f}\x{964}\x{2000}-\x{206f}\x{3000}-\x{303f}\x{ff00}-\x{ff0f}\x{ff1a}-\x{ff20}]+"  # noqa: E501
_WORDS_BY_THEMSELVES = r"([\x{3040}-\x{30ff}\x{3400}-\x{9fff}\x{2600}-\x{27bf}\x{1f300}-\x{1faff}])"
# Each is a pattern and its replacement. The two letters are those that libraries put in lower case differently.
BEFORE_LOWERING = (("İ", "i"),)
AFTER_LOWERING = (("ς", "σ"), (_BREAKS, " "), (_WORDS_BY_THEMSELVES, r" \1 "))  # noqa: RUF001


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


KIND = FreeText
