"""`freshrank predict` scores a file. It reads rows with extraction's code, so they mean the same as in training."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from freshrank.clients.serving import ServingClient
from freshrank.errors import InputError, PermanentError
from freshrank.lifecycle.plan import Plan
from freshrank.logs.formats import format_of
from freshrank.logs.rejections import Rejection
from freshrank.logs.sources import list_files
from freshrank.logs.text import TextFile
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.logs import Logs, Table
from freshrank.spec.names import mentioned
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.extract import reading
from freshrank_jobs.extract.columns import REJECTED, first_problem, model_inputs
from freshrank_jobs.extract.frames import BLOCK, POSITION, translate_errors
from freshrank_jobs.extract.shaping import derived
from freshrank_jobs.extract.text_files import layout_of
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.release.servers import model_server

# This stays under the 1,000 rows that a batching server accepts by default.
ROWS_A_REQUEST = 500


def predict_file(settings: Settings, spec: Spec, file: Path) -> Iterator[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give a Parquet, CSV or JSON lines file of rows to score.")
    champion = ReleaseLog(open_workspace(settings, spec.name)).live
    if champion is None:
        raise PermanentError(
            f"No model of {spec.name} is live. `freshrank run` makes one; `status` tells of past runs."
        )
    # The spec may have been edited since: what counts is what the live model takes.
    run = Run(open_workspace(settings, spec.name), champion.run)
    trained = run.brief_plan.spec if run.has(Plan) else spec
    names = (schema := Schema.of(trained)).served_inputs
    if not file.stat().st_size:
        return
    with model_server(settings) as url:
        server = ServingClient.each(url, spec.name)[0]
        spark = quiet_spark(settings, file.stat().st_size)
        rows = raw_inputs(
            spark, spec.logs.model_copy(update={"derive": trained.logs.derive}), schema, file
        ).toLocalIterator()
        while chunk := list(islice(rows, ROWS_A_REQUEST)):
            columns = {name: schema.as_sent(column, (row[name] for row in chunk)) for column, name in names.items()}
            for scores in zip(*server.predict(columns, schema.labels).values(), strict=True):
                yield json.dumps(dict(zip(schema.labels, scores, strict=True)))


def raw_inputs(spark: SparkSession, logs: Logs, schema: Schema, file: Path) -> DataFrame:
    """Return the model's inputs for each row of the file, in order. Missing columns come from joined tables."""
    reading.configure(spark, logs)
    wanted = [*logs.mentioned_columns, *schema.served_inputs]
    frame = reading.read(
        spark, _layout(file, logs, list(schema.served_inputs)), list_files(str(file.resolve())), wanted
    )
    for join in logs.joins:
        if join.key in frame.columns and not set(schema.served_inputs) <= set(frame.columns):
            frame = reading.left_join(frame, reading.read_lookup(spark, join, wanted), join.key, str(file))
    needed = set(schema.served_inputs) - set(frame.columns)
    for name, expression in reversed(logs.derive.items()):
        needed |= set(mentioned([expression])) - set(frame.columns) if name in needed else set()
    for name in logs.derive:
        # One that takes the place of a logged column is worked out from that, as it was in training.
        if name in needed or (name in frame.columns and name in mentioned([logs.derive[name]])):
            frame = derived(frame, logs, name, str(file))
    inputs, problems = model_inputs(frame, schema, schema.served_inputs, logs, str(file))
    place = [BLOCK, POSITION]
    frame = frame.select(*inputs.values(), first_problem(problems).alias(REJECTED), *place).cache()
    with translate_errors(f"Cannot read {file}", "Check that the file is whole."):
        bad = frame.where(frame[REJECTED].isNotNull()).orderBy(*place).first()
    if bad:
        block, position = (frame[name] for name in place)
        before = (block < bad[place[0]]) | ((block == bad[place[0]]) & (position < bad[place[1]]))
        row, rejection = frame.where(before).count() + 1, Rejection.from_code(bad[REJECTED])
        raise InputError(f"Row {row} of {file}: {rejection}. Correct or remove it.")
    return frame.orderBy(*place).select(*schema.served_inputs.values())


def _layout(file: Path, logs: Logs, wanted: list[str]) -> Table:
    """Describe the file by its own header if it has one, and otherwise by the layout of the logs."""
    own = Table(path=str(file), encoding=logs.encoding)
    if format_of(file) == "csv":
        for table in (own.model_copy(update={"delimiter": logs.delimiter}), own):
            if set(layout_of(TextFile.of(file, logs.encoding), table, wanted).names) & set(wanted) - {""}:
                return table
    return own.model_copy(update={"delimiter": logs.delimiter, "columns": logs.columns})
