"""Scores whole slices."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.records.manifest import Slice
from freshrank_models.input_pipeline import input_pipeline, naming_damage
from freshrank_models.ranker import Ranker

SCORING_BATCH = 4096


class Scored(NamedTuple):
    """The order of rows is the same for every model."""

    labels: NDArray[np.bool_]  # [rows, labels]
    scores: NDArray[np.float32]  # [rows, labels]
    weights: NDArray[np.float32]  # [rows]


def score(ranker: Ranker, records: Path, slices: Sequence[Slice]) -> Scored:
    dataset = input_pipeline(ranker.schema, SCORING_BATCH).batches(records, slices, ranker.key_map)
    scores = tf.function(ranker.scores, [dataset.element_spec.inputs], autograph=False)
    with naming_damage(records, slices):
        parts = [(batch.labels.numpy() > 0, scores(batch.inputs).numpy(), batch.weights.numpy()) for batch in dataset]
    return Scored(*map(np.concatenate, zip(*parts, strict=True)))
