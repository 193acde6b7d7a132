"""freshrank as a contender: the train stage's own functions, on a table with a row for every value."""

import math
from pathlib import Path

from benchmarks.race import Figures
from benchmarks.workload import BATCH_SIZE, SCHEMA, SPEC, vocabulary
from freshrank.evaluation.scoreboard import auc
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Slice
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.sharding import by_owner
from freshrank_models.embedding.table import KeyMap
from freshrank_models.scorer import score
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits
from freshrank_models.training.starts import cold
from freshrank_models.training.trainer import Progress, learn


class Ours:
    def __init__(
        self,
        folder: Path,
        records: Path,
        train: list[Slice],
        holdout: list[Slice],
        workers: WorkerGroup = WorkerGroup(),
        spec: Spec = SPEC,
    ) -> None:
        self._records, self._train, self._holdout = records, train, holdout
        keys = vocabulary()[0]
        key_map = KeyMap(SCHEMA.fields, keys[by_owner(keys, workers.size)[workers.rank]])
        self.trainer, self.table = cold(folder, key_map, train, spec, workers)
        KeyCounts.none().write(folder / checkpoint.COUNTS)
        self.limits = Limits(Settings.model_fields["table_memory"].default)

    def learn(self, batch_size: int = BATCH_SIZE) -> Figures:
        """Train from the gzip files. The speed is that from the first report of progress to the last."""
        reports = list[Progress]()
        done = learn(
            self.trainer,
            self.table,
            self._records,
            self._train,
            batch_size=batch_size,
            limits=self.limits,
            report=reports.append,
        )
        first, last = reports[0] if len(reports) > 1 else Progress(), reports[-1]
        speed = (last.rows - first.rows) / (last.seconds - first.seconds)
        return {"speed": speed, "waiting": done.waited / done.seconds, "learnt": done.rows}

    def auc(self) -> float:
        """Score the holdout with the whole model. Of several workers, only the first does, and the others give NaN."""
        workers = self.trainer.workers
        folder = self.table.folder if workers.size == 1 else self.table.folder / "whole"
        checkpoint.collect_table(self.table, folder, workers)
        if workers.rank:
            return math.nan
        checkpoint.save(self.trainer, folder)
        scored = score(checkpoint.load(folder), self._records, self._holdout)
        return auc(scored.labels[:, 0], scored.scores[:, 0])
