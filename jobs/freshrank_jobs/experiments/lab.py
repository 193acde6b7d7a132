"""Does the work of an experiment in its folder. Variants share the records that they can, and nothing else."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.errors import RefusedError
from freshrank.evaluation.comparison import Comparison, compare
from freshrank.evaluation.scored import Scored, find_bursts
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.experiments import DESCRIPTION, Experiment
from freshrank.storage.documents import digest
from freshrank.storage.files import staged_folder
from freshrank_jobs.experiments.sandbox import Tell, extract_days, sandbox, served_days

_FAILURE = "failure.txt"


@dataclass(frozen=True)
class Lab:
    settings: Settings
    folder: Path
    tell: Tell
    has_spark: bool = False  # as in `Context`

    @cached_property
    def experiment(self) -> Experiment:
        return Experiment.read(self.folder / DESCRIPTION)

    @property
    def is_extracted(self) -> bool:
        return all(self._dataset(spec).exists() for spec in self.experiment.variants.values())

    def extract(self) -> None:
        days = self.experiment.days
        for name, spec in self.experiment.variants.items():
            if not self._dataset(spec).exists():
                self.tell(f"extracting the records of {name}")
                context = sandbox(self.settings, self._renamed(spec), days[0], self.folder / "shared")
                extract_days(replace(context, has_spark=self.has_spark), days[-1]).write(self._dataset(spec))

    def scored_days(self, spec: Spec, days: Sequence[Period]) -> Iterator[tuple[Period, Iterator[Scored]]]:
        """Replay the days, and yield each one's scores for the experiment's main label."""
        from freshrank_jobs.training.served_model import as_served
        from freshrank_models.scorer import Scorer

        with tempfile.TemporaryDirectory(prefix=".replay-", dir=self.folder) as scratch:
            context = sandbox(self.settings, self._renamed(spec), days[0], Path(scratch))
            (root := context.workspace.root).mkdir(exist_ok=True)
            (root / "records").symlink_to(self.folder / "shared" / root.name / "records")
            for served in served_days(context, DatasetVersion.read(self._dataset(spec)), days, self.tell):
                records, ranker = context.workspace.records, as_served(served.live)
                bursts = find_bursts(spec, records, served.slices, served.learnt)
                label = ranker.schema.positions_of([self.experiment.spec.main_label])[0] or 0
                batches = Scorer(ranker, records, bursts=bursts).batches(served.slices)
                yield served.day, (batch.of_labels([label]) for batch in batches)

    def replay(self, name: str, spec: Spec) -> None:
        """Store a variant's scores, or why it has none."""
        if self._scores(spec).exists():
            return
        with staged_folder(self._scores(spec)) as attempt:
            try:
                for day, batches in self.scored_days(spec, self.experiment.days):
                    _write(attempt / f"{day}.parquet", batches)
                    self.tell(f"{name}: scored {day}")
            except RefusedError as refusal:
                (attempt / _FAILURE).write_text(str(refusal), encoding="utf-8")

    def compared(self, variants: Mapping[str, Spec], days: Sequence[Period]) -> Comparison:
        """Compare variants that have been replayed."""
        folders = {name: self._scores(spec) for name, spec in variants.items()}
        failures = {name: own / _FAILURE for name, own in folders.items() if (own / _FAILURE).exists()}
        problems = {name: file.read_text(encoding="utf-8") for name, file in failures.items()}
        if (first := next(iter(variants))) in problems:
            raise RefusedError(f"The others are compared with {first}, which has no scores. {problems[first]}")
        scores = {name: problems.get(name) or partial(_read, own, days) for name, own in folders.items()}
        return compare(scores, days, self.experiment.spec.gate.metric, self.folder)

    def has_scores(self, spec: Spec) -> bool:
        return not (self._scores(spec) / _FAILURE).exists()

    def _renamed(self, spec: Spec) -> Spec:
        return spec.model_copy(update={"name": self.experiment.spec.name})

    def _dataset(self, spec: Spec) -> Path:
        paths = [table.path for table in (spec.logs, *spec.logs.joins, *spec.logs.tables.values())]
        return self.folder / "datasets" / f"{digest(extraction_settings(spec), paths, spec.train.history)}.json"

    def _scores(self, spec: Spec) -> Path:
        return self.folder / "scores" / digest(spec.model_dump())


def _write(path: Path, batches: Iterator[Scored]) -> None:
    tables = (pa.table({name: getattr(each, name).ravel() for name in Scored._fields[:-2]}) for each in batches)
    with pq.ParquetWriter(path, (first := next(tables)).schema, use_dictionary=False) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _read(folder: Path, days: Sequence[Period]) -> Iterator[Scored]:
    for number, day in enumerate(days):
        for batch in pq.ParquetFile(file).iter_batches() if (file := folder / f"{day}.parquet").exists() else ():
            labels, scores, *others = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
            days_of_rows = np.full((len(batch), 1), number)
            yield Scored._make([labels[:, None], scores[:, None], *others, days_of_rows, scores[:, None]])
