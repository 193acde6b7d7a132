"""Sums up what the joins gave a day's rows, and refuses a table that has broken or that knows the rows' outcomes.

An honest attribute can at best know a key's true rate. Two keys of about the same attribute must then still differ in
their clicks as much as chance makes them. If they differ less, the attribute was computed from those very clicks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.data_checks import Profile, Spread, findings
from freshrank.errors import InputError
from freshrank.history.clock import MINUTE
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import ENCODED, mask, whole, with_columns
from freshrank.logs.values import as_numbers, as_text, conformed, plain
from freshrank.records.interface import Origins
from freshrank.records.manifest import Moments
from freshrank.records.row_hashes import mixed, row_hashes
from freshrank.records.schema import REQUEST, Schema, label_column
from freshrank.records.shards import moments_of
from freshrank.spec import Spec
from freshrank_jobs.extract.batches import Batch

# Joins add columns whose names start with these. MATCHED says whether a join's table has the row's key. NEWEST has a
# column's value in the copy of the row's own day, and CHANGED says whether the served copy gave some row another.
# HINDSIGHT is a structure of the columns to test, with a KEY_HASH where their copy is younger than the row.
MATCHED, NEWEST, CHANGED, HINDSIGHT, KEY_HASH = "__matched_", "__newest_", "__changed_", "__hindsight_", "__key"
SAMPLED_KEYS = 20_000
# How often an honest table may be taken for one that knows the outcomes.
FALSE_ALARMS = 0.01
NOTED_SHARE = 0.01
FIRST_ROWS = 2000
_VALUE = "value of "
Counts = NDArray[np.int64]
# Neighbours must be this much more alike than chance makes them, however many keys there are.
MOST_UNEVENNESS = 0.9
MOST_PAIRS, DRAWS, CAP = 2000, 200, 1
# Among keys that were shown once there is no spread to measure, and only an all but perfect prediction tells.
FEWEST_OF_A_CLASS, MOST_MISTAKES = 20, 0.05
# However few the keys are, an attribute that equals so many different counts is no accident.
FEWEST_COUNTS = 6


@dataclass
class JoinSurvey:
    """What the joins gave some rows. It merges over batches and tasks."""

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
    def of(cls, batch: Batch) -> Self:
        spec, survey = batch.spec, cls(len(batch.time))
        for name in batch.logged.column_names:
            if name.startswith(MATCHED) and len(lacking := np.flatnonzero(mask(pc.invert(_kept(batch, name))))):
                survey.unmatched[join := int(name.removeprefix(MATCHED))] = len(lacking)
                ids = (as_text(_kept(batch, key).take(lacking[:1]))[0].as_py() for key in spec.logs.joins[join].keys)
                survey.examples[join] = ", ".join(f"{text!r:.80}" for text in ids)
            elif name.startswith(NEWEST):
                survey._note(spec, name.removeprefix(NEWEST), _kept(batch, name))
            elif name.startswith(CHANGED) and _kept(batch, name).true_count:
                survey.changed.add(name.removeprefix(CHANGED))
            elif name.startswith(HINDSIGHT):
                columns = dict(zip((tested := _kept(batch, name)).type.names, tested.flatten(), strict=True))
                if (hashes := columns.pop(KEY_HASH)).null_count < len(hashes):
                    survey.keys[name] = [_outcomes_by_key(batch, hashes, columns)]
        if joined := [Schema.of(spec).inputs[name] for name in spec.features.columns if name in batch.from_joins]:
            survey.unjoined = int(row_hashes(batch.values.drop_columns(joined), batch.time).sum())
            survey.keys |= dict(_by_query_keys(batch)) if spec.logs.sql else {}
        return survey

    def _note(self, spec: Spec, column: str, values: pa.Array) -> None:
        if values.type == ENCODED:
            is_empty = pc.equal(values.dictionary, "").take(values.indices)
        else:
            is_empty = pc.equal(values, "") if values.type == pa.string() else values.is_null(nan_is_null=True)
        self.missing[column] = len(values) - is_empty.false_count
        if column in spec.features.numeric:
            numbers = as_numbers(values, spec.logs.decimal)[0].to_numpy(zero_copy_only=False)
            self.moments[column] = moments_of(numbers.astype(np.float32)[None])

    def add(self, other: "JoinSurvey") -> None:
        self.rows, self.examples = self.rows + other.rows, other.examples | self.examples
        self.unmatched, self.unjoined = self.unmatched + other.unmatched, (self.unjoined + other.unjoined) % 2**64
        self.changed |= other.changed
        self.missing.update(other.missing)
        for column, moments in other.moments.items():
            self.moments[column] = Moments.merge([moments, *filter(None, [self.moments.get(column)])])
        for tested, tables in other.keys.items():
            held = self.keys[tested] = [*self.keys.get(tested, ()), *tables]
            if sum(map(len, held)) > 2 * SAMPLED_KEYS:
                self.keys[tested] = [_merged(held)]

    @property
    def profile(self) -> Profile:
        missing = {column: rows / self.rows for column, rows in self.missing.items()}
        numbers = {column: Spread.of(moments, 0) for column, moments in self.moments.items() if moments.count[0]}
        return Profile(rows=self.rows, rejected={}, missing=missing, numbers=numbers)


def join_notes(spec: Spec, origins: Origins, survey: JoinSurvey) -> list[str]:
    """Say which columns collide, and which joins miss. A table of clicks, which gives no feature, is meant to."""
    return list(origins.collisions()) + [
        f"{survey.unmatched[join] / survey.rows:.1%} of the rows have a key that is not in {spec.logs.joins[join].path}"
        f", such as {survey.examples[join]}, so its columns are missing there. Keys must match exactly."
        for join, use in enumerate(origins.uses)
        if use.features and survey.unmatched[join] > NOTED_SHARE * survey.rows
    ]


def require_sound_tables(spec: Spec, survey: JoinSurvey, recent: Sequence[Profile]) -> None:
    """The day's rows get the copies that were served, so no other check sees those that are about to be."""
    for finding in findings(survey.profile, recent, spec.checks.ignore) if survey.changed else ():
        if finding.column in survey.changed and not finding.passed:
            raise InputError(
                f"A joined table has changed too much to be served: with its newest copy, {finding.detail}. Repair "
                f"it. If the change is real, list {finding.check} in checks.ignore for one run."
            )


def require_no_hindsight(spec: Spec, surveys: Iterable[JoinSurvey]) -> None:
    together = JoinSurvey()
    for survey in surveys:
        together.add(survey)
    tables = map(_merged, together.keys.values())
    columns = [(table, name) for table in tables for name in table.column_names if name.startswith(_VALUE)]
    tests = list(product(columns, range(len(spec.labels))))
    for (table, name), label in tests:
        column, keys = name.removeprefix(_VALUE), table.filter(pc.greater(table[f"shown{label}"], 0))
        numbers, unreadable = as_numbers(values := whole(keys[name]), spec.logs.decimal)
        numbers = pc.rank(values, tiebreaker="dense") if unreadable.any() else pc.fill_null(numbers, -math.inf)
        shown, true = (np.asarray(keys[f"{count}{label}"], np.int64) for count in ("shown", "true"))
        if len(keys) and knows_outcomes(np.asarray(numbers, np.float64), shown, true, FALSE_ALARMS / len(tests)):
            raise InputError(
                f"The joined column {column!r} knows the label {list(spec.labels)[label]!r} of rows that are older "
                "than its table: it explains their keys' outcomes better than chance allows. A model would look good, "
                "and then fail in serving. Take it out of the features and use features.counters, or join dated "
                "copies with {day}. If its value is known before a row is shown, list its feature in gate.trusted."
            )


def _kept(batch: Batch, name: str) -> pa.Array:
    return whole(batch.logged[name] if batch.is_kept.all() else batch.logged[name].filter(batch.is_kept))


def _by_query_keys(batch: Batch) -> Iterator[tuple[str, list[pa.Table]]]:
    """Try each of the query's keys that decides a feature's value in the first rows."""
    spec, features = batch.spec, {*batch.spec.features.categorical, *batch.spec.features.numeric}
    keys = set(spec.logs.query_keys).intersection(batch.logged.column_names) - {spec.logs.time}
    suspects = features.intersection(batch.from_joins).difference(spec.gate.trusted, keys)
    for key in sorted(name for name in keys if not pa.types.is_nested(batch.logged[name].type)):
        ids = as_text(_kept(batch, key))
        for column in sorted(suspects):
            pair = pa.table({"id": ids, "value": batch.values[Schema.of(spec).inputs[column]]})
            first = pair[:FIRST_ROWS].group_by(pair.column_names, use_threads=False).aggregate([])
            if len(first) == len(first["id"].unique()):
                hashes = pa.array(mixed(row_hashes(pair, np.zeros_like(batch.time))).view(np.int64))
                yield repr((key, column)), [_outcomes_by_key(batch, hashes, {column: whole(pair["value"])})]


def _outcomes_by_key(batch: Batch, hashes: pa.Array, columns: Mapping[str, pa.Array]) -> pa.Table:
    """A key counts once in a request, whose rows compete for its click. Rows of one precise time are a request."""
    rising = np.sort(hashes.drop_null())
    highest = rising[np.append(True, rising[1:] != rising[:-1])][:SAMPLED_KEYS][-1]
    at = np.flatnonzero(mask(pc.less_equal(hashes, highest)))
    requests = np.where(batch.time[at] % MINUTE, batch.time[at], -1 - at)
    if batch.requests is not None:
        requests = row_hashes(pa.table({REQUEST: batch.requests.take(at)}), np.zeros_like(at)).view(np.int64)
    sample = {KEY_HASH: hashes.take(at), REQUEST: requests}
    sample |= {_VALUE + name: c.take(at) for name, c in columns.items() if not pa.types.is_nested(c.type)}
    for number, name in enumerate(batch.spec.labels):
        labels = batch.values[label_column(name)].to_numpy()[at]
        sample |= {f"shown{number}": labels != UNKNOWN_LABEL, f"true{number}": labels == 1}
    keys = _merged([_grouped(pa.table(sample), [KEY_HASH, REQUEST], "max")])
    return pa.table({field.name: conformed(whole(keys[field.name]), plain(field.type)) for field in keys.schema})


def _merged(tables: Sequence[pa.Table]) -> pa.Table:
    """Add up each key's counts, and keep the keys with the lowest hashes, which are the same in every batch."""
    keys = _grouped(pa.concat_tables(tables, promote_options="permissive"), [KEY_HASH], "sum")
    return keys.take(np.argsort(keys[KEY_HASH].to_numpy())[:SAMPLED_KEYS])


def _grouped(rows: pa.Table, by: list[str], function: str) -> pa.Table:
    """Return each group's key, its first values and its counts."""
    values = [name for name in rows.column_names if name.startswith(_VALUE)]
    counts = [name for name in rows.column_names if name not in (*by, *values)]
    numbered = rows.select([*by, *counts]).append_column("row", pa.array(np.arange(len(rows))))
    groups = numbered.group_by(by, use_threads=False).aggregate([("row", "min"), *((n, function) for n in counts)])
    firsts = rows.select([KEY_HASH, *values]).take(groups["row_min"])
    return with_columns(firsts, {name: groups[f"{name}_{function}"] for name in counts})


def knows_outcomes(values: NDArray[np.float64], shown: Counts, positives: Counts, chance: float) -> bool:
    """Test an attribute, with a value for each key in a random order. `chance` is that of accusing an honest one."""
    if len(np.unique(positives)) >= FEWEST_COUNTS and (values == positives)[positives > 0].mean() > 1 - MOST_MISTAKES:
        return True
    bands, once = np.floor(np.log2(shown)), shown == 1
    near, any_two = (_Pairs(np.lexsort([shown, *by, bands]), shown, positives) for by in ([values], []))
    if len(near.total) and len(any_two.total):
        # Keys may be alike for other reasons, as when each request has exactly one click.
        usual = min(any_two.unevenness.sum() / any_two.by_chance.mean(0).sum(), 1)
        if near.unevenness.sum() < MOST_UNEVENNESS * usual * near.by_chance.mean(0).sum():
            # Chernoff's bound on the chance of so small a sum.
            total = near.unevenness.sum() / usual
            bounds = (t * total + np.log(np.exp(-t * near.by_chance).mean(0)).sum() for t in 2.0 ** np.arange(-3, 5))
            if min(bounds) < np.log(chance):
                return True
    return _separates(values[once], positives[once]) if once.mean() > 0.5 else False


class _Pairs:
    """Neighbours in some order, between whom two or more positives and as many negatives could be shared otherwise."""

    def __init__(self, order: NDArray[np.intp], shown: Counts, positives: Counts) -> None:
        pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
        total, rows = positives[pairs].sum(1), shown[pairs].sum(1)
        pairs = pairs[(total >= 2) & (rows - total >= 2)][:MOST_PAIRS]
        self._sizes, self.total = shown[pairs].T, positives[pairs].sum(1)
        self.unevenness = self._unevenness(positives[pairs[:, 0]])

    @cached_property
    def by_chance(self) -> NDArray[np.float64]:
        """Draw the unevenness that each pair would have if its two keys had the same rate."""
        first, second = self._sizes
        return self._unevenness(np.random.default_rng(0).hypergeometric(first, second, self.total, (DRAWS, len(first))))

    def _unevenness(self, first: Counts) -> NDArray[np.float64]:
        """Return how far the first key is from its share, in variances. The cap keeps a few pairs from deciding."""
        rows = self._sizes.sum(0)
        share = self._sizes[0] / rows
        variance = self.total * share * (1 - share) * (rows - self.total) / (rows - 1)
        return np.asarray(np.minimum((first - self.total * share) ** 2 / variance, CAP))


def _separates(values: NDArray[np.float64], labels: Counts) -> bool:
    if min(labels.sum(), len(labels) - labels.sum()) < FEWEST_OF_A_CLASS:
        return False
    changes = np.count_nonzero(np.diff(labels[np.argsort(values, kind="stable")]))
    return bool(changes < MOST_MISTAKES * 2 * len(labels) * labels.var() + 1)
