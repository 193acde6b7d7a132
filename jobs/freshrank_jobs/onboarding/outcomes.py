"""Finds the columns that are written after a row is shown, so that no request can have them."""

import re

import numpy as np
from numpy.typing import NDArray

from freshrank_jobs.onboarding.keys import Codes, Keys
from freshrank_jobs.onboarding.roles import FEW_VALUES, REACTION, words_of

_ATTENTION = re.compile(r"(watch|play|read|view|listen|scroll|stay|engag|visit)(e?d|ing|ement)?|spent")
_MEASURE = re.compile(r"time|ms|s|secs?|seconds|millis|minutes|duration|pct|percent(age)?|ratio|depth|progress")
_ALWAYS = re.compile(r"dwell\w*|(watch|play|read|stay|view)time")
# These words make a column a record of the past, a setting or an estimate.
_KNOWN_BEFORE = re.compile(
    r"prior|prev\w*|past|last|before|ever|already|hist\w*|recent\w*|since|avg|average|mean|total|count|cnt|num|rate"
    r"|can|allow\w*|enabled|button|auto|in|pred\w*|expected|est|estimated"
)


def is_outcome(name: str, keys: Keys) -> bool:
    """A column that belongs to the user or to the item is an attribute, whatever it is called."""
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
