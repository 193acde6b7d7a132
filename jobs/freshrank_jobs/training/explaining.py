"""Explains a run's model on a sample of its holdout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.evaluation.explaining import explained
from freshrank.evaluation.explanation import Explanation
from freshrank.evaluation.scored import Scored
from freshrank.features.categorical import Categorical
from freshrank.features.keys import value_keys
from freshrank.features.numeric import Numeric
from freshrank.records.manifest import some_shards
from freshrank.records.shards import read_sample
from freshrank.state.runs import Run
from freshrank_models.inputs.block import Block
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.permutation import in_batches, sample, shuffled
from freshrank_models.training.scoring import Scorer

# The sample is scored once for each feature, so it shrinks as they grow in number.
MOST_ROWS, LEAST_ROWS, SCORED_ROWS = 100_000, 4000, 1_000_000
NAMING_SHARDS, VALUES_A_FEATURE = 5, 8
Slices = Iterator[tuple[tuple[str, str], NDArray[Any]]]


def explain(run: Run, scorer: Scorer, label: int = 0) -> Explanation:
    schema, holdout = scorer.ranker.schema, run.plan.holdout
    # A training-only feature is held at its constant, and a wide cross counts for the columns that it is made of.
    left_out = {*schema.features.training_only, *schema.wide_only}
    features = [f for f in (*schema.singles, *schema.lists, *schema.dense) if f.name not in left_out]
    rows = sample(scorer, holdout, int(np.clip(SCORED_ROWS / len(features), LEAST_ROWS, MOST_ROWS)))
    order = np.random.default_rng(0).permutation(len(rows.weights))

    def scores_without(name: str) -> NDArray[np.float32]:
        return np.concatenate(
            [scorer.scores(each.inputs)[:, [label]] for each in in_batches(shuffled(rows, scorer.ranker, name, order))]
        )

    samples = [read_sample(run.workspace.records, part) for part in some_shards(holdout, NAMING_SHARDS)]
    raw = pa.concat_tables(samples, promote_options="permissive")
    return explained(
        Scored.joined(map(scorer.scored, in_batches(rows))).of_labels([label]),
        ((each.shown_name, scores_without(each.name)) for each in features),
        dict([*_by_value(scorer.ranker, rows, raw), *_by_range(scorer.ranker, rows)]),
    )


def _by_value(ranker: Ranker, rows: Block, raw: pa.Table) -> Slices:
    """Records hold only keys, so the values are named from the raw rows that each shard keeps."""
    schema = ranker.schema
    for feature in (each for each in schema.singles if isinstance(each, Categorical)):
        field, texts = schema.field_of[feature.name], raw[schema.inputs[feature.name]].fill_null("").unique()
        table_rows = ranker.key_map.find(value_keys(feature.name, texts), np.array(field))
        names = {row: text or "(missing)" for row, text in zip(table_rows.tolist(), texts.to_pylist(), strict=True)}
        names[field] = "(new or rare)"
        found, counts = np.unique(rows.singles[:, field], return_counts=True)
        for row in found[np.argsort(-counts, kind="stable")[:VALUES_A_FEATURE]].tolist():
            if row in names:
                yield (feature.name, names[row]), rows.singles[:, field] == row


def _by_range(ranker: Ranker, rows: Block) -> Slices:
    for feature in (each for each in ranker.schema.dense if isinstance(each, Numeric)):
        values = rows.numbers[:, ranker.schema.number_starts[feature.name]]
        yield (feature.name, "(missing)"), np.isnan(values)
        if np.isfinite(values).any():
            low, high = np.quantile(values[np.isfinite(values)], [1 / 3, 2 / 3])
            yield (feature.name, f"up to {low:.4g}"), values <= low
            yield (feature.name, f"{low:.4g} to {high:.4g}"), (low < values) & (values <= high)
            yield (feature.name, f"over {high:.4g}"), high < values
