"""Scores the rows of slices with a trained model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.evaluation.metrics import Scored
from freshrank.records.cache import streamed
from freshrank.records.manifest import Records, Slice, by_shard, joined
from freshrank.records.schema import label_column
from freshrank.records.shards import write_shard
from freshrank.settings import CACHE_BYTES
from freshrank.storage.scratch import scratch
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.inputs.input_pipeline import input_pipeline, naming_damage
from freshrank_models.networks.ranker import Ranker

BATCHES_A_MESSAGE = 32


class Scorer:
    def __init__(self, ranker: Ranker, records: Records, cache_bytes: int = CACHE_BYTES) -> None:
        self._ranker, self._records, self._cache_bytes = ranker, records, cache_bytes
        self._scores = tf.function(ranker.scores, autograph=False)

    def batches(self, slices: Sequence[Slice]) -> Iterator[Scored]:
        """Yield the scores batch by batch. The order of the rows is the same for every model."""
        for folder, stretch in streamed(self._records, slices, self._cache_bytes):
            yield from self._scored(folder, stretch)

    def of_rows(self, tables: Sequence[pa.Table]) -> list[NDArray[np.float32]]:
        """Score tables of raw rows without labels, by way of the records that extraction would make of them."""
        schema, rows = self._ranker.schema, pa.concat_tables(tables, promote_options="permissive")
        for label in schema.labels:
            rows = rows.append_column(label_column(label), pa.array(np.zeros(len(rows), np.int8)))
        with scratch() as folder:
            part = Slice(day="1970-01-01", index=0, revision="0", shards=[])
            shard = write_shard(rows, schema, part.day, folder / part.day / part.revision / "rows", 0)
            scores = _in_one_piece(self._scored(folder, [part.only(shard)])).scores
        return np.split(scores, np.cumsum([len(table) for table in tables])[:-1])

    def together(self, slices: Sequence[Slice], workers: WorkerGroup) -> Iterator[Scored]:
        """Score this worker's share of the shards. The first worker gets all scores, in one order for every model."""
        shards = by_shard(slices)
        own = self.batches(joined(shards[workers.rank :: workers.size]))
        labels, segments = len(self._ranker.schema.labels), len(shards[0].shards[0].segments)
        nothing = Scored(
            np.empty((0, labels), np.bool_),
            np.empty((0, labels), np.float32),
            np.empty(0, np.float32),
            np.empty(0, np.int64),
            np.empty((0, segments), np.int64),
        )
        while True:
            some = _in_one_piece([nothing, *islice(own, BATCHES_A_MESSAGE)])
            if not workers.each([len(some.weights)]).any():
                return
            yield Scored(*map(workers.collect, some))

    def _scored(self, folder: Records, slices: Sequence[Slice]) -> Iterator[Scored]:
        pipeline = input_pipeline(self._ranker.schema, breakdowns=1 + len(slices[0].shards[0].segments))
        dataset = pipeline.batches(folder, slices, self._ranker.key_map)
        scores = self._scores.get_concrete_function(dataset.element_spec.inputs)
        with naming_damage(self._records, slices):
            for batch in dataset:
                keys, labels = batch.breakdowns.numpy(), batch.labels.numpy() > 0
                with tf.device("CPU"):  # A GPU rounds its products more than the servers are allowed to differ.
                    found = scores(batch.inputs).numpy()
                yield Scored(labels, found, batch.weights.numpy(), keys[:, 0], keys[:, 1:])


def score(ranker: Ranker, records: Records, slices: Sequence[Slice]) -> Scored:
    """Score all rows of the slices, and return them in one piece."""
    return _in_one_piece(Scorer(ranker, records).batches(slices))


def _in_one_piece(batches: Iterable[Scored]) -> Scored:
    return Scored(*map(np.concatenate, zip(*batches, strict=True)))
