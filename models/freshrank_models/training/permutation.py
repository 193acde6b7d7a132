"""Shuffles one feature among a sample of rows, to see what the model loses without it (Breiman, 2001)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.features.crosses import Cross
from freshrank.features.keys import cross_keys
from freshrank.records.cache import sample_of
from freshrank.records.manifest import Slice, joined
from freshrank_models.inputs.batch import Batch
from freshrank_models.inputs.block import Block
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.scoring import Scorer

# Only the first rows of so many times the wanted rows are read, so that a sample comes from several shards.
SPREAD = 16
ROWS_AT_ONCE = 8192


def sample(scorer: Scorer, slices: Sequence[Slice], rows: int) -> Block:
    """Read about so many rows from all over the slices, with their ids as rows of the table."""
    shards = joined(sample_of(slices, SPREAD * rows))
    share, blocks, seen, kept = rows / sum(part.rows for part in shards), list[Block](), 0, 0
    for batch in scorer.read(shards):
        if kept <= share * seen:
            blocks.append(_as_block(batch))
            kept += len(batch.weights)
        seen += len(batch.weights)
    return Block(*map(np.concatenate, zip(*blocks, strict=True)))


def in_batches(rows: Block) -> Iterator[Batch]:
    with tf.device("CPU"):
        tensors = Block(*map(tf.constant, rows))
        batches = [tensors.cut(at, at + ROWS_AT_ONCE).as_batch() for at in range(0, len(rows.weights), ROWS_AT_ONCE)]
    return iter(batches)


def shuffled(rows: Block, ranker: Ranker, name: str, order: NDArray[np.int64]) -> Block:
    """Give row i the feature's value in row `order[i]`. The crosses that it is part of follow."""
    schema = ranker.schema

    def moved(values: NDArray[np.number], start: int, width: int) -> NDArray[np.number]:
        result = values.copy()
        result[:, start : start + width] = values[order, start : start + width]
        return result

    if (field := schema.field_of.get(name)) is not None and field < schema.single_fields:
        return rows._replace(singles=_crossed_anew(moved(rows.singles, field, 1), ranker, name))
    if field is not None:
        own, lists = field - schema.single_fields, len(schema.lists)
        row, which = np.divmod(np.repeat(np.arange(rows.list_lengths.size), rows.list_lengths.ravel()), lists)
        place = np.where(which == own, np.argsort(order)[row], row) * lists + which
        items = rows.list_items[np.argsort(place, kind="stable")]
        return rows._replace(list_items=items, list_lengths=moved(rows.list_lengths, own, 1))
    (width,), start = (each.width for each in schema.dense if each.name == name), 0
    for sequence in schema.sequences:
        if sequence.name == name:
            rows = rows._replace(sequences=moved(rows.sequences, start, sequence.length))
        start += sequence.length
    return rows._replace(numbers=moved(rows.numbers, schema.number_starts[name], width))


def _crossed_anew(singles: NDArray[Any], ranker: Ranker, column: str) -> NDArray[Any]:
    """A value that has no row has no known key, and its crosses are too rare to have rows either."""
    schema, key_map = ranker.schema, ranker.key_map
    for cross in (each for each in schema.singles if isinstance(each, Cross) and column in each.columns):
        places = singles[:, [schema.field_of[name] for name in cross.columns]] - key_map.fields
        field, known = schema.field_of[cross.name], (places >= 0).all(1)
        keys = cross_keys(cross.columns, [key_map.keys[own] for own in places[known].T])
        singles[:, field] = field
        singles[known, field] = key_map.find(keys, np.array(field))
    return singles


def _as_block(batch: Batch) -> Block:
    inputs = batch.inputs
    ids = inputs.list_items, inputs.list_lengths, inputs.singles, inputs.sequences
    return Block(inputs.rows, *ids, inputs.numbers, *batch[1:]).resolved()
