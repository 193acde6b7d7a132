"""Refuses a feature whose value depends on its own row's label.

No reading of the SQL could tell a running total less the row's own click, which is sound, from the total itself. So
the SQL is tried on a sample: one row gets another outcome, and none of that row's features may change.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.spec import Spec
from freshrank.spec.names import mentioned

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SAMPLE_ROWS, TRIALS, OUTCOMES = 2000, 8, 4
# The trials in which a feature must have changed. In one, two rows that look alike may have been confused.
WITNESSES = 2
# Gives the labels, the features and the time that the spec makes of each of these samples.
Shape = Callable[[Sequence[pa.Table]], list[pa.Table]]


def require_no_leak(spec: Spec, input_files: InputFiles, start_spark: Callable[[], "SparkSession"]) -> bool:
    """Return whether any SQL had to be tried. Where no feature's SQL names what a label's does, nothing is read."""
    if not (spec.logs.sql and spec.logs.path) and not any(_suspects(spec, label) for label in spec.labels):
        return False
    from freshrank_jobs.extract.trials import Trials

    trials, tried = Trials(spec, input_files, start_spark, SAMPLE_ROWS), False
    for label in spec.labels:
        outcomes = sorted(_words(spec, spec.labels[label]) & set(trials.columns)) if _suspects(spec, label) else []
        # One of several columns, such as a video's length, may be known beforehand.
        if suspects := [name for name in _suspects(spec, label) if outcomes and _words(spec, name) >= set(outcomes)]:
            tried |= _Search(label, outcomes, suspects).run(trials.rows_before_expressions, trials.through_expressions)
        if len(outcomes := _outcomes_in_query(spec, label, trials.logged_columns)) == 1:
            suspects = [name for name in spec.features.columns if name not in spec.gate.trusted]
            tried |= _Search(label, outcomes, suspects).run(trials.logged_rows, trials.through_query)
    return tried


def _words(spec: Spec, source: str) -> set[str]:
    """Return the words, other than functions, in all the SQL that a column or an expression rests on."""
    return set(mentioned(re.sub(r"\w+\s*\(", "(", each) for each in spec.logs.definition(source)))


def _suspects(spec: Spec, label: str) -> list[str]:
    words = _words(spec, spec.labels[label])
    return [name for name in spec.features.columns if name not in spec.gate.trusted and words & _words(spec, name)]


def _outcomes_in_query(spec: Spec, label: str, logged: Collection[str]) -> list[str]:
    """Find the logged columns that the query makes the label of."""
    words, query = _words(spec, spec.labels[label]), spec.logs.sql or ""
    for made, name in re.findall(
        r"(?is)(?:\bselect\b|,)((?:(?!\bselect\b)[^,])*?)\bas\s+(\w+)\s*(?=,|\bfrom\b)", query
    ):
        words |= set(mentioned([made])) if name in words else set()
    return [name for name in logged if name in words and name in mentioned([query])]


@dataclass(frozen=True)
class _Search:
    label: str
    outcomes: list[str]  # the columns that the label is made of
    suspects: list[str]

    def run(self, rows: pa.Table, shape: Shape) -> bool:
        """Return False if these rows allow no trial."""
        if not (self.outcomes and self.suspects and (changed := list(self._with_other_outcomes(rows)))):
            return False
        original, again, *tried = shape([rows, rows, *changed])
        # A column that differs between two runs on the same rows, as with rand(), tells nothing.
        steady = [name for name in original.column_names if _values(original, name) == _values(again, name)]
        leaks = Counter(name for each in tried for name in self._changed_with_the_label(original, each, steady))
        if found := [name for name in self.suspects if leaks[name] >= WITNESSES]:
            raise InputError(
                f"The feature {found[0]!r} gives the label {self.label!r} away: when a row's "
                f"{' and '.join(self.outcomes)} changes, so does its {found[0]}. A model would look good, and then "
                "fail in serving. Use features.counters in its place, which the served model looks up itself. "
                "A window that ends at `1 PRECEDING` is sound too, but callers must then send its value. If the value "
                "is known before the row is shown, list it in gate.trusted."
            )
        return True

    def _with_other_outcomes(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield copies of the rows, in each of which one row has the outcome of another."""
        first = rows[self.outcomes[0]].combine_chunks()
        if pa.types.is_nested(first.type) or not len(rows):
            return
        ranks, rng = pc.rank(first, tiebreaker="dense").to_numpy(), np.random.default_rng(0)
        for rank in np.linspace(1, ranks.max(), OUTCOMES).round() if ranks.max() > 1 else ():
            for row in rng.choice(np.flatnonzero(ranks != rank), TRIALS // OUTCOMES):
                taken = np.where(np.arange(len(rows)) == row, (ranks == rank).argmax(), np.arange(len(rows)))
                yield pa.table({n: rows[n].take(taken) if n in self.outcomes else rows[n] for n in rows.column_names})

    def _changed_with_the_label(self, original: pa.Table, tried: pa.Table, steady: list[str]) -> Iterator[str]:
        """Find the row whose label has changed, by the columns that have not, and yield its features that have."""
        from freshrank_jobs.extract.trials import label_in_trial

        label = label_in_trial(self.label)
        same = [name for name in steady if name != label and _values(original, name) == _values(tried, name)]
        before, after = _by_key(original, same), _by_key(tried, same)
        for old, new in ((before[key], after[key]) for key in before.keys() & after.keys()):
            if old[label] != new[label]:
                yield from (name for name in self.suspects if name in steady and _differ(old[name], new[name]))


def _values(rows: pa.Table, name: str) -> Counter[str]:
    return Counter(map(repr, rows[name].to_pylist()))


def _by_key(rows: pa.Table, columns: list[str]) -> dict[str, dict[str, Any]]:
    """Return the rows that these columns tell apart from all others."""
    keyed = [(repr([row[name] for name in columns]), row) for row in rows.to_pylist()]
    counts = Counter(key for key, _ in keyed)
    return {key: row for key, row in keyed if counts[key] == 1}


def _differ(old: object, new: object) -> bool:
    if isinstance(old, float | Decimal) and isinstance(new, float | Decimal):  # A total less one term is rounded.
        return repr(old) != repr(new) and not math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)
    return old != new
