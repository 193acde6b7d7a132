"""Whole passes over slices: learn them, or score them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.records.manifest import Slice
from freshrank_models.block import Block
from freshrank_models.input_pipeline import batches
from freshrank_models.ranker import Ranker
from freshrank_models.sampling import hide_some_keys, thin_negatives
from freshrank_models.trainer import Progress, Trainer

SCORING_BATCH = 4096


class Scored(NamedTuple):
    """The order of rows is the same for every model."""

    labels: NDArray[np.bool_]  # [rows, labels]
    scores: NDArray[np.float32]  # [rows, labels]
    weights: NDArray[np.float32]  # [rows]


def learn(
    trainer: Trainer,
    records: Path,
    slices: Sequence[Slice],
    batch_size: int,
    keep_negatives: float = 1,
    report: Callable[[Progress], None] | None = None,
) -> Progress:
    if not slices:
        return Progress(rows=0, steps=0, loss=math.nan, seconds=math.inf)

    def sample(block: Block) -> Block:
        return hide_some_keys(thin_negatives(block, keep_negatives))

    ranker = trainer.ranker
    rows, positives = sum(part.rows for part in slices), sum(part.positives() for part in slices)
    steps = (positives + keep_negatives * (rows - positives)) / batch_size
    with _naming_damage(records, slices):
        return trainer.learn(batches(records, slices, ranker.schema, ranker.key_map, batch_size, sample), steps, report)


def score(ranker: Ranker, records: Path, slices: Sequence[Slice]) -> Scored:
    dataset = batches(records, slices, ranker.schema, ranker.key_map, SCORING_BATCH)
    scores = tf.function(ranker.scores, [dataset.element_spec.inputs], autograph=False)
    with _naming_damage(records, slices):
        parts = [(batch.labels.numpy() > 0, scores(batch.inputs).numpy(), batch.weights.numpy()) for batch in dataset]
    return Scored(*map(np.concatenate, zip(*parts, strict=True)))


@contextmanager
def _naming_damage(records: Path, slices: Sequence[Slice]) -> Iterator[None]:
    """TensorFlow reports a corrupt record without its file."""
    try:
        yield
    except tf.errors.OpError:
        for part in slices:
            part.verify(records)
        raise
