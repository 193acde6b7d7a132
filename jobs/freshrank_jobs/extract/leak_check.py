"""Refuses a feature whose value depends on its own row's label.

No reading of the SQL could tell a running total less the row's own click, which is sound, from the total itself. So
the SQL is tried on a sample: one row gets another outcome, and none of that row's features may change.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from freshrank.errors import InputError
from freshrank.logs.arrays import concatenated
from freshrank.logs.input_files import InputFiles
from freshrank.spec import Spec
from freshrank.spec.logs import MAIN_TABLE
from freshrank.spec.sql import only_handed_on, parse, uses
from freshrank_jobs.extract.days import Days, opened
from freshrank_jobs.extract.expressions import Expressions, StartSpark, Step, in_types

SAMPLE_ROWS, PROBES, OUTCOMES = 2000, 8, 4
# The probes in which a feature must have changed. In one, two rows that look alike may have been confused.
WITNESSES = 2
_LABEL, _ROW = "__label", "__row"


def require_no_leak(spec: Spec, input_files: InputFiles, start_spark: StartSpark) -> bool:
    """Return whether any SQL had to be tried. Where no feature's SQL names what a label's does, nothing is read."""
    features = {name: _sources(spec, name) for name in spec.features.columns if name not in spec.gate.trusted}
    used, was_tried = set[str]().union(*features.values()), False
    open_days = cache(lambda: opened(spec, input_files, SAMPLE_ROWS))
    for label, source in spec.labels.items():
        if (sources := _sources(spec, source)) & used:
            joined = (name for table, _ in open_days().joined for name in table.columns)
            outcomes = sources & {*open_days().logged_columns(start_spark), *joined}
            # One of several columns, such as a video's length, may be known beforehand.
            if suspects := [name for name in features if outcomes and features[name] >= outcomes]:
                was_tried |= _Probe(open_days(), start_spark, label, sorted(outcomes), suspects).try_expressions()
        if features and (in_query := _outcomes_in_query(spec, source)):
            was_tried |= _Probe(open_days(), start_spark, label, sorted(in_query), list(features)).try_query()
    return was_tried


def _sources(spec: Spec, source: str) -> set[str]:
    """Return the columns in all the SQL that a column or an expression rests on."""
    texts = spec.logs.definition(source)
    return {*texts, *(name for text in texts for use in uses(text) for name in (use.name, use.path[0]))}


def _outcomes_in_query(spec: Spec, source: str) -> set[str]:
    """Find the columns that the query makes a label of, other than those that it only hands on under their names."""
    logs, names = spec.logs, _sources(spec, source)
    if not (logs.path and logs.sql and (tree := parse(logs.sql))):
        return set()
    others = {table.alias_or_name for table in tree.find_all(exp.Table) if table.name in logs.tables}
    places = [use for use in uses(logs.sql) if others.isdisjoint(use.path[:-1])]
    items = ((use.node.find_ancestor(exp.Alias, exp.Select), use.path[-1]) for use in places)
    made = [(item.alias, column) for item, column in items if isinstance(item, exp.Alias)]
    while more := {column for alias, column in made if alias in names} - names:
        names |= more
    idle = set(only_handed_on(logs.sql, names, ())) - {column for alias, column in made if alias != column}
    return names & {use.path[-1] for use in places} - idle


@dataclass(frozen=True)
class _Probe:
    days: Days
    start_spark: StartSpark
    label: str
    outcomes: list[str]  # the columns that the label is made of
    suspects: list[str]

    def try_expressions(self) -> bool:
        spec, reader = self.days.spec, self.days.shaping(self.start_spark)
        assert reader.expressions
        # Of the expressions, the joins need only those that give the time.
        steps = [step for step in reader.expressions.steps if step.target in _sources(spec, spec.logs.time or "")]
        reader = replace(reader, expressions=replace(reader.expressions, steps=steps, results=[]))
        sample = [rows for _, _, rows in self.days.sample(SAMPLE_ROWS, self.start_spark, reader)]
        rows = concatenated(sample or [pa.table({})])
        return self._run(rows.append_column(_ROW, pa.array(np.arange(len(rows)))), lambda samples: samples)

    def try_query(self) -> bool:
        days, day = self.days, self.days.input_files.day
        query, reader = days.query(self.start_spark, day), replace(days.shaping(self.start_spark), expressions=None)
        logged = replace(query.readers[MAIN_TABLE], most_rows=SAMPLE_ROWS)
        if len(outcomes := [name for name in self.outcomes if name in logged.schema.names]) != 1:
            return False
        tables = (pa.table(in_types(rows, logged.schema, query.logs.timezone)) for _, rows in logged.read())

        def queried(samples: list[pa.Table]) -> list[pa.Table]:
            return [concatenated(list(reader.shaped([rows], day))) for rows in query.tried(samples, days.used) if rows]

        return replace(self, outcomes=outcomes)._run(pa.concat_tables([logged.schema.empty_table(), *tables]), queried)

    def _run(self, rows: pa.Table, prepare: Callable[[list[pa.Table]], list[pa.Table]]) -> bool:
        """`prepare` makes of each sample the rows that expressions see. Return False if there is nothing to try."""
        changed, spec = list(self._with_other_outcomes(rows)) if len(rows) else [], self.days.spec
        if not changed or len(samples := prepare([rows, rows, *changed])) < 2:
            return False
        step = Step(_LABEL, f"the label {self.label}", spec.labels[self.label])
        expressions = Expressions.of(spec.logs, [step], spec.features.columns, self.days.expressions.where)
        original, again, *tried = expressions.on_rows(samples[0]).evaluated(samples, self.start_spark)
        # A column that differs between two runs on the same rows, as with rand(), tells nothing.
        steady = [name for name in original.column_names if _values(original, name) == _values(again, name)]
        leaks = Counter(name for rows in tried for name in self._changed_with_the_label(original, rows, steady))
        if leaking := [name for name in self.suspects if leaks[name] >= WITNESSES]:
            raise InputError(
                f"The feature {leaking[0]!r} gives the label {self.label!r} away: when a row's "
                f"{' and '.join(self.outcomes)} changes, so does its {leaking[0]}. A model would look good, and then "
                "fail in serving. Use features.counters in its place, which the served model looks up itself. "
                "A window that ends at `1 PRECEDING` is sound too, but callers must then send its value. If the value "
                "is known before the row is shown, list it in gate.trusted."
            )
        return True

    def _with_other_outcomes(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield copies of the rows, in each of which one row has the outcome of another."""
        first = rows[self.outcomes[0]].combine_chunks()
        first = first.dictionary_decode() if pa.types.is_dictionary(first.type) else first
        if pa.types.is_nested(first.type):
            return
        ranks, rng = pc.rank(first, tiebreaker="dense").to_numpy(), np.random.default_rng(0)
        for rank in np.linspace(1, ranks.max(), OUTCOMES).round() if ranks.max() > 1 else ():
            for row in rng.choice(np.flatnonzero(ranks != rank), PROBES // OUTCOMES):
                taken = np.where(np.arange(len(rows)) == row, (ranks == rank).argmax(), np.arange(len(rows)))
                yield pa.table({n: rows[n].take(taken) if n in self.outcomes else rows[n] for n in rows.column_names})

    def _changed_with_the_label(self, original: pa.Table, tried: pa.Table, steady: list[str]) -> Iterator[str]:
        """Find the row whose label has changed, by the columns that have not, and yield its features that have."""
        same = [name for name in steady if name != _LABEL and _values(original, name) == _values(tried, name)]
        before, after = _by_key(original, same), _by_key(tried, same)
        for old, new in ((before[key], after[key]) for key in before.keys() & after.keys()):
            if old[_LABEL] != new[_LABEL]:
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
