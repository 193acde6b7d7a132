"""Chooses what `wide_crosses: auto` stands for, from a sample of the rows that a run is about to extract."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from freshrank.features.cross_search import useful_pairs
from freshrank.features.keys import encode_values
from freshrank.labels import UNKNOWN_LABEL
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.logs.arrays import whole
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period
from freshrank.records.schema import Schema, label_column
from freshrank.spec import Spec
from freshrank.state.datasets import FoundCrosses
from freshrank.state.runs import lineage_before
from freshrank.state.workspace import Workspace
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.reader import Logged
from freshrank_jobs.extract.slices import Splits

log = logging.getLogger("freshrank")
SAMPLE_ROWS, LEAST_ROWS, SAMPLED_TASKS = 200_000, 2000, 4
MOST_CROSSES = 16
# A cross costs about as much as another feature. So a day of more bytes than this gets one for every so many features.
LARGE_DAY_BYTES, FEATURES_A_CROSS = 200 << 20, 20
_DAY, _TIME, _LABEL = "day", "time", "label"


def crossable(spec: Spec) -> list[str]:
    return [name for name in spec.features.categorical if name not in spec.features.training_only]


def choose_crosses(workspace: Workspace, spec: Spec, days: Days) -> bool:
    """Record the crosses if the spec has none yet, and say whether that has given it any."""
    documents, settings, chosen = workspace.documents, extraction_settings(spec), list[list[str]]()
    if spec.features.wide_crosses != "auto" or len(crossable(spec)) < 2 or documents.has(FoundCrosses, settings):
        return False
    # A spec that has records without crosses keeps them.
    if all(dataset.settings != settings for _, dataset in islice(documents.descending(DatasetVersion), 3)):
        if (useful := _useful(days)) is None:
            return False
        # An edit keeps the live model's crosses where it can, so that the gate compares the edit and nothing else.
        live = lineage_before(workspace, days.input_files.day).baseline
        former = live.plan.spec.features.wide_crosses if live else "auto"
        kept = [] if former == "auto" else [cross for cross in former if {*cross} <= {*crossable(spec)}]
        kept = [cross for cross in kept if cross not in spec.features.crosses]
        chosen = [*kept, *(pair for pair in useful if set(pair) not in map(set, kept))][: max(len(kept), len(useful))]
    with workspace.transaction():
        if not documents.has(FoundCrosses, settings):
            documents.put(settings, FoundCrosses(crosses=chosen))
    return bool(documents.require(FoundCrosses, settings).crosses)


def _useful(days: Days) -> list[list[str]] | None:
    """Return None if the logs have no usable row."""
    spec, day, engine, input_files = days.spec, days.input_files.day, days.inventory.engine, days.input_files
    tasks = np.unique(np.linspace(0, max(len(days.reader.shares()) - 1, 0), SAMPLED_TASKS).astype(int)).tolist()
    sample = partial(_sample, Batcher(spec, days.where(day), Splits([]), days.only), day, SAMPLE_ROWS // len(tasks))
    # Without SQL, the driver reads them while Spark starts, one at a time to spare its memory.
    if days.needs_spark or days.joined:  # A joined table may not fit in this process.
        results = days.map(sample, tasks)
    else:
        reader = days.shaping(engine.spark)
        most_rows = SAMPLE_ROWS // SAMPLED_TASKS
        parts = [replace(part, file=replace(part.file, most_rows=most_rows)) for part in reader.parts]
        results = [replace(reader, parts=parts).map(Engine(), sample, [task])[0] for task in tasks]
    if not (samples := [rows for result in results for rows in result]):
        return None
    rows = pa.concat_tables(samples).sort_by([(_DAY, "ascending"), (_TIME, "ascending")])
    # The newest rows will judge the model.
    rows = rows.slice(0, int(len(rows) * (1 - spec.holdout.fraction)))[-SAMPLE_ROWS:]
    if len(rows := rows.filter(rows[_LABEL].to_numpy() != UNKNOWN_LABEL)) < LEAST_ROWS:
        return []
    is_large = spec.logs.by_day and input_files.logs[day].size > LARGE_DAY_BYTES
    most = len(spec.features.columns) // FEATURES_A_CROSS if is_large else MOST_CROSSES
    keys = {name: rows[str(at)].to_numpy() for at, name in enumerate(crossable(spec))}
    declared = [set(cross) for cross in spec.features.crosses]
    if pairs := [pair for pair in useful_pairs(keys, rows[_LABEL].to_numpy() > 0, most) if set(pair) not in declared]:
        log.info("These pairs are crossed: %s.", ", ".join(map(" x ".join, pairs)))
    return pairs


def _sample(batcher: Batcher, last_day: Period, count: int, task: int, tables: Iterable[Logged]) -> list[pa.Table]:
    """Return the keys of a task's first rows."""
    spec, samples = batcher.spec, list[pa.Table]()
    # A query may have thousands of tasks, and all of them are run.
    count = count if not spec.logs.sql else SAMPLE_ROWS // max(SAMPLED_TASKS, task**2 // SAMPLED_TASKS)
    for batch in batcher.batches(tables) if count else ():
        if batch.day and batch.day <= last_day and len(batch.time):
            rows, inputs = batch.values.slice(0, count), Schema.of(spec).inputs
            encoded = (encode_values(name, whole(rows[inputs[name]])) for name in crossable(spec))
            keys = {str(at): keys[indices] for at, (keys, indices) in enumerate(encoded)}
            labels = rows[label_column(spec.main_label)].to_numpy().copy()
            others = {_DAY: pa.repeat(batch.day, len(rows)), _TIME: batch.time[:count], _LABEL: labels}
            samples.append(pa.table(keys | others))
            if not (count := count - len(rows)):
                break
    return samples
