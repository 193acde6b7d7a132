"""Finds the columns that name a row's user, request, candidate and position, and those that hold its outcome."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.spec.common import ID_WORD, ITEM_NAMES, USER_NAMES, folded
from freshrank_jobs.onboarding.roles import FEW_VALUES, REACTION, Role, words_of
from freshrank_jobs.onboarding.sample import REQUEST_WORDS, Sample

Codes = NDArray[np.int64]
_REQUEST = f"({REQUEST_WORDS}|impression|imp){ID_WORD}|request|qid"
_PLACES = {"position", "pos", "rank", "slot"}
_ATTENTION = re.compile(r"(watch|play|read|view|listen|scroll|stay|engag|visit)(e?d|ing|ement)?|spent")
_MEASURE = re.compile(r"time|ms|s|secs?|seconds|millis|minutes|duration|pct|percent(age)?|ratio|depth|progress")
_ALWAYS = re.compile(r"dwell\w*|(watch|play|read|stay|view)time")
# These words make a column a record of the past, a setting or an estimate.
_KNOWN_BEFORE = re.compile(
    r"prior|prev\w*|past|last|before|ever|already|hist\w*|recent\w*|since|avg|average|mean|total|count|cnt|num|rate"
    r"|can|allow\w*|enabled|button|auto|in|pred\w*|expected|est|estimated"
)


@dataclass(frozen=True)
class Keys:
    sample: Sample
    roles: Mapping[str, Role]

    @cached_property
    def user(self) -> str | None:
        """A user who has one row in the sample is no feature, but still tells rows apart."""
        return _first(USER_NAMES, self._ids)

    @cached_property
    def request(self) -> str | None:
        if self.sample.logs.expand:
            unique = [name for name in self._ids if self.roles[name].is_unique and name != self.user]
            time = self.sample.logs.time
            is_precise = time and self._rows_a_value(time) < 1.5
            named = self.sample.logs.id or _first([_REQUEST], self._ids)
            return named or next(iter(unique), time if is_precise else None)
        others = (name for name in self._ids if name not in (self.user, self.sample.logs.id))
        shared = [name for name in others if self._rows_a_value(name) >= 1.5]
        return _first([_REQUEST], shared) or next(filter(self._is_one_moment, shared), None)

    @property
    def has_requests(self) -> bool:
        return bool(self.sample.logs.expand or self.request)

    @cached_property
    def item(self) -> str | None:
        """In logs of requests this is the candidate, and not an item of the page on which it was shown."""
        if self.sample.logs.expand:
            return "item" if self.roles["item"].kind == "categorical" else None
        ids = [name for name in self._ids if self.roles[name].kind and name not in (self.user, self.request)]
        if not self.request:
            return _first(ITEM_NAMES, ids)
        ids = [name for name in ids if not self.is_fixed_by(name, self.request) and name not in self.positions]
        return _first(ITEM_NAMES, ids) or min(ids, key=self._rows_a_value, default=None)

    @cached_property
    def positions(self) -> dict[str, int]:
        """Map each column that is settled only after the candidates are scored to its value for the top place."""
        if self.sample.logs.expand:
            return {"position": 1} if self.roles["position"].kind else {}
        least = {name: role.least for name, role in self.roles.items() if role.least is not None}
        return {name: top for name, top in least.items() if self._is_position(name)}

    @cached_property
    def can_judge_within_requests(self) -> bool:
        """Say whether enough requests have both a click and a candidate without one."""
        if not self.request or self.sample.logs.expand:
            return bool(self.sample.logs.expand and (self.request or self.user))
        requests = self.codes(self.request)
        clicks = np.bincount(requests, self.sample.labels)
        return bool(((clicks > 0) & (clicks < np.bincount(requests))).sum() > (clicks > 0).sum() / 4)

    def names_a_visit(self, name: str) -> bool:
        is_named = re.fullmatch(f"{_REQUEST}|(session|visit){ID_WORD}", folded(name))
        return bool(is_named or name in (self.request, self.sample.logs.id))

    def is_fixed_by(self, name: str, key: str | None) -> bool:
        """Say whether rows that share the key share the column's value. Its commonest value proves nothing."""
        if not key:
            return False
        order = np.argsort(self.codes(key), kind="stable")
        keys, values = self.codes(key)[order], self.codes(name)[order]
        unusual = values != np.bincount(values).argmax()
        pairs = (keys[1:] == keys[:-1]) & (unusual[1:] | unusual[:-1])
        return bool(pairs.sum() >= 5 and (values[1:] == values[:-1])[pairs].mean() > 0.9)

    def codes(self, name: str) -> Codes:
        """Number the column's distinct values."""
        values = self.sample.columns[name]
        assert values is not None
        texts = pc.binary_join(values, "|") if pa.types.is_list(values.type) else values
        return np.asarray(pc.dictionary_encode(pc.fill_null(texts, "")).indices, np.int64)

    @cached_property
    def _ids(self) -> list[str]:
        return [
            name for name, role in self.roles.items() if role.is_unique or role.kind == "categorical" or role.guessed
        ]

    def _rows_a_value(self, name: str) -> float:
        return len(codes := self.codes(name)) / float(codes.max() + 1)

    def _is_one_moment(self, name: str) -> bool:
        """Say whether the rows that share a value are one user's, and have a precise time to themselves."""
        time = self.sample.logs.time
        if not (time and words_of(name)[-1:] in (["id"], ["uuid"], ["key"])):
            return False
        is_precise = self._rows_a_value(time) < 2 * self._rows_a_value(name) < len(self.sample.labels) / 10
        return is_precise and all(self.is_fixed_by(other, name) for other in (time, self.user) if other)

    def _is_position(self, name: str) -> bool:
        words = words_of(name)
        if not self.request:
            return words[-1:] == ["position"] or (words == ["pos"]) or words[-2:] == ["slot", "pos"]
        requests, values = self.codes(self.request), self.codes(name)
        is_named = bool(_PLACES & set(words) or {"index", "idx", "order"} & set(words[-1:]))
        # A position has about as many values as a request has rows, unlike a rank in the whole catalogue.
        is_few = values.max() < 2 * np.bincount(requests).max() or "position" in words
        is_distinct = len(np.unique(requests << 32 | values)) > 0.9 * len(values)
        counts_the_rows = is_distinct and values.max() < np.bincount(requests).max() and not _first(ITEM_NAMES, [name])
        return bool(is_few and not self.is_fixed_by(name, self.request) and (is_named or counts_the_rows))


def _first(patterns: list[str], names: list[str]) -> str | None:
    """Find the name that fits the earliest pattern. A nested field may also fit by its last part alone."""
    spellings = [(folded(name), name) for name in names] + [(folded(name.split(".")[-1]), name) for name in names]
    return next((name for pattern in patterns for text, name in spellings if re.fullmatch(pattern, text)), None)


def is_outcome(name: str, keys: Keys) -> bool:
    """Say whether a column is written after its row is shown. One that belongs to the user or the item never is."""
    values, sample = keys.codes(name), keys.sample
    if name in (keys.user, keys.item, *keys.positions):
        return False
    is_suspect = _is_named_as_outcome(name, values.max() + 1) or _needs_a_click(values, sample.labels, 0.9, 0.5)
    if sample.clicked_requests is not None:
        is_suspect |= _needs_a_click(values, sample.clicked_requests, 0.99, 0.95)
    elif keys.request:
        requests = keys.codes(keys.request)
        first_rows = np.unique(requests, return_index=True)[1]
        is_suspect |= _needs_a_click(values[first_rows], np.bincount(requests, sample.labels) > 0, 0.99, 0.95)
    return is_suspect and not (keys.is_fixed_by(name, keys.user) or keys.is_fixed_by(name, keys.item))


def _is_named_as_outcome(name: str, distinct: int) -> bool:
    words = words_of(name)

    def has(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words))

    if words[:1] in (["next"], ["after"]) or words[:2] == ["post", "click"]:
        return True
    if has(_KNOWN_BEFORE) or re.search(r"\d[dhw]\b", name.replace("_", " ")):
        return False
    is_flag = distinct <= 3 and (has(REACTION) or has(_ATTENTION)) and words[-1] not in ("type", "mode", "source", "id")
    is_rating = words[-1:] == ["rating"] and words[:-1] in ([], ["user"]) and distinct <= FEW_VALUES
    return is_flag or is_rating or has(_ALWAYS) or (has(_ATTENTION) and has(_MEASURE))


def _needs_a_click(values: Codes, clicked: NDArray[np.bool_], share: float, highest_rate: float) -> bool:
    """Say whether this share of the rows that leave the column's resting value have a click, and not by chance."""
    if not 0 < clicked.mean() < highest_rate:
        return False
    unusual = clicked[values != np.bincount(values[~clicked]).argmax()]
    return bool(len(unusual) >= 30 and unusual.mean() > share and clicked.mean() ** len(unusual) < 1e-6)
