"""A trained model that scores data frames, explains a score, and displays itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import isnan
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freshrank.errors import InputError, PermanentError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import CANDIDATE, Evaluation, Probe
from freshrank.history.bundle import Bundle
from freshrank.labels.metrics import METRICS
from freshrank.logs.source import list_files
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.runs import Run
from freshrank.storage.files import scratch
from freshrank_jobs.notebook.frames import as_frame, as_table, like
from freshrank_jobs.notebook.process import start_spark
from freshrank_jobs.prediction.predictor import Predictor, scored, scores
from freshrank_jobs.prediction.rows import FRAME_ROW, Rows, request_column
from freshrank_jobs.prediction.saved_model import SavedModel

BASE = "(base)"
# One explanation scores at most about this many values, so a wide model is compared with fewer rows of its holdout.
EXPLAINED_VALUES = 10_000_000
SHOWN_FEATURES = 15


class TrainedModel:
    """A ranking model, as `freshrank.fit` and `freshrank.load` return it.

    Attributes:
        metrics: For each label, the model's metrics on its holdout, such as `metrics["click"]["auc"]`.
        spec: The spec that it was trained with.
        version: Its number in the pipeline, or None if it comes from `fit`.
    """

    def __init__(
        self, spec: Spec, run: Run, export: Path, sent: Bundle | None = None, version: int | None = None
    ) -> None:
        self.spec, self.version, self._sent = spec, version, sent
        self._predictor, self._probe, self._verdict = SavedModel(export), run.get(Probe), run.get(Verdict)
        evaluation = run.get(Evaluation)
        self._explanation = evaluation.explanation if evaluation else None
        self.metrics: dict[str, dict[str, float]] = {}
        for label, by_model in evaluation.results.items() if evaluation else ():
            measured = by_model[CANDIDATE]
            self.metrics[label] = {"rows": measured.rows, "positives": measured.positives}
            self.metrics[label] |= {name: measured[name] for name in METRICS if not isnan(measured[name])}

    def score(self, rows: Any) -> Any:
        """Return a frame of the same kind and in the same order, with each label's probability in a column.

        The rows need only the features' columns; the spec's joins and derived columns supply those that they lack.
        With `logs.expand`, a request gives a row for each of its items, with the columns `item` and `position`.
        """
        with self._opened(as_table(rows)) as opened:
            tables = scored(self._predictor, opened, opened.read(partial(start_spark, opened.reader.size)))
            result = pa.concat_tables([opened.result.empty_table(), *tables])
        return like(rows, result.drop_columns(FRAME_ROW), result[FRAME_ROW].to_numpy())

    def why(self, row: Any) -> Any:
        """Return each feature's part in the scores of one row: a mapping, a series, or a frame of one row.

        The result has the columns `feature`, `value` and `includes`, and one for each label. Its first row is the base,
        which is the mean score of a sample of the holdout. The parts follow, largest first. With the base, they add up
        to the score. A column's part includes its share of the counters, sequences and crosses that are made of it.
        """
        if len(table := as_table(frame := as_frame(row))) != 1:
            raise InputError(f"`why` explains one row, and was given {len(table):,}. Pick one, as in rows[:1].")
        if self._probe is None:
            raise PermanentError("The sample of this version's holdout is past its retention. Load a newer version.")
        with self._opened(table) as opened:
            requests = opened.read(partial(start_spark, 0))
        if len(request := pa.concat_tables(inputs for inputs, _ in requests)) != 1:
            raise InputError(
                f"`why` explains one score, and this request has {len(request)} items. Put one in the column `item`."
            )
        schema = Schema.of(self.spec)
        usual = pa.table({name: request_column(self._probe.inputs[name]) for name in request.column_names})
        base, parts = shapley_parts(self._predictor, request, usual, schema.labels)
        columns = {name: column for column, name in (self._sent or Bundle(schema)).signatures.names.items()}
        features = [columns[name] for name in request.column_names]
        result = {
            "feature": [BASE, *features],
            "value": [None, *(_shown(values[0].as_py()) for values in request.columns)],
            "includes": ["", *(", ".join(_made_of(schema, name, features)) for name in features)],
        }
        headings = [f"_{heading}" if heading in schema.labels else heading for heading in result]
        described = pa.table([*result.values(), *np.vstack([base, parts]).T], [*headings, *schema.labels])
        return like(frame, described.take([0, *1 + np.argsort(-np.abs(parts[:, 0]), kind="stable")]))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model cannot be pickled. To keep one, run its spec as a pipeline, and call freshrank.load.")

    def __repr__(self) -> str:
        lines = [self._title]
        for label, metrics in self.metrics.items():
            lines.append(f"  {label}: " + ", ".join(f"{name} {figure}" for name, figure in _figures(metrics).items()))
        return "\n".join([*lines, *filter(None, [self._gate])])

    def _repr_html_(self) -> str:
        from jinja2 import Environment, PackageLoader

        features = self._explanation.features if self._explanation else []
        return (
            Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
            .get_template("model.html")
            .render(
                title=self._title,
                gate=self._gate,
                metrics={label: _figures(metrics) for label, metrics in self.metrics.items()},
                features=features[:SHOWN_FEATURES],
                more=len(features[SHOWN_FEATURES:]) + (self._explanation.not_shuffled if self._explanation else 0),
            )
        )

    @property
    def _title(self) -> str:
        version = f", version {self.version}" if self.version else ""
        return f"freshrank model {self.spec.name}{version} ({self.spec.model.kind}), measured on its holdout"

    @property
    def _gate(self) -> str:
        if self._verdict is None:
            return ""
        return "It passes the gate." if self._verdict.passed else f"The gate refuses it. {self._verdict.reason}"

    def _require_same_truth_values(self, table: pa.Table) -> None:
        """True and 1 are different ids, so the one would silently score as unknown in place of the other."""
        inputs, usual = Schema.of(self.spec).inputs, self._probe.inputs if self._probe else {}
        for column in set(self.spec.features.categorical) & set(table.column_names):
            trained, kind = set(usual.get(inputs.get(column, ""), ())) - {""}, table[column].type
            if trained and trained <= {"true", "false"} and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
                if pc.any(pc.is_finite(table[column])).as_py():
                    raise InputError(f"The model has learnt {column!r} as true and false. Convert its numbers.")
            elif trained and trained <= {"0", "1"} and pa.types.is_boolean(kind):
                raise InputError(f"The model has learnt {column!r} as 1 and 0. Convert its truth values.")

    @contextmanager
    def _opened(self, table: pa.Table) -> Iterator[Rows]:
        """Store the rows as a file, so that the code that reads the logs reads them too."""
        self._require_same_truth_values(table)
        with scratch() as folder:
            pq.write_table(table.append_column(FRAME_ROW, [np.arange(len(table))]), folder / "rows.parquet")
            yield Rows.open(list_files(str(folder)), self.spec, self._sent, [FRAME_ROW], is_frame=True)


def shapley_parts(
    predictor: Predictor, row: pa.Table, usual: pa.Table, labels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each input's Shapley value. Return the base [labels] and the parts [inputs, labels].

    A path starts at a usual row, and takes over the inputs of `row` one by one, in a random order. The changes of the
    score along it add up to the difference between the two rows, and an input's part is its mean change. Each order
    is also walked in reverse, which cancels the error that any pair of inputs would cause.
    Štrumbelj and Kononenko, "An Efficient Explanation of Individual Classifications using Game Theory" (2010).
    """
    inputs, rng = row.num_columns, np.random.default_rng(0)
    starts = rng.permutation(len(usual))[: max(EXPLAINED_VALUES // (2 * inputs**2), 1)]
    turns = rng.permuted(np.tile(np.arange(inputs), (len(starts), 1)), axis=1)
    starts, turns = np.tile(starts, 2), np.vstack([turns, inputs - 1 - turns])
    both = pa.concat_tables([usual, row]).combine_chunks()
    taken = (np.where(turn[:, None] < np.arange(inputs), len(usual), starts[:, None]).ravel() for turn in turns.T)
    steps = pa.table([values.take(at) for values, at in zip(both.columns, taken, strict=True)], both.column_names)
    paths = scores(predictor, steps, labels).reshape(len(starts), inputs, len(labels))
    # Every path ends in the row's own score, which rounding in another batch could change in its last digit.
    changes = np.diff(paths, axis=1, append=np.broadcast_to(scores(predictor, row, labels), paths[:, :1].shape))
    return paths[:, 0].mean(0), np.take_along_axis(changes, turns[:, :, None], 1).mean(0)


def _made_of(schema: Schema, column: str, inputs: Sequence[str]) -> Iterator[str]:
    """Name the features that the model makes of a column."""
    made = (feature for feature in schema.all if feature.name not in (*inputs, *schema.wide_only))
    # A part of the time names no source, but is named after it.
    return (feature.shown_name for feature in made if column in (*feature.sources, feature.name.partition("\x1f")[0]))


def _shown(value: object) -> str | None:
    if isinstance(value, list):
        return ", ".join(f"{number:.4g}" for number in value)
    return (None if isnan(value) else f"{value:.7g}") if isinstance(value, float) else str(value) or None


def _figures(metrics: dict[str, float]) -> dict[str, str]:
    shown = {name: metric for name, metric in METRICS.items() if metric.heading and name in metrics}
    counts = {name: f"{metrics[name]:,}" for name in ("rows", "positives")}
    return counts | {str(metric.heading): f"{metrics[name]:.{metric.digits}f}" for name, metric in shown.items()}
