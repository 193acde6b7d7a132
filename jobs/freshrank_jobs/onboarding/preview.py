"""Previews the first rows of a day as a model would get them, and summarises each feature."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.features.kinds import Counter
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import concatenated
from freshrank.logs.input_files import InputFiles
from freshrank.periods import Period
from freshrank.records.interface import Signatures
from freshrank.records.schema import Schema, label_column
from freshrank.spec import Spec
from freshrank_jobs.extract import rejects
from freshrank_jobs.extract.batches import Batcher, with_text_ids
from freshrank_jobs.extract.days import opened
from freshrank_jobs.extract.duplicates import Marked, find_copies
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.join_checks import join_notes, require_no_hindsight
from freshrank_jobs.extract.leak_check import require_no_leak
from freshrank_jobs.extract.slices import Splits
from freshrank_jobs.extract.survey import DaySurvey
from freshrank_jobs.onboarding.sample import SAMPLE_ROWS, SAMPLE_VALUES

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Preview:
    spec: Spec
    kept: pa.Table
    tally: DaySurvey
    is_whole: bool
    days: list[Period]
    signatures: Signatures
    notes: list[str]  # as a run would give them

    @classmethod
    def of(cls, spec: Spec, day: Period, start_spark: Callable[[], "SparkSession"]) -> "Preview":
        """Read the first rows of the day. Raise the error that a run would raise if it refused these rows."""
        most = min(SAMPLE_ROWS, SAMPLE_VALUES // len(spec.features.columns))
        days, tally = opened(spec, input_files := InputFiles.find(spec, day), most), DaySurvey()
        batcher = Batcher(spec, days.where(day), splits := Splits(days.reader.parts), None, days.from_joins)
        batches = list(batcher.batches(days.sample(most, start_spark)))
        for batch in batches:
            tally.add(DaySurvey.of(batch, 1))
        batches = [batch for batch in batches if len(batch.time)]
        marked = [Marked(day, len(batch.time), batch.rows.select) for batch in batches]
        copies = find_copies(Engine(), spec, splits, {day: tally}, marked, {}) if batches else {}
        rejects.require_fit(tally, tally.rows, rejects.MAX_REJECTED_SHARE, "rows that were tried")
        rejects.require_plain_labels(spec, tally, "rows")
        if not (read := tally.rows + tally.filtered):
            raise InputError(f"There are no logs for {day} in {days.where(day)}. It has columns, but no rows.")
        if not tally.kept:
            raise InputError(f"None of the first {read:,} rows of {day} is kept. Check logs.where, or the day.")
        require_no_leak(spec, days.input_files, start_spark)
        require_no_hindsight(spec, [tally.joins])
        originals = (np.delete(np.arange(len(batch.time)), copies.get(at, [])) for at, batch in enumerate(batches))
        kept = concatenated([batch.values.take(rows) for batch, rows in zip(batches, originals, strict=True)])
        periods = sorted({batch.day for batch in batches if batch.day})
        origins = days.origins(start_spark) if days.joined else None
        signatures = Signatures(Schema.of(spec), origins.tables() if origins else [], spec.serving.sent)
        notes = [*(join_notes(spec, origins, tally.joins) if origins else ()), *rejects.empty_columns(spec, tally)]
        notes += input_files.notes
        return cls(spec, with_text_ids(kept), tally, read < most, periods, signatures, notes)

    def first_rows(self, count: int) -> Iterator[dict[str, object]]:
        names = Schema.of(self.spec).inputs | {name: label_column(name) for name in self.spec.labels}
        for row in self.kept.slice(0, count).to_pylist():
            yield {name: _rounded(row[stored]) for name, stored in names.items()}

    def request(self) -> dict[str, object]:
        """Return the body of a REST request for the first row."""
        schema, row = Schema.of(self.spec), self.kept.slice(0, 1).to_pylist()[0]
        sent = {name: _rounded(schema.as_sent(column, [row[name]])[0]) for column, name in schema.served_inputs.items()}
        for feature in (feature for feature in schema.from_history if feature.name in self.spec.serving.sent):
            sent[self.signatures.names[feature.name]] = [0] * feature.width if isinstance(feature, Counter) else ""
        return {"instances": [sent]}

    def label_rates(self) -> dict[str, float]:
        labels = {name: self.kept[label_column(name)].to_numpy() for name in self.spec.labels}
        return {name: (rows == 1).sum() / max((rows != UNKNOWN_LABEL).sum(), 1) for name, rows in labels.items()}

    def features(self) -> Iterator[tuple[str, str, float, str]]:
        """Yield each feature's name, its kind, the share of rows that lack it, and a sketch of its values."""
        schema = Schema.of(self.spec)
        for name, feature in schema.logged.items():
            present, sketch = feature.summarise(self.kept[schema.inputs[name]].combine_chunks().drop_null())
            yield name, feature.TITLE, 1 - present / len(self.kept), sketch


def _rounded(value: object) -> object:
    """Round floats to the seven digits that a float32 has."""
    if isinstance(value, list):
        return [_rounded(entry) for entry in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value
