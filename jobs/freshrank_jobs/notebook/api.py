"""Trains on a data frame with the pipeline's own stages, or loads a version that a pipeline has trained."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.errors import InputError, RefusedError
from freshrank.logs.source import Source
from freshrank.logs.times import NO_TIME, local_times, needs_spark
from freshrank.logs.values import require_columns
from freshrank.periods import Period, day_number, period_before
from freshrank.settings import load_settings
from freshrank.spec import Spec
from freshrank.spec.common import respelt
from freshrank.spec.loading import load_spec
from freshrank.spec.logs import DAY, HOUR, Logs, Table
from freshrank.storage.files import scratch
from freshrank.storage.location import is_url
from freshrank_jobs.context import Context
from freshrank_jobs.extract.batches import times_of
from freshrank_jobs.extract.expressions import TIMESTAMP, Expressions, Step
from freshrank_jobs.notebook.frames import as_table
from freshrank_jobs.notebook.model import TrainedModel
from freshrank_jobs.notebook.process import contained, start_spark
from freshrank_jobs.prediction.predictor import StoredVersion
from freshrank_jobs.prediction.rows import FRAME, derived_for
from freshrank_jobs.stages.evaluate import evaluate
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.gate import gate
from freshrank_jobs.stages.plan import plan
from freshrank_jobs.stages.train import train

log = logging.getLogger("freshrank")
SpecSource = str | os.PathLike[str] | Mapping[str, Any]


def fit(rows: Any, spec: SpecSource) -> TrainedModel:
    table, loaded, started = as_table(rows), _load_spec(spec), time.monotonic()
    if not len(table):
        raise InputError("The data frame has no rows. Pass the impressions to learn from.")
    with scratch() as home, contained():
        log.info("Reading %s rows", f"{len(table):,}")
        try:
            context = _prepared(table, loaded, home)
            run = _run_stages(context).run()
        except InputError as error:
            raise InputError(re.sub(rf"{re.escape(str(home / 'rows'))}[^\s,:]*(?<!\.)", FRAME, str(error))) from None
        trained = run.plan.spec.model_copy(update={"logs": loaded.logs})
        model = TrainedModel(trained, run, run.export.folder)
        auc = model.metrics[trained.main_label].get("auc", np.nan)
        log.info("Done in %.0f s, with an AUC of %.4f for %s.", time.monotonic() - started, auc, trained.main_label)
    return model


def load(spec: SpecSource, version: int | None = None) -> TrainedModel:
    if isinstance(spec, Mapping) and "name" not in spec:
        raise InputError("A pipeline is found by its name, and this spec has none. Add the key `name`.")
    if version is not None and not (isinstance(version, int | np.integer) and version > 0):
        raise InputError(f"A version is a number from 1, not {version!r}. Leave it out for the live one.")
    with contained():
        stored = StoredVersion.find(load_settings(), _load_spec(spec), version and int(version))
        with stored.export() as export:
            return TrainedModel(stored.spec, stored.run, export, stored.sent, stored.version.number)


def _run_stages(context: Context) -> Context:
    """Run a first day's stages up to the gate. The data checks are left out, because they would exclude days."""
    offline = replace(context, is_backtest=True)  # Otherwise these two would prepare a release.
    dataset = extract(offline)
    try:
        context = replace(context, source=plan(replace(offline, source=dataset)))
    except RefusedError:  # A first run's plan is refused for nothing else.
        raise InputError(
            "Too few rows are usable to hold some out. Pass at least 1,000 of one day, or those of several days."
        ) from None
    planned = context.run().plan
    dropped = {"filtered": planned.rows_filtered, "duplicates": planned.rows_duplicated, **planned.rows_rejected}
    for reason, count in dropped.items():
        if count:
            log.warning("Left out %s rows: %s", f"{count:,}", reason)
    log.info("Training on %s rows", f"{planned.train_rows:,}")
    train(context)
    log.info("Evaluating on the newest %s rows", f"{planned.holdout_rows:,}")
    evaluate(context)
    gate(context)
    return context


def _prepared(table: pa.Table, spec: Spec, home: Path) -> Context:
    """Store the rows as the logs of a new pipeline in `home`, and return the context of a run that reads them all."""
    logs, periods = spec.logs, _periods(table, spec)
    first, last = str(periods.min()), str(periods.max())
    if not Source(logs).has_begun(last):
        raise InputError(f"{FRAME.capitalize()} has rows of {last}, in the future. Correct their {logs.time!r}.")
    path = str(home / "rows") + f"/{DAY}" * logs.in_day_files + f"T{HOUR}" * logs.hourly
    for period in np.unique(periods) if logs.in_day_files else [None]:
        folder = home / "rows" / str(period or "")
        folder.mkdir(parents=True)
        pq.write_table(table.filter(periods == period) if period else table, folder / _file_name(logs, str(period)))
    layout = Table(path=path, format="parquet").model_dump()
    changes = {
        "logs": logs.model_copy(update=layout),
        "train": spec.train.model_copy(update={"history": f"{int(day_number(last) - day_number(first)) + 1}d"}),
        # The export carries every counter and sequence, since their snapshot goes with `home`.
        "serving": spec.serving.model_copy(update={"sent": []}),
    }
    alone = {"storage": home / "storage", "database_url": None, "bulk_storage": None, "mlflow_uri": None}
    settings = load_settings().model_copy(update={"home": home, "train_workers": 1, "train_hosts": 1, **alone})
    return Context(settings, spec.model_copy(update=changes), last, in_process=True)


def _periods(table: pa.Table, spec: Spec) -> np.ndarray:
    """Return each row's day or hour. Rows without a time get the last, in which extraction counts them as unusable."""
    logs, unit = spec.logs, f"datetime64[{'h' if spec.logs.hourly else 'D'}]"
    if not logs.time:
        return np.full(len(table), period_before(datetime.now(UTC) - logs.delay, logs.timezone, logs.hourly), unit)
    table = table.rename_columns(respelt(table.column_names, spec.mentioned_columns))
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    derive = derived_for(logs.derive, [logs.time], set(table.column_names))
    require_columns([*table.column_names, *derive], [logs.time], FRAME)
    steps = [Step(TIMESTAMP, "logs.time", logs.time)] * needs_spark(logs)
    timing = Expressions.of(logs.model_copy(update={"derive": derive, "where": None}), steps, [logs.time], FRAME)
    table = table.select([name for name in table.column_names if name in (logs.time, *timing.names)])
    times = times_of(timing.on_rows(table).evaluated([table], partial(start_spark, table.nbytes))[0], logs)
    if (times := local_times(times, logs.timezone)).max() == NO_TIME:
        raise InputError(f"The column {logs.time!r} of {FRAME} holds no times. Correct logs.time or logs.time_format.")
    return np.where(times == NO_TIME, times.max(), times).astype("datetime64[us]").astype(unit)


def _file_name(logs: Logs, period: Period) -> str:
    """Name the rows' file as the spec's own is named. The name seeds their shuffle, and so the model is the same."""
    files = [] if not logs.path or is_url(logs.path) else Source(logs).listing(*[period] * logs.in_day_files).files
    return files[0].name if len(files) == 1 else "part-00000.parquet"


def _load_spec(spec: SpecSource) -> Spec:
    """A dict goes through a file, so that it is checked and explained as one is."""
    if isinstance(spec, str | os.PathLike):
        return load_spec(Path(spec).expanduser())
    if not (isinstance(spec, Mapping) and isinstance(logs := spec.get("logs", {}), Mapping)):
        raise InputError("The spec must be the path of a YAML file, or a dict with the same keys and sections.")
    with scratch() as folder:
        content = {"name": "model", **spec, "logs": _with_absolute_paths({"path": folder / "none", **logs})}
        try:
            (file := folder / "spec.yaml").write_text(json.dumps(content, default=_plain, ensure_ascii=False), "utf-8")
            return load_spec(file)
        except InputError as error:
            raise InputError(re.sub(rf"{re.escape(str(file))}(:\d+)?", "The spec", str(error))) from None


def _with_absolute_paths(section: Any) -> Any:
    """Take relative paths from the current folder, since a dict lies in none."""
    if isinstance(section, list | tuple):
        return list(map(_with_absolute_paths, section))
    if not isinstance(section, Mapping):
        return section
    section = {key: _with_absolute_paths(value) if key != "derive" else value for key, value in section.items()}
    path = section.get("path")
    if isinstance(path, str | os.PathLike) and not re.match(r"$|[$~]|\w+://", os.fspath(path)):
        section["path"] = Path(path).absolute()
    return section


def _plain(value: object) -> object:
    """Convert a path, or a number or a list of NumPy or pandas, such as a frame's columns."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(
        f"The spec holds a {type(value).__name__}. Use dicts, lists, text and numbers, and paths for tables."
    )
