"""Previews the first rows of a day as a model would get them, and summarises each feature."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.logs.rejections import Rejection
from freshrank.periods import Period
from freshrank.records.schema import Schema, label_column
from freshrank.spec import Spec
from freshrank_jobs.extract import reading, rejects
from freshrank_jobs.extract.columns import AS_LOGGED, REJECTED, SIGNS
from freshrank_jobs.extract.days import read_days
from freshrank_jobs.extract.frames import PATH, translate_errors
from freshrank_jobs.extract.shaping import FILTERED
from freshrank_jobs.extract.survey import DAY, DaySurvey
from freshrank_jobs.onboarding.sampling import SAMPLE_ROWS, SAMPLE_VALUES


@dataclass(frozen=True)
class Preview:
    spec: Spec
    kept: pa.Table
    tally: DaySurvey
    is_whole: bool
    examples: list[rejects.Reject]

    @classmethod
    def of(cls, spark: SparkSession, spec: Spec, day: Period) -> "Preview":
        """Read the first rows of the day. Raise the error that a run would raise if it refused these rows."""
        reading.configure(spark, spec.logs)
        most = min(SAMPLE_ROWS, SAMPLE_VALUES // len(spec.features.columns))
        with translate_errors("Cannot read the logs", "Repair or replace that file."):
            rows = read_days(spark, spec, InputFiles.find(spec, day), [day], whole=True)[0]
            wrong = sql.when(sql.col(REJECTED) != FILTERED, sql.col(AS_LOGGED))
            table = rows.withColumn(AS_LOGGED, wrong).limit(most).toArrow()
        reasons = Counter(table[REJECTED].to_pylist())
        kept = table.filter(pc.is_null(table[REJECTED]))
        signs = int(np.bitwise_or.reduce(kept[SIGNS].to_numpy()))
        tally = DaySurvey(kept=reasons.pop(None, 0), filtered=reasons.pop(FILTERED, 0), signs=signs)
        tally.rejected.update({Rejection.from_code(code): count for code, count in reasons.items()})
        wrong_rows = table.filter(pc.is_valid(table[AS_LOGGED])).select([DAY, REJECTED, PATH, AS_LOGGED])
        examples = [rejects.Reject.of(*row.values()) for row in wrong_rows.to_pylist()]
        rejects.require_fit(tally, tally.rows, rejects.MAX_REJECTED_SHARE, "rows that were tried", examples)
        rejects.require_plain_labels(spec, tally, "rows")
        if not tally.kept:
            raise InputError(f"None of the first {len(table):,} rows of {day} is kept. Check logs.where, or the day.")
        return cls(spec, kept, tally, len(table) < most, examples)

    def days(self) -> list[Period]:
        return sorted(self.kept[DAY].unique().to_pylist())

    def first_rows(self, count: int) -> Iterator[dict[str, object]]:
        names = Schema.of(self.spec).inputs | {name: label_column(name) for name in self.spec.labels}
        for row in self.kept.slice(0, count).to_pylist():
            yield {name: _rounded(row[own]) for name, own in names.items()}

    def request(self) -> dict[str, object]:
        """Return the body of a REST request for the first row."""
        schema, row = Schema.of(self.spec), self.kept.slice(0, 1).to_pylist()[0]
        sent = {own: _rounded(schema.as_sent(name, [row[own]])[0]) for name, own in schema.served_inputs.items()}
        return {"instances": [sent]}

    def label_rates(self) -> dict[str, float]:
        return {name: pc.mean(self.kept[label_column(name)]).as_py() for name in self.spec.labels}

    def features(self) -> Iterator[tuple[str, str, float, str]]:
        """Yield each feature's name, its kind, the share of rows that lack it, and a sketch of its values."""
        schema = Schema.of(self.spec)
        for name, feature in schema.logged.items():
            present, sketch = feature.summarise(self.kept[schema.inputs[name]].drop_null())
            yield name, feature.TITLE, 1 - present / len(self.kept), sketch


def _rounded(value: object) -> object:
    """Round floats to the seven digits that a float32 has."""
    if isinstance(value, list):
        return [_rounded(entry) for entry in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value
