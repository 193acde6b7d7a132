"""Scores the rows of slices with a trained model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.evaluation.scored import Bursts, Scored
from freshrank.records.manifest import Records, Slice, by_shard, joined
from freshrank.records.packing import RECORD_ROWS
from freshrank.records.schema import ANONYMOUS, IDENTITY_BITS, Schema, label_column
from freshrank.records.shards import streamed, write_shard
from freshrank.settings import CACHE_BYTES
from freshrank.storage.files import scratch
from freshrank_models.distributed.devices import cores
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.batch import Batch, Inputs
from freshrank_models.inputs.pipeline import InputPipeline, are_worth_keeping, input_pipeline, naming_damage
from freshrank_models.inputs.records import Breakdowns
from freshrank_models.ranker import Ranker

BATCHES_A_MESSAGE = 32
Item = TypeVar("Item")
Result = TypeVar("Result")
Read = Callable[[InputPipeline, Records, Sequence[Slice], KeyMap], tf.data.Dataset]


class Scorer:
    def __init__(
        self, ranker: Ranker, records: Records, cache_bytes: int = CACHE_BYTES, bursts: Bursts | None = None
    ) -> None:
        self.ranker, self._records, self._cache_bytes, self._bursts = ranker, records, cache_bytes, bursts
        self._kept: dict[tuple[str, str, str], list[Batch]] = {}
        self._traced, self._tracing = dict[bool, Any](), Lock()

    def batches(self, slices: Sequence[Slice]) -> Iterator[Scored]:
        """Yield the scores batch by batch. The order of the rows is the same for every model."""
        return on_every_core(self.scored, self.read(slices))

    def read(self, slices: Sequence[Slice]) -> Iterator[Batch]:
        """Yield a batch for each record. The last small read is kept, since evaluation goes over its shards again."""
        if not are_worth_keeping(self.ranker.schema, slices):
            return self._streamed(slices)
        shards = {(part.day, part.revision, part.shards[0].records.name): part for part in by_shard(slices)}
        if shards.keys() - self._kept.keys():
            batches = iter(list(self._streamed(list(shards.values()), in_order=True)))
            self._kept = {name: list(islice(batches, -(-part.rows // RECORD_ROWS))) for name, part in shards.items()}
        return chain.from_iterable([self._kept[name] for name in shards])

    def firsts(self, slices: Sequence[Slice]) -> Iterator[Batch]:
        """Yield the first batch of each shard, in order."""
        if are_worth_keeping(self.ranker.schema, slices):
            return (next(self.read([part])) for part in by_shard(slices))
        return self._streamed(slices, in_order=True, read=InputPipeline.firsts)

    def scores(self, inputs: Inputs, as_logged: bool = False) -> NDArray[np.float32]:
        with tf.device("CPU"):  # A GPU rounds its products more than the servers are allowed to differ.
            with self._tracing:
                if as_logged not in self._traced:
                    scores = self.ranker.scores_as_logged if as_logged else self.ranker.scores
                    # Traced by hand, or TensorFlow would take one trace for each model for retracing, and warn of it.
                    function = tf.function(scores, autograph=False)
                    self._traced[as_logged] = function.get_concrete_function(_any_inputs(self.ranker.schema))
            return np.asarray(self._traced[as_logged](inputs))

    def scored(self, batch: Batch) -> Scored:
        keys = np.asarray(batch.breakdowns)
        groups, requests, of_field = keys[:, 0], keys[:, 1], keys[:, 2]
        units = np.where(np.isin(of_field, self._bursts.keys), of_field, ANONYMOUS) if self._bursts else groups
        scores = self.scores(batch.inputs)
        return Scored(
            labels=np.asarray(batch.labels).astype(np.uint8),
            scores=scores,
            weights=np.asarray(batch.weights),
            ids=np.asarray(batch.row_ids),
            units=units,
            groups=groups,
            requests=np.where(requests == ANONYMOUS, groups, requests),
            segments=keys[:, 3:],
            as_logged=self.scores(batch.inputs, True) if self.ranker.schema.features.training_only else scores,
        )

    def of_rows(self, tables: Sequence[pa.Table]) -> list[NDArray[np.float32]]:
        """Score tables of raw rows without labels, by way of the records that extraction would make of them."""
        schema, rows = self.ranker.schema, pa.concat_tables(tables, promote_options="permissive")
        for label in schema.labels:
            rows = rows.append_column(label_column(label), pa.array(np.zeros(len(rows), np.int8)))
        with scratch() as folder:
            part = Slice(day="1970-01-01", index=0, revision="0", shards=[])
            shard = write_shard(rows, schema, part.day, folder / part.day / part.revision / "rows")
            scores = np.concatenate([self.scores(batch.inputs) for batch in self._read(folder, [part.only(shard)])])
        return np.split(scores, np.cumsum([len(table) for table in tables])[:-1])

    def together(self, slices: Sequence[Slice], workers: WorkerGroup, to_all: bool = False) -> Iterator[Scored]:
        """Score this worker's share of the shards, and deal the scores out, in one order for every model.

        One worker gets all rows of a request, or else of an identity. With `to_all`, every worker gets every row.
        """
        shards = by_shard(slices)
        share = self.batches(joined(shards[workers.rank :: workers.size]))
        labels, segments = len(self.ranker.schema.labels), len(shards[0].shards[0].segments)
        nothing = Scored.of(np.empty((0, labels)), np.empty((0, labels), np.float32))
        nothing = nothing._replace(segments=np.empty((0, segments), np.int64))
        while True:
            some = Scored.joined([nothing, *islice(share, BATCHES_A_MESSAGE)])
            if not workers.each([len(some.weights)]).any():
                return
            identities = some.ids & (1 << IDENTITY_BITS) - 1
            owners = np.where(some.requests == ANONYMOUS, identities, some.requests) % workers.size
            dealt = [some if to_all or workers.size == 1 else some.only(owners == rank) for rank in range(workers.size)]
            yield Scored._make(np.concatenate(workers.exchange(columns)) for columns in zip(*dealt, strict=True))

    def _streamed(
        self, slices: Sequence[Slice], in_order: bool = False, read: Read = InputPipeline.batches
    ) -> Iterator[Batch]:
        """The shards of one slice are read in turns, unless they are wanted `in_order`."""
        for folder, stretch in streamed(self._records, slices, self._cache_bytes):
            yield from self._read(folder, by_shard(stretch) if in_order else stretch, read)

    def _read(self, folder: Records, slices: Sequence[Slice], read: Read = InputPipeline.batches) -> Iterator[Batch]:
        wanted = Breakdowns(len(slices[0].shards[0].segments), self._bursts.field if self._bursts else None)
        with naming_damage(self._records, slices):
            yield from read(input_pipeline(self.ranker.schema, breakdowns=wanted), folder, slices, self.ranker.key_map)


def on_every_core(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with a few items in work at once. `Executor.map` would take all items before it gave a result."""
    with ThreadPoolExecutor(threads := cores()) as pool:
        coming = deque[Future[Result]]()
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > threads:
                yield coming.popleft().result()
        yield from (result.result() for result in coming)


def score(ranker: Ranker, records: Records, slices: Sequence[Slice]) -> Scored:
    """Score all rows of the slices, and return them in one piece."""
    return Scored.joined(Scorer(ranker, records).batches(slices))


def _any_inputs(schema: Schema) -> Inputs:
    return Inputs(
        rows=tf.TensorSpec([None], tf.int32),
        singles=tf.TensorSpec([None, schema.single_fields], tf.int32),
        list_items=tf.TensorSpec([None], tf.int32),
        list_lengths=tf.TensorSpec([None, len(schema.lists)], tf.int32),
        numbers=tf.TensorSpec([None, schema.numbers], tf.float32),
        sequences=tf.TensorSpec([None, schema.sequence_items], tf.int32),
    )
