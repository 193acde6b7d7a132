"""Sums up what the joins gave a day's rows, and refuses a table that has broken or that knows the rows' outcomes."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.data_checks.hindsight import knows_outcomes
from freshrank.data_checks.profile import Profile, Spread
from freshrank.data_checks.rules import findings
from freshrank.errors import InputError
from freshrank.history.clock import MINUTE
from freshrank.history.events import integers
from freshrank.logs.column_types import conformed, plain
from freshrank.logs.faults import mask, whole, with_columns
from freshrank.logs.ids import as_text
from freshrank.logs.input_files import extraction_settings
from freshrank.logs.numbers import as_numbers
from freshrank.periods import Period
from freshrank.records.moments import Moments
from freshrank.records.row_hashes import mixed, row_hashes
from freshrank.records.scaling import moments_of
from freshrank.records.schema import REQUEST, UNKNOWN_LABEL, Schema, label_column
from freshrank.spec import Spec
from freshrank.state.table_copies import recent_profiles
from freshrank.state.workspace import Workspace
from freshrank_jobs.extract.batches import Batch
from freshrank_jobs.extract.carried import Origins
from freshrank_jobs.extract.reading import CHANGED, HINDSIGHT, KEY_HASH, MATCHED, NEWEST

SAMPLED_KEYS = 20_000
# How often an honest table may be taken for one that knows the outcomes.
FALSE_ALARMS = 0.01
NOTED_SHARE = 0.01
FIRST_ROWS = 2000
_KEY, _VALUE = "__key", "value of "


@dataclass
class JoinSurvey:
    rows: int = 0
    unjoined: int = 0  # a digest of the rows without their joined features, if they have any
    unmatched: Counter[int] = field(default_factory=Counter)  # by join, the rows whose key it lacks
    examples: dict[int, str] = field(default_factory=dict)  # of such a key
    # What the newest copy has in the columns that rows get from the served one.
    changed: set[str] = field(default_factory=set)  # where that is not what the rows got
    missing: Counter[str] = field(default_factory=Counter)
    moments: dict[str, Moments] = field(default_factory=dict)
    # For each set of columns that was joined with hindsight: some of its keys, with their values and outcomes.
    keys: dict[str, list[pa.Table]] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch) -> "JoinSurvey":
        spec, found = batch.spec, cls(len(batch.time))

        def kept(name: str) -> pa.Array:
            values = whole(batch.logged[name]).filter(batch.is_kept)
            return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values

        for name in batch.logged.column_names:
            if name.startswith(MATCHED) and len(lacking := np.flatnonzero(mask(pc.invert(kept(name))))):
                join, first = int(name.removeprefix(MATCHED)), lacking[:1]
                found.unmatched[join] = len(lacking)
                keys = (key for key in spec.logs.joins[join].keys if key in batch.logged.column_names)
                found.examples[join] = ", ".join(f"{as_text(kept(key).take(first))[0].as_py()!r:.80}" for key in keys)
            elif name.startswith(NEWEST):
                found._note(spec, name.removeprefix(NEWEST), kept(name))
            elif name.startswith(CHANGED) and kept(name).true_count:
                found.changed.add(name.removeprefix(CHANGED))
            elif name.startswith(HINDSIGHT):
                values = dict(zip((tested := kept(name)).type.names, tested.flatten(), strict=True))
                if (hashes := values.pop(KEY_HASH)).null_count < len(hashes):
                    values = {column: conformed(own, plain(own.type)) for column, own in values.items()}
                    found.keys[name] = [_by_key(batch, hashes, values)]
        inputs = Schema.of(spec).inputs
        if joined := [inputs[name] for name in spec.features.columns if name in batch.from_joins]:
            found.unjoined = int(row_hashes(batch.values.drop_columns(joined), batch.time).sum())
            found.keys |= dict(_by_query_keys(batch)) if spec.logs.sql else {}
        return found

    def _note(self, spec: Spec, column: str, values: pa.Array) -> None:
        is_empty = pc.equal(values, "") if values.type == pa.string() else values.is_null(nan_is_null=True)
        self.missing[column] = pc.fill_null(is_empty, True).true_count
        if column in spec.features.numeric:
            numbers = as_numbers(values, spec.logs.decimal)[0].to_numpy(zero_copy_only=False)
            self.moments[column] = moments_of(numbers.astype(np.float32)[None])

    def add(self, other: "JoinSurvey") -> None:
        self.rows, self.examples = self.rows + other.rows, other.examples | self.examples
        self.unmatched, self.unjoined = self.unmatched + other.unmatched, (self.unjoined + other.unjoined) % 2**64
        self.changed |= other.changed
        self.missing.update(other.missing)
        for column, theirs in other.moments.items():
            self.moments[column] = Moments.merge([theirs, *filter(None, [self.moments.get(column)])])
        for tested, tables in other.keys.items():
            held = self.keys[tested] = [*self.keys.get(tested, ()), *tables]
            if sum(map(len, held)) > 2 * SAMPLED_KEYS:
                self.keys[tested] = [_merged(held)]

    @property
    def profile(self) -> Profile:
        return Profile(
            rows=self.rows,
            rejected={},
            missing={column: rows / self.rows for column, rows in self.missing.items()},
            numbers={column: Spread.of(own, 0) for column, own in self.moments.items() if own.count[0]},
        )


def join_notes(spec: Spec, origins: Origins, survey: JoinSurvey) -> list[str]:
    """Say which columns collide, and which joins miss. A table of clicks, which gives no feature, is meant to."""
    notes = list(origins.collisions())
    for join, use in enumerate(origins.uses()):
        if use.features and survey.unmatched[join] > NOTED_SHARE * survey.rows:
            example = f", such as {survey.examples[join]}" if survey.examples[join] else ""
            notes.append(
                f"{survey.unmatched[join] / survey.rows:.1%} of the rows have a key that is not in "
                f"{spec.logs.joins[join].path}{example}, so its columns are missing there. Keys must match exactly."
            )
    return notes


def require_sound_tables(workspace: Workspace, spec: Spec, day: Period, survey: JoinSurvey) -> None:
    """The day's rows get the copies that were served, so no data check sees those that are about to be."""
    recent = recent_profiles(workspace, extraction_settings(spec), day) if survey.changed else []
    for finding in findings(survey.profile, recent, spec.checks.ignore):
        if finding.column in survey.changed and not finding.passed:
            raise InputError(
                f"A joined table has changed too much to be served: with its newest copy, {finding.detail}. Repair "
                f"it. If the change is real, list {finding.check} in checks.ignore for one run."
            )


def require_no_hindsight(spec: Spec, surveys: Iterable[JoinSurvey]) -> None:
    together = JoinSurvey()
    for each in surveys:
        together.add(each)
    tables = [_merged(own) for own in together.keys.values()]
    columns = [(table, name) for table in tables for name in table.column_names if name.startswith(_VALUE)]
    tests = list(product(columns, range(len(spec.labels))))
    for (table, name), label in tests:
        column, keys = name.removeprefix(_VALUE), table.filter(pc.greater(table[f"shown{label}"], 0))
        numbers, unreadable = as_numbers(values := whole(keys[name]), spec.logs.decimal)
        numbers = pc.rank(values, tiebreaker="dense") if unreadable.any() else pc.fill_null(numbers, -math.inf)
        shown, true = integers(keys, f"shown{label}"), integers(keys, f"true{label}")
        if len(keys) and knows_outcomes(np.asarray(numbers, np.float64), shown, true, FALSE_ALARMS / len(tests)):
            raise InputError(
                f"The joined column {column!r} knows the label {list(spec.labels)[label]!r} of rows that are older "
                "than its table: it explains their keys' outcomes better than chance allows. A model would look good, "
                "and then fail in serving. Take it out of the features and use features.counters, or join dated "
                "copies with {day}. If its value is known before a row is shown, list its feature in gate.trusted."
            )


def _by_query_keys(batch: Batch) -> Iterator[tuple[str, list[pa.Table]]]:
    """Try each of the query's keys that decides a feature's value in the first rows."""
    spec, inputs, none = batch.spec, Schema.of(batch.spec).inputs, np.zeros_like(batch.time)
    keys = {name for name in spec.logs.query_keys if name in batch.logged.column_names} - {spec.logs.time}
    suspects = {*spec.features.categorical, *spec.features.numeric}.intersection(batch.from_joins) - {
        *spec.gate.trusted
    }
    for by in sorted(name for name in keys if not pa.types.is_nested(batch.logged[name].type)):
        ids = as_text(whole(batch.logged[by]).filter(batch.is_kept))
        for column in sorted(suspects - keys):
            pair = pa.table({_KEY: ids, "value": batch.values[inputs[column]]})
            first = pair[:FIRST_ROWS].group_by(pair.column_names, use_threads=False).aggregate([])
            if len(first) == len(first[_KEY].unique()):
                hashes = pa.array(mixed(row_hashes(pair, none)).view(np.int64))
                yield json.dumps([by, column]), [_by_key(batch, hashes, {column: whole(pair["value"])})]


def _by_key(batch: Batch, keys: pa.Array, values: Mapping[str, pa.Array]) -> pa.Table:
    """A key counts once in a request, whose rows compete for its click. Rows of one precise time are a request."""
    alone = np.where(batch.time % MINUTE, batch.time, -1 - np.arange(len(keys)))
    requests = alone if batch.requests is None else row_hashes(pa.table({REQUEST: batch.requests}), 0 * alone)
    rows = {_KEY: keys} | {_VALUE + name: own for name, own in values.items() if not pa.types.is_nested(own.type)}
    for at, name in enumerate(batch.spec.labels):
        labels = batch.values[label_column(name)].to_numpy()
        rows |= {f"shown{at}": labels != UNKNOWN_LABEL, f"true{at}": labels == 1}
    table = pa.table(rows | {REQUEST: requests}).filter(keys.is_valid())
    return _merged([_grouped(table, [_KEY, REQUEST], "max")])


def _merged(tables: Sequence[pa.Table]) -> pa.Table:
    """Add up each key's counts, and keep the keys with the lowest hashes, which are the same in every batch."""
    keys = _grouped(pa.concat_tables(tables, promote_options="permissive"), [_KEY], "sum")
    return keys.take(np.argsort(integers(keys, _KEY))[:SAMPLED_KEYS])


def _grouped(rows: pa.Table, by: list[str], function: str) -> pa.Table:
    """Return each group's key, its first values and its counts."""
    values = [name for name in rows.column_names if name.startswith(_VALUE)]
    counts = [name for name in rows.column_names if name not in (*by, *values)]
    numbered = rows.select([*by, *counts]).append_column("row", pa.array(np.arange(len(rows))))
    groups = numbered.group_by(by, use_threads=False).aggregate([("row", "min"), *((n, function) for n in counts)])
    firsts = rows.select([_KEY, *values]).take(groups["row_min"])
    return with_columns(firsts, {name: groups[f"{name}_{function}"] for name in counts})
