"""Scores the rows of slices with a trained model."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from freshrank.evaluation.metrics import Scored
from freshrank.records.cache import streamed
from freshrank.records.manifest import Records, Slice
from freshrank.settings import CACHE_BYTES
from freshrank_models.inputs.input_pipeline import input_pipeline, naming_damage
from freshrank_models.networks.ranker import Ranker

SCORING_BATCH = 4096


class Scorer:
    def __init__(self, ranker: Ranker, records: Records, cache_bytes: int = CACHE_BYTES) -> None:
        self._ranker, self._records, self._cache_bytes = ranker, records, cache_bytes
        self._scores = tf.function(ranker.scores, autograph=False)

    def batches(self, slices: Sequence[Slice]) -> Iterator[Scored]:
        """Yield the scores batch by batch. The order of the rows is the same for every model."""
        for folder, stretch in streamed(self._records, slices, self._cache_bytes):
            yield from self._scored(folder, stretch)

    def _scored(self, folder: Records, slices: Sequence[Slice]) -> Iterator[Scored]:
        pipeline = input_pipeline(self._ranker.schema, breakdowns=1 + len(slices[0].shards[0].segments))
        dataset = pipeline.batches(folder, slices, self._ranker.key_map, SCORING_BATCH)
        scores = self._scores.get_concrete_function(dataset.element_spec.inputs)
        with naming_damage(self._records, slices):
            for batch in dataset:
                keys, labels = batch.breakdowns.numpy(), batch.labels.numpy() > 0
                yield Scored(labels, scores(batch.inputs).numpy(), batch.weights.numpy(), keys[:, 0], keys[:, 1:])


def score(ranker: Ranker, records: Records, slices: Sequence[Slice]) -> Scored:
    """Score all rows of the slices, and return them in one piece."""
    return Scored(*map(np.concatenate, zip(*Scorer(ranker, records).batches(slices), strict=True)))
