"""Explains a model on a sample of its holdout: what each feature is worth, and where the model is worst.

A feature is worth the AUC that is lost when its values are shuffled among the rows (Breiman, 2001). The work is
bounded, so of many features, only those that an estimate finds most useful are shuffled.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.evaluation.results import Explanation, WeakSlice, Worth
from freshrank.evaluation.scoreboard import AucInMemory
from freshrank.evaluation.scored import Array, Scored
from freshrank.features.keys import cross_keys, value_keys
from freshrank.features.kinds import Categorical, Cross, Numeric
from freshrank.labels import UNKNOWN_LABEL
from freshrank.records.manifest import Slice, joined, sample_of, some_shards
from freshrank.records.shards import read_sample
from freshrank.state.runs import Run
from freshrank_models.inputs.batch import Batch
from freshrank_models.inputs.records import Block
from freshrank_models.ranker import Ranker
from freshrank_models.scorer import Scorer, on_every_core
from freshrank_models.training.starts import meanings_of_scaled

# The sample is scored once for each feature that is shuffled. In all, so many rows or values are scored at most.
MOST_FEATURES, MOST_ROWS, SCORED_ROWS, SCORED_VALUES = 50, 100_000, 600_000, 150_000_000
# A rare label gets more rows than that, since the gate looks for leaks among its importances.
LEAST_OF_THE_RARER_CLASS = 100
NAMING_SHARDS, VALUES_A_FEATURE = 5, 8
Slices = Iterator[tuple[tuple[str, str], Array]]
ERRORS = 2
WORST_SLICES, LEAST_OF_EACH_CLASS, LARGEST_SHARE = 5, 25, 0.9
# Only the first rows of so many times the wanted rows are read, so that a sample comes from several shards.
SPREAD = 16
ROWS_AT_ONCE = 4096


def explain(run: Run, scorer: Scorer, label: int = 0) -> Explanation:
    schema, holdout = scorer.ranker.schema, run.plan.holdout
    # A training-only feature is held at its constant, and a wide cross counts for the columns that it is made of.
    left_out = {*schema.features.training_only, *schema.wide_only}
    features = {f.name: f for f in (*schema.singles, *schema.lists, *schema.dense) if f.name not in left_out}
    shard = holdout[0].shards[0]
    scored_rows = min(SCORED_ROWS, SCORED_VALUES / (schema.numbers + shard.lookups / shard.rows))
    positives, known = sum(part.positives(label) for part in holdout), sum(part.known(label) for part in holdout)
    enough = LEAST_OF_THE_RARER_CLASS * run.plan.holdout_rows / max(min(positives, known - positives), 1)
    wanted = max(scored_rows / min(len(features), MOST_FEATURES), enough)
    rows = _sample(scorer, holdout, min(math.ceil(wanted), MOST_ROWS))
    names = list(features)
    if len(names) > MOST_FEATURES:
        estimates = _estimated_losses(scorer.ranker, next(_in_batches(rows)), label)
        names = sorted(names, key=lambda name: -estimates[name])[:MOST_FEATURES]
    order = np.random.default_rng(0).permutation(len(rows.weights))

    def scores_without(name: str) -> NDArray[np.float32]:
        batches = _in_batches(_shuffled(rows, scorer.ranker, name, order))
        return np.concatenate([scorer.scores(batch.inputs)[:, label] for batch in batches])

    samples = [read_sample(run.workspace.records, part) for part in some_shards(holdout, NAMING_SHARDS)]
    raw = pa.concat_tables(samples, promote_options="permissive")
    explanation = _explanation(
        Scored.joined(map(scorer.scored, _in_batches(rows))).of_labels([label]),
        zip((features[name].shown_name for name in names), on_every_core(scores_without, names), strict=True),
        chain(_by_value(scorer.ranker, rows, raw, names), _by_range(scorer.ranker, rows, names)),
    )
    return explanation.model_copy(update={"not_shuffled": len(features) - len(names)})


def _estimated_losses(ranker: Ranker, batch: Batch, label: int) -> dict[str, float]:
    """Estimate to second order the log loss that each feature saves. One pass does for all.

    A value's part in the logit is taken to be its gradient, times its distance from the feature's mean.
    """
    schema, inputs = ranker.schema, batch.inputs
    ids = inputs.singles, inputs.list_items, inputs.sequences
    lengths, lists = np.asarray(inputs.list_lengths), np.arange(schema.single_fields, schema.fields)
    places = np.repeat(schema.fields + np.arange(len(schema.sequences)), [each.length for each in schema.sequences])
    owners = np.concatenate([
        np.tile(np.arange(schema.single_fields), len(lengths)),
        np.tile(lists, len(lengths)).repeat(lengths.ravel()),
        np.tile(places, len(lengths)),
    ]).astype(np.int32)  # fmt: skip
    ids_a_sample = schema.single_fields, lengths.sum(1), schema.sequence_items
    samples = np.concatenate([np.arange(len(lengths)).repeat(count) for count in ids_a_sample])
    with tf.device("CPU"):
        # Each id gets a copy of its row, and so a gradient of its own.
        copies = tf.split(tf.range(len(owners)), [tf.size(part) for part in ids])
        singles, items, sequences = (tf.reshape(copy, tf.shape(part)) for copy, part in zip(copies, ids, strict=True))
        apart = inputs._replace(singles=singles, list_items=items, sequences=sequences)
        used = tf.gather(inputs.rows, tf.concat([tf.reshape(part, [-1]) for part in ids], 0))
        sources = [ranker.scaled(inputs.numbers), *ranker.table.look_up(used)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            logits = ranker.logits_of_scaled(apart, *sources)[:, label]
        slopes = tape.gradient(logits, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    numbers, values = np.asarray(sources[0]), np.hstack(sources[1:])
    names, losses = [*schema.field_of, *(each.name for each in schema.sequences)], defaultdict[str, float](float)
    truth, scores = np.asarray(batch.labels)[:, label], np.asarray(tf.sigmoid(logits))
    weights = np.asarray(batch.weights) * (truth != UNKNOWN_LABEL)

    def added(parts: Array, at: Array | tuple[slice, None]) -> Array:
        return np.asarray(weights[at] * parts * ((truth - scores)[at] + (scores * (1 - scores) / 2)[at] * parts))

    sums = np.column_stack([np.bincount(owners, column, len(names)) for column in values.T])
    means = sums / np.maximum(np.bincount(owners, minlength=len(names)), 1)[:, None]
    of_ids = np.bincount(owners, added((np.hstack(slopes[1:]) * (values - means[owners])).sum(1), samples), len(names))
    of_numbers = added(np.asarray(slopes[0]) * (numbers - numbers.mean(0)), np.s_[:, None]).sum(0)
    columns = {cross.name: cross.columns for cross in schema.singles if isinstance(cross, Cross)}
    for name, loss in zip(
        [*names, *(name for name, _ in meanings_of_scaled(schema))], [*of_ids, *of_numbers], strict=True
    ):
        for credited in (name, *columns.get(name, ())):
            losses[credited] += loss
    return losses


def _by_value(ranker: Ranker, rows: Block, raw: pa.Table, names: Sequence[str]) -> Slices:
    """Records hold only keys, so the values are named from the raw rows that each shard keeps."""
    schema = ranker.schema
    for feature in (each for each in schema.singles if isinstance(each, Categorical) and each.name in names):
        field, texts = schema.field_of[feature.name], raw[schema.inputs[feature.name]].fill_null("").unique()
        table_rows = ranker.key_map.find(value_keys(feature.name, texts), np.array(field))
        shown = {row: text or "(missing)" for row, text in zip(table_rows.tolist(), texts.to_pylist(), strict=True)}
        shown[field] = "(new or rare)"
        used, counts = np.unique(rows.singles[:, field], return_counts=True)
        for row in used[np.argsort(-counts, kind="stable")[:VALUES_A_FEATURE]].tolist():
            if row in shown:
                yield (feature.name, shown[row]), rows.singles[:, field] == row


def _by_range(ranker: Ranker, rows: Block, names: Sequence[str]) -> Slices:
    for feature in (each for each in ranker.schema.dense if isinstance(each, Numeric) and each.name in names):
        values = rows.numbers[:, ranker.schema.number_starts[feature.name]]
        yield (feature.name, "(missing)"), np.isnan(values)
        if np.isfinite(values).any():
            low, high = np.quantile(values[np.isfinite(values)], [1 / 3, 2 / 3])
            yield (feature.name, f"up to {low:.4g}"), values <= low
            yield (feature.name, f"{low:.4g} to {high:.4g}"), (low < values) & (values <= high)
            yield (feature.name, f"over {high:.4g}"), high < values


def _explanation(scored: Scored, shuffled: Iterable[tuple[str, Array]], slices: Slices) -> Explanation:
    """Given one label's scores with each feature shuffled, and the rows of each feature's value."""
    sample_auc, worths = AucInMemory(scored), []
    auc, influences = sample_auc.measure(scored.scores[:, 0])
    for name, scores in shuffled:
        auc_without, influences_without = sample_auc.measure(scores)
        drop, margin = auc - auc_without, ERRORS * sample_auc.error(influences - influences_without)
        if math.isfinite(drop):
            worths.append(Worth(name=name, auc_drop=drop, low=drop - margin, high=drop + margin))
    # By the top of each AUC's interval, so that a small slice does not lead by chance.
    weak = sorted(_measured(scored, slices), key=lambda part: part.auc + part.margin)
    return Explanation(
        rows=int(np.count_nonzero(scored.labels != UNKNOWN_LABEL)),
        auc=auc,
        features=sorted(worths, key=lambda worth: -worth.auc_drop),
        worst_slices=[part for part in weak if part.auc < auc][:WORST_SLICES],
    )


def _measured(scored: Scored, slices: Slices) -> Iterator[WeakSlice]:
    for (feature, value), rows in slices:
        part = scored.only(rows & (scored.labels[:, 0] != UNKNOWN_LABEL))
        if np.bincount(part.labels[:, 0], minlength=2).min() < LEAST_OF_EACH_CLASS or rows.mean() >= LARGEST_SHARE:
            continue
        auc, influences = (slice_auc := AucInMemory(part)).measure(part.scores[:, 0])
        if math.isfinite(margin := ERRORS * slice_auc.error(influences)):
            calibration = (part.weights @ part.as_logged[:, 0]) / (part.weights @ part.labels[:, 0])
            yield WeakSlice(
                feature=feature, value=value, rows=len(part.ids), auc=auc, margin=margin, calibration=calibration
            )


def _sample(scorer: Scorer, slices: Sequence[Slice], rows: int) -> Block:
    """Read about so many rows from all over the slices, with their ids as rows of the table."""
    shards = joined(sample_of(slices, SPREAD * rows))
    share, blocks, seen, kept = rows / sum(part.rows for part in shards), list[Block](), 0, 0
    for batch in scorer.read(shards):
        if kept <= share * seen:
            blocks.append(_as_block(batch).cut(0, rows))
            kept += len(blocks[-1].weights)
        seen += len(batch.weights)
    return Block(*map(np.concatenate, zip(*blocks, strict=True)))


def _in_batches(rows: Block) -> Iterator[Batch]:
    with tf.device("CPU"):
        tensors = Block(*map(tf.constant, rows))
        batches = [tensors.cut(at, at + ROWS_AT_ONCE).as_batch() for at in range(0, len(rows.weights), ROWS_AT_ONCE)]
    return iter(batches)


def _shuffled(rows: Block, ranker: Ranker, name: str, order: NDArray[np.int64]) -> Block:
    """Give row i the feature's value in row `order[i]`. The crosses that it is part of follow."""
    schema = ranker.schema

    def moved(values: NDArray[np.number], start: int, width: int) -> NDArray[np.number]:
        result = values.copy()
        result[:, start : start + width] = values[order, start : start + width]
        return result

    if (field := schema.field_of.get(name)) is not None and field < schema.single_fields:
        return rows._replace(singles=_crossed_anew(moved(rows.singles, field, 1), ranker, name))
    if field is not None:
        position, lists = field - schema.single_fields, len(schema.lists)
        row, which = np.divmod(np.repeat(np.arange(rows.list_lengths.size), rows.list_lengths.ravel()), lists)
        place = np.where(which == position, np.argsort(order)[row], row) * lists + which
        items = rows.list_items[np.argsort(place, kind="stable")]
        return rows._replace(list_items=items, list_lengths=moved(rows.list_lengths, position, 1))
    (width,), start = (feature.width for feature in schema.dense if feature.name == name), 0
    for sequence in schema.sequences:
        if sequence.name == name:
            rows = rows._replace(sequences=moved(rows.sequences, start, sequence.length))
        start += sequence.length
    return rows._replace(numbers=moved(rows.numbers, schema.number_starts[name], width))


def _crossed_anew(singles: Array, ranker: Ranker, column: str) -> Array:
    """A value that has no row has no known key, and its crosses are too rare to have rows either."""
    schema, key_map = ranker.schema, ranker.key_map
    for cross in (feature for feature in schema.singles if isinstance(feature, Cross) and column in feature.columns):
        places = singles[:, [schema.field_of[name] for name in cross.columns]] - key_map.fields
        field, known = schema.field_of[cross.name], (places >= 0).all(1)
        keys = cross_keys(cross.columns, [key_map.keys[part] for part in places[known].T])
        singles[:, field] = field
        singles[known, field] = key_map.find(keys, np.array(field))
    return singles


def _as_block(batch: Batch) -> Block:
    inputs = batch.inputs
    ids = inputs.list_items, inputs.list_lengths, inputs.singles, inputs.sequences
    return Block(inputs.rows, *ids, inputs.numbers, *batch[1:]).resolved()
